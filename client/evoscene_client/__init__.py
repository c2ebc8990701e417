"""The client of `evoscene-policy serve`, and the RoboTwin plug-in.

This folder stands alone: copy it into a robot's or a simulator's environment. It needs Python 3.10, numpy, msgpack
and websockets, so shapes are given in words and its imports are relative.
"""

from .client import Client, PolicyError, Reply
from .robotwin import eval, get_model, reset_model

__all__ = ["Client", "PolicyError", "Reply", "eval", "get_model", "reset_model"]
