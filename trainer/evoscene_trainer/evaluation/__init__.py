"""Replays recorded episodes through a policy."""
