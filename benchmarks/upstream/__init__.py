"""Calls the rivals' own code, from a folder outside this repository. docs/performance.md says what it holds."""
