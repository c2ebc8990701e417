"""Exports a finished run, loads a policy, and serves it to robots."""
