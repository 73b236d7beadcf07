"""Small tools that every part of distctx may use. Nothing here is public."""
