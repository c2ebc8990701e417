"""Frozen networks: pixels in, token features out."""
