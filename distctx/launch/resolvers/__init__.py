"""One resolver for each launcher: how to recognise it, and how to find its leader."""
