"""Dividing data among ranks, and resuming a loader from a checkpoint."""
