"""Giving a model's parameters and its optimizers' state their dtype and their device."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from distctx._internal import nested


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


def leave_unread(
    parameters: Iterable[nn.Parameter], device: torch.device, dtype: torch.dtype | None = None
) -> None:
    """Drop the values of parameters that are about to be copied, and then given the leader's.

    A pretrained model's weights are a mapped file, which moving or casting them would read in full
    on every rank. A parameter that needs neither keeps its memory, of which there may be views. So
    does one of a subclass, which may quantize its values as it moves.
    """
    for parameter in parameters:
        wanted, data = cast_to(parameter, dtype), parameter.data
        is_plain = type(parameter) is nn.Parameter and data.layout == torch.strided
        if is_plain and data.is_cpu and (device.type != "cpu" or wanted != data.dtype):
            parameter.data = torch.empty_like(data, dtype=wanted)


def cast_state(optimizers: Sequence[Optimizer]) -> None:
    """Give the state that optimizers have already the dtypes that their parameters have now."""
    for optimizer in optimizers:
        if isinstance(optimizer, Optimizer) and optimizer.state:
            optimizer.load_state_dict(optimizer.state_dict())


def move_state(optimizers: Sequence[Optimizer]) -> None:
    """Move the optimizers' state to the devices that their parameters are on now.

    As in torch, the count of steps stays on the CPU unless the optimizer is fused or capturable.
    """
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            counts_on_device = bool(group.get("fused") or group.get("capturable"))
            for parameter in group["params"]:
                state = optimizer.state.get(parameter, {})
                for key in (key for key in state if key != "step" or counts_on_device):
                    state[key] = _on_device(state[key], parameter.device)


def _on_device(value: object, device: torch.device) -> object:
    return nested.map_leaves(lambda _, x: x.to(device) if torch.is_tensor(x) else x, value)
