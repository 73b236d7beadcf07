"""Programs to run and to copy. They need the `examples` extra."""
