"""A small simulated tabletop, and two programs that take its episodes through the whole product.

`world/` is the simulator, `tour/` is the `evoscene-demo` command, and `closed_loop/` is the
benchmark. Both programs use EvoScene only as a user would: through its commands and its client.
"""
