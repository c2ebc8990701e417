"""A small tabletop world that shows the whole product on a CPU."""
