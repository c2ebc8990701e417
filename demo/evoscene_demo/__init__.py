"""A small tabletop world, and a command that takes its episodes through the whole product."""
