"""Calibrates a policy's `scene_surprise` on recorded episodes. Read calibrate.py first."""
