"""The work on one shard. Nothing here knows of Ray."""
