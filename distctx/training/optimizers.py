"""Treating several optimizers as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer


def parameters_of(optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
    """Every parameter that any of `optimizers` holds."""
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


class CombinedOptimizer(Optimizer):
    """Stands for several optimizers before a loss scaler or DeepSpeed, which take only one.

    It has groups of its own, so what they do to those never reaches the user's optimizers.

    Args:
        optimizers: What `step` steps, in order.
        parameters: The parameters whose gradients should be unscaled and checked.

    Attributes:
        has_stepped: Tells whether a scaler skipped the step, with no read from the device.
    """

    def __init__(self, optimizers: Sequence[Optimizer], parameters: list[torch.Tensor]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self.optimizers = optimizers
        self.has_stepped = False

    def step(self, closure: Any = None) -> Any:
        """Step each of the optimizers."""
        for optimizer in self.optimizers:
            optimizer.step()
        self.has_stepped = True
