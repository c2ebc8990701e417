"""Trains an EvoScene-VLA policy from a store."""
