"""The formats of a run's folder and of an exported policy."""
