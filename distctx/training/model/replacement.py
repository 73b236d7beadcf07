"""Casting, moving and replacing a model's parameters, with its optimizers' state."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from distctx._adapters import autograd_private, dtensors, opaque
from distctx._internal import nested
from distctx.errors import UsageError
from distctx.training.state.deferred import laid_out_like

# Giving a model's parameters and its optimizers' state their dtype and their device.


def cast_to(parameter: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """The dtype that `parameter` is to have. Only ordinary floats are cast."""
    is_cast = dtype and parameter.is_floating_point() and not opaque.is_opaque(parameter)
    return dtype if dtype and is_cast else parameter.dtype


def cast_parameters(
    model: nn.Module, optimizers: Sequence[Optimizer], dtype: torch.dtype | None
) -> None:
    """Cast a whole model's parameters. Buffers, such as a rotary table, keep their precision."""
    if dtype is not None:
        for parameter in model.parameters():
            if cast_to(parameter, dtype) != parameter.dtype:
                parameter.data = parameter.data.to(dtype)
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


# Following a model's parameters when they are replaced, as sharding or leaving `meta` does.
#
# The optimizers that `prepare` was given are pointed at the new parameters. Whatever else holds the
# old ones, such as a second optimizer or a list for clipping, would go on working with tensors that
# the model no longer has. So the old ones are emptied, and refuse to be used. They are what a
# sharded model gets back at the end of the block.


_STALE = (
    "this parameter was taken from the model before ctx.prepare, which has replaced it with a "
    "shard or given it memory. Take model.parameters() after prepare, and give prepare all of the "
    "model's optimizers, as a list."
)


class _Replaced(nn.Parameter):
    """The class of a parameter that the model no longer has."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__hash__:
            return id(args[0])
        raise UsageError(_STALE)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a parameter that prepare has replaced>"


class Replacement:
    """Remembers a model's parameters, until `finish` is called on their replacements."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._before = dict(model.named_parameters(remove_duplicate=False))
        self._own_attributes = {id(p): set(vars(p)) for p in self._before.values()}

    def finish(self, optimizers: Sequence[Optimizer]) -> dict[int, nn.Parameter]:
        """Tie again what was tied, point `optimizers` at the new parameters, and retire the old.

        Returns:
            By the `id` of each new parameter, the one that it has replaced.
        """
        successors: dict[int, nn.Parameter] = {}
        for name, old in self._before.items():
            new = successors.setdefault(id(old), self._model.get_parameter(name))
            if new is not self._model.get_parameter(name):
                owner, _, attribute = name.rpartition(".")
                setattr(self._model.get_submodule(owner), attribute, new)
        for optimizer in optimizers:
            point_at(optimizer, successors)
        for old in self._before.values():
            if successors[id(old)] is not old and type(old) is nn.Parameter:
                _inherit(successors[id(old)], old)
                for name in vars(old).keys() - self._own_attributes[id(old)]:  # FSDP's marks
                    del vars(old)[name]
                old.data, old.grad = old.new_empty(0), None
                old.__class__ = _Replaced
        before, self._before = self._before, {}
        return {id(successors[id(old)]): old for old in before.values()}


def point_at(optimizer: Optimizer, successors: Mapping[int, nn.Parameter]) -> None:
    """Give an optimizer other parameters, by the `id` of its own, with its state laid out to match.

    That is collective if it takes the state out of shards.
    """
    for group in optimizer.param_groups:
        for index, old in enumerate(group["params"]):
            group["params"][index] = new = successors.get(id(old), old)
            if new is not old and old in optimizer.state:
                state = optimizer.state.pop(old).items()
                optimizer.state[new] = {key: _moved(key, value, new, group) for key, value in state}


def revive(old: nn.Parameter, value: torch.Tensor, requires_grad: bool) -> nn.Parameter:
    """Make a parameter that was replaced usable again, with `value` as its data."""
    if type(old) is _Replaced:
        old.__class__ = nn.Parameter  # type: ignore[assignment]
    old.data = value
    old.requires_grad_(requires_grad)
    return old


def _inherit(new: nn.Parameter, old: nn.Parameter) -> None:
    """Take over the user's own attributes and hooks."""
    vars(new).update({**vars(old), **vars(new)})
    for hook in autograd_private.tensor_hooks(old) if new.requires_grad else ():
        new.register_hook(hook)
    for hook in (autograd_private.post_accumulate_hooks(old) or {}).values():
        new.register_post_accumulate_grad_hook(hook)


def _moved(key: str, value: Any, parameter: nn.Parameter, group: dict[str, Any]) -> Any:
    if key == "step" or getattr(value, "shape", None) != parameter.shape:
        return value
    if value.is_meta:  # Adagrad makes its state at once
        return torch.full_like(parameter, group.get("initial_accumulator_value", 0)).detach()
    if dtensors.is_dtensor(value) and not dtensors.is_dtensor(parameter):
        return dtensors.gathered(value).to(parameter.device, copy=True)
    return laid_out_like(value.to(parameter.device), parameter)
