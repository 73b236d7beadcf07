"""Moving a model's whole state to the leader and back, one tensor at a time."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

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


def load(group: Group, strategy: Strategy, state: Any) -> None:
    """`engine.load_full_state_dict`."""
    objects.meet(group, _LOAD, patient=True)
    current = strategy.weights()
    leader.on_every_rank(group, _LOAD, lambda: _check(current, state) if group.rank == 0 else None)

    def fetch(name: str, like: Any) -> Any:
        if not isinstance(like, (torch.Tensor, Deferred)):  # a module's extra state
            return strategy.ctx.broadcast(state[name] if group.rank == 0 else None)
        tensor = torch.zeros(like.shape, dtype=like.dtype, device=group.device)
        if group.rank == 0:
            tensor.copy_(state[name].detach())
        objects.sync_params(group, tensor, 0, name)
        return tensor

    def defer(name: str, like: Any) -> Any:
        if isinstance(like, (torch.Tensor, Deferred)):
            return Deferred(like.shape, like.dtype, functools.partial(fetch, name, like))
        return fetch(name, like)

    strategy.load_weights({name: defer(name, like) for name, like in current.items()})
    torch.clear_autocast_cache()


def _check(current: Mapping[str, Any], state: Any) -> None:
    if not isinstance(state, Mapping):
        raise UsageError(f"{_LOAD} got {type(state).__name__} on the leader. Pass a state dict.")
    try:
        named_state.check_weights(current, state, "state dict")
    except CheckpointError as error:
        raise UsageError(f"{_LOAD} got a state that does not fit: {error}.") from None
