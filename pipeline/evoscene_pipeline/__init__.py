"""Turns robot episodes into a store of frames and teacher features."""
