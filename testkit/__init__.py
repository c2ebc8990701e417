"""Seeded data, weights and stand-in servers that the tests and the benchmarks share. It is not in the wheel."""
