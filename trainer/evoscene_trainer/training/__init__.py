"""Builds the model, and changes it step by step."""
