"""Training with DeepSpeed's ZeRO. DeepSpeed is imported only when a block with it opens."""
