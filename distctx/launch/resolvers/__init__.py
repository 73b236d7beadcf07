"""One resolver for each launcher, which recognises it and finds the address of rank 0."""
