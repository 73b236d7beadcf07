"""Opening a context for a function, on processes that distctx starts."""
