"""The engine, and the strategies that share its gradients and state among ranks."""
