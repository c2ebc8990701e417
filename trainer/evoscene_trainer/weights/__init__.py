"""The weights that a run starts from, and LoRA on top of them."""
