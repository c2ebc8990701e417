"""What a store holds on disk. Nothing here reads a file or imports torch."""
