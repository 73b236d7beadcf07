"""The `Engine`, and the `Strategy` that synchronizes its gradients and state across ranks."""
