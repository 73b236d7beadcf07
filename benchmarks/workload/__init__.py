"""One training job, written with distctx and with Accelerate."""
