"""Groups of ranks, the checked call, and the operations that are built on it."""
