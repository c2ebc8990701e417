"""The closed-loop benchmark: record, build, train, export, serve and roll out. See docs/closed-loop.md."""
