"""The store while it is being written."""
