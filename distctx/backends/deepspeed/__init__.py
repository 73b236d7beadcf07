"""DeepSpeed. Only `runtime.load` imports it, when a block with this backend opens."""
