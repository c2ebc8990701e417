"""The client of `evoscene-policy serve`, and the RoboTwin plug-in.

This package stands alone, in a robot's or a simulator's environment. It needs only Python 3.10, numpy, msgpack and
websockets, so shapes are given in words. Its imports are relative, because RoboTwin takes a copy of the folder.
"""

from .client import Client, PolicyError, Reply, StateWarning
from .robotwin import eval, get_model, reset_model

__all__ = ["Client", "PolicyError", "Reply", "StateWarning", "eval", "get_model", "reset_model"]
