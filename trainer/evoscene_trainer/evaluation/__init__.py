"""Judges a policy offline, by replaying recorded episodes through it. Start with evaluate.py."""
