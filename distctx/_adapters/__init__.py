"""Every use of a private name of torch, DeepSpeed or `datasets`. See `versions` for the rule."""
