"""Inspecting the user's model, and changing it while the `with` block is open."""
