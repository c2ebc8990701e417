"""The one writer of a store."""
