"""`evoscene-pipeline doctor`: finds in minutes what would otherwise end or spoil a long build or run."""
