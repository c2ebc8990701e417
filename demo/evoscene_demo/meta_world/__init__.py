"""Records the scripted experts of Meta-World as LeRobot datasets."""
