"""Decides what to build, before any teacher runs.

`scan.py` checks every episode. `planner.py` then joins them with what the store already holds, and
returns the plan: a manifest in which some tars are still missing.
"""
