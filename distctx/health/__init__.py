"""Noticing that a job has failed, saying who and where, and freeing the ranks that wait."""
