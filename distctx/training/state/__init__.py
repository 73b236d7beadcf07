"""A model's and its optimizers' state, by parameter name and in any layout."""
