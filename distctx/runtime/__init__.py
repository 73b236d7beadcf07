"""What entering a block acquires, and what leaving it gives back."""
