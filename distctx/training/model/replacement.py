"""Casting, moving and replacing a model's parameters, together with its optimizers' state."""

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

# Casting and moving a model's parameters and its optimizers' state.


def cast_to(parameter: torch.Tensor, dtype: torch.dtype | None) -> torch.dtype:
    """The dtype that `parameter` gets under `dtype=`. Only ordinary float tensors are cast."""
    is_cast = dtype and parameter.is_floating_point() and not opaque.is_opaque(parameter)
    return dtype if dtype and is_cast else parameter.dtype


def cast_parameters(
    model: nn.Module, optimizers: Sequence[Optimizer], dtype: torch.dtype | None
) -> None:
    """Cast an unsharded model's parameters. Buffers, such as a rotary table, keep their dtype."""
    if dtype is not None:
        for parameter in model.parameters():
            if cast_to(parameter, dtype) != parameter.dtype:
                parameter.data = parameter.data.to(dtype)
        cast_state(optimizers)


def leave_unread(
    parameters: Iterable[nn.Parameter], device: torch.device, dtype: torch.dtype | None = None
) -> None:
    """Discard the values of parameters that will be moved or cast, and then overwritten.

    A pretrained model's weights are a memory-mapped file, which moving or casting them would read
    in full on every rank. A parameter that needs neither keeps its memory, because there may be
    views of it. So does an instance of a subclass, which may quantize its values as it moves.
    """
    for parameter in parameters:
        wanted, data = cast_to(parameter, dtype), parameter.data
        is_plain = type(parameter) is nn.Parameter and data.layout == torch.strided
        if is_plain and data.is_cpu and (device.type != "cpu" or wanted != data.dtype):
            parameter.data = torch.empty_like(data, dtype=wanted)


def cast_state(optimizers: Sequence[Optimizer]) -> None:
    """Cast any state that the optimizers already have to the new dtypes of their parameters."""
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


# Following a model's parameters when they are replaced, by sharding or by leaving the `meta`
# device.
#
# The optimizers that `prepare` was given are pointed at the new parameters. Anything else that
# holds the old ones, such as a second optimizer or a list for clipping, would keep working on
# tensors that the model no longer has. So the old parameters are emptied, and raise an error when
# used. At the end of the `with` block, a sharded model gets these same objects back.


_STALE = (
    "this parameter was taken from the model before ctx.prepare, which has replaced it in order to "
    "shard it or to move it off the meta device. Call model.parameters() after prepare, and give "
    "prepare all of the model's optimizers, as a list."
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
    """Remembers a model's parameters before they are replaced. Call `finish` afterwards."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._before = dict(model.named_parameters(remove_duplicate=False))
        self._own_attributes = {id(p): set(vars(p)) for p in self._before.values()}

    def finish(self, optimizers: Sequence[Optimizer]) -> dict[int, nn.Parameter]:
        """Restore tied weights, point `optimizers` at the new parameters, and disable the old ones.

        Returns:
            The old parameters, each by the `id` of the parameter that has replaced it.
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
    """Replace an optimizer's parameters, and shard or gather their state to match.

    `successors` has each new parameter by the `id` of the old one. This is collective if state has
    to be gathered.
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
    """Give `new` the attributes and hooks that the user has put on `old`."""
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
