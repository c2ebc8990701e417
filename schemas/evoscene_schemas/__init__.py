"""The store, and what building, training and serving must agree on."""
