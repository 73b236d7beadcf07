"""The order of things in a training step, which is the same under every strategy."""
