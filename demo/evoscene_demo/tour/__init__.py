"""What `evoscene-demo` does: record, build, train, export, serve and roll out. Start with `steps.py`."""
