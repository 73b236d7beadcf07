"""The sequence of calls in a training step, which is the same under every strategy."""
