"""What a rank sets up when it enters a context's `with` block, and releases when it leaves."""
