"""From stores to batches: what is trained on, in which order, and how it reaches the device."""
