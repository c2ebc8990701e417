"""Finds a network's weights, on the Hub or on this machine, and reads them strictly."""
