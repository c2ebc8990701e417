"""The closed-loop benchmark, which trains small policies and measures them in the simulator.

Start with `benchmark.py`. docs/closed-loop.md explains the tasks and gives the results.
"""
