"""The commands that work on a finished store."""
