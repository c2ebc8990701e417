"""The one reader of a store."""
