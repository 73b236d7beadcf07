"""Saving BatchNorm's statistics from a batch that is not finite.

Skipping the update saves the weights. But the forward pass has already put NaN into the running
mean and variance, where it would stay for good and show only in evaluation.
"""

import torch
from torch import nn


class RunningStatistics:
    """A copy of a model's running means and variances, as they were after the last good update."""

    def __init__(self, model: nn.Module) -> None:
        self._places = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name in ("running_mean", "running_var")
        ]
        self.remember()

    def remember(self) -> None:
        """Take the copy."""
        self._good = [getattr(module, name).detach().clone() for module, name in self._places]

    def repair(self) -> None:
        """Put back each value that is no longer finite."""
        for (module, name), good in zip(self._places, self._good, strict=True):
            current = getattr(module, name).data
            current.copy_(torch.where(current.isfinite(), current, good))
