"""Moving a model's whole state to the leader and back, one tensor at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from distctx._adapters.module_private import EXTRA_STATE
from distctx.collectives import leader, objects
from distctx.collectives.group import Group
from distctx.errors import CheckpointError, UsageError
from distctx.training.state import named_state
from distctx.training.state.deferred import Deferred, whole
from distctx.training.strategy import Strategy

_LOAD = "engine.load_full_state_dict()"


def gather(group: Group, strategy: Strategy) -> dict[str, Any] | None:
    """`engine.full_state_dict`."""
    objects.meet(group, "engine.full_state_dict()")

    def copy_to_leader(name: str, value: Any) -> Any:
        value = whole(value)  # every rank takes part in fetching it
        if group.rank != 0:
            return None
        return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value

    state = named_state.once_for_tied(copy_to_leader, strategy.weights())
    return state if group.rank == 0 else None


def one_at_a_time(group: Group, strategy: Strategy) -> Iterator[tuple[str, Any]]:
    """`engine.full_weights`."""
    for name, value in strategy.weights().items():
        objects.meet(group, f"engine.full_weights() at {name}", patient=True)
        yield name, whole(value)


def load(group: Group, strategy: Strategy, state: Any) -> None:
    """`engine.load_full_state_dict`."""
    objects.meet(group, _LOAD, patient=True)
    current = strategy.weights()
    shapes = leader.from_rank(group, 0, _LOAD, lambda: _shapes_of(strategy.model, current, state))

    def fetch(name: str, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.zeros(shapes[name], dtype=dtype, device=group.device)
        if group.rank == 0:
            tensor.copy_(state[name].detach())
        objects.sync_params(group, tensor, 0, name)
        return tensor

    def defer(name: str, like: Any) -> Any:
        if name not in shapes:
            return strategy.ctx.broadcast(state[name] if group.rank == 0 else None)
        return Deferred(shapes[name], like.dtype, functools.partial(fetch, name, like.dtype))

    strategy.load_weights({name: defer(name, like) for name, like in current.items()})
    torch.clear_autocast_cache()


def _shapes_of(model: torch.nn.Module, current: Mapping[str, Any], state: Any) -> dict[str, Any]:
    """The shape of each parameter and buffer in `state`, once that is known to fit."""
    if not isinstance(state, Mapping):
        raise UsageError(f"{_LOAD} got {type(state).__name__} on the leader. Pass a state dict.")
    try:
        named_state.check_weights(model, current, state, "state dict")
    except CheckpointError as error:
        raise UsageError(f"{_LOAD} got a state that does not fit: {error}.") from None
    return {
        name: state[name].shape
        for name, like in current.items()
        if isinstance(like, (torch.Tensor, Deferred)) and not name.endswith(EXTRA_STATE)
    }
