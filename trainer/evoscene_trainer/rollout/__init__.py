"""Plays a policy in Gymnasium environments, and measures how often it succeeds.

The policy stays in the command's process. Each environment has a process of its own, without torch.
"""
