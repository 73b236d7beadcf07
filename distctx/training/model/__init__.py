"""Looking into the user's model, and changing it for the length of a block."""
