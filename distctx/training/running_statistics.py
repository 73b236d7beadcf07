"""Saving BatchNorm's statistics from a batch that is not finite.

Skipping the update saves the weights. But the forward pass has already put NaN into the running
mean and variance, where it would stay for good and show only in evaluation.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from distctx._adapters import module_private
from distctx._internal.exit_hooks import ExitHooks
from distctx.training.intercept import Intercept, keep_out_of_copies


class RunningStatistics:
    """A copy of a model's running means and variances, as after the last good update or load."""

    def __init__(self, model: nn.Module, exit_hooks: ExitHooks) -> None:
        self._places = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name in ("running_mean", "running_var")
        ]
        self._good: dict[tuple[nn.Module, str], torch.Tensor] = {}
        self.remember()
        # Not a hook, which a copy or a pickle of the model would take along.
        for module in {module for module, _ in self._places}:
            Intercept(module, module_private.LOAD_OWN_STATE, self._on_load, exit_hooks)
            keep_out_of_copies(module, exit_hooks)

    def remember(self, only: nn.Module | None = None) -> None:
        """Take the copy, of all modules or of `only` one."""
        for module, name in self._places:
            if only is None or module is only:
                self._good[module, name] = getattr(module, name).detach().clone()

    def repair(self) -> None:
        """Put back each value that is no longer finite."""
        for (module, name), good in self._good.items():
            current = getattr(module, name).data
            current.copy_(torch.where(current.isfinite(), current, good))

    def _on_load(self, module: nn.Module, load: Callable[..., None], *args: Any, **kw: Any) -> None:
        load(*args, **kw)
        self.remember(module)
