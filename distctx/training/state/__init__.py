"""The state of a model and its optimizers, keyed by parameter name, sharded or not."""
