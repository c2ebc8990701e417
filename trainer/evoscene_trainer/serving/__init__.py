"""From a finished run to a robot: export, load, serve and evaluate."""
