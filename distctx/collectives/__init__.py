"""Groups of ranks, and collective operations that check that all ranks make the same call."""
