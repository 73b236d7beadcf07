"""Saving BatchNorm's statistics from a batch that is not finite.

Skipping the update saves the weights. But the forward pass has already put NaN into the running
mean and variance, where it would stay for good and show only in evaluation.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from distctx._adapters import autograd_private, module_private
from distctx._internal.patches import Patches


class RunningStatistics:
    """A copy of a model's running means and variances, as after the last good update or load."""

    def __init__(self, model: nn.Module, patches: Patches) -> None:
        self._places = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name in ("running_mean", "running_var")
        ]
        self._good = [tensor.clone() for tensor in self._current()]
        # Not a hook, which a copy or a pickle of the model would take along.
        for module in {module for module, _ in self._places}:
            patches.intercept(module, module_private.LOAD_OWN_STATE, self._on_load)
            patches.keep_out_of_copies(module)

    def remember(self) -> None:
        """Take the copy."""
        autograd_private.copy_all(self._good, self._current())

    def repair(self) -> None:
        """Put back each value that is no longer finite."""
        for current, good in zip(self._current(), self._good, strict=True):
            current.copy_(torch.where(current.isfinite(), current, good))

    def _current(self) -> list[torch.Tensor]:
        return [getattr(module, name).data for module, name in self._places]

    def _on_load(self, module: nn.Module, load: Callable[..., None], *args: Any, **kw: Any) -> None:
        load(*args, **kw)
        for (owner, name), good in zip(self._places, self._good, strict=True):
            if owner is module:
                good.copy_(getattr(module, name).data)
