"""Decodes the videos, images and JSON files that all formats share."""
