"""One training job, written with distctx and with Accelerate. Each is run by torchrun."""
