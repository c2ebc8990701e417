"""Runs the stages, in this process or on Ray."""
