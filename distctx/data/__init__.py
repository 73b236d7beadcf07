"""Sharing data out among ranks."""
