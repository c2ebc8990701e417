"""Decides what to build, before any teacher runs."""
