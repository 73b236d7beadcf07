"""Detect that a job has failed, report which rank caused it, and free the ranks that wait."""
