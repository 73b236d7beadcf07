"""`prepare`'s `dtype=`."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer


def cast_to(parameter: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """The dtype that `parameter` is to have. Only floats are cast."""
    return dtype if dtype and parameter.is_floating_point() else parameter.dtype


def cast_parameters(
    model: nn.Module, optimizers: Sequence[Optimizer], dtype: torch.dtype | None
) -> None:
    """Cast a whole model's parameters. Buffers, such as a rotary table, keep their precision."""
    if dtype is not None:
        for parameter in model.parameters():
            parameter.data = parameter.data.to(cast_to(parameter, dtype))
        cast_state(optimizers)


def cast_state(optimizers: Sequence[Optimizer]) -> None:
    """Give the state that optimizers have already the dtypes that their parameters have now."""
    for optimizer in optimizers:
        if isinstance(optimizer, Optimizer) and optimizer.state:
            optimizer.load_state_dict(optimizer.state_dict())
