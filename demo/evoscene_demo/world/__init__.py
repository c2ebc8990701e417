"""A kinematic simulator of two arms at a table, with its tasks, its cameras and a scripted expert."""
