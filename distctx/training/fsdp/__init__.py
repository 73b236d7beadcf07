"""Training with FSDP2, tensor parallelism, or both."""
