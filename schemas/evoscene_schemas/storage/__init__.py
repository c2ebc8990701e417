"""Reads and writes bytes on a disk, on S3 or on the Hub."""
