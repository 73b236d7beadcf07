"""A `Stateful` for each thing that a user may list in a checkpoint's state."""

from __future__ import annotations

import functools
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from distctx._internal import nested
from distctx._internal.stateful import OffersStateful, Stateful
from distctx.errors import CheckpointError, UsageError
from distctx.training import named_state


def statefuls(objects: Mapping[str, Any]) -> dict[str, Stateful]:
    """How to save each of `objects`. An optimizer's state is named after the models among them."""
    if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
        raise UsageError("checkpoints takes its state by name, as in {'model': model}.")
    names: dict[int, str] = {}
    for name, value in objects.items():
        if isinstance(value, nn.Module):
            names = {**named_state.parameter_names(value, f"{name}."), **names}
    return {name: _stateful(name, value, names) for name, value in objects.items()}


def _stateful(name: str, value: Any, names: named_state.Names) -> Stateful:
    if isinstance(value, OffersStateful):
        return value.__distctx_stateful__()
    if named_state.is_held_by_zero(value):
        raise UsageError(f"ZeRO holds the real state of {name!r}. Checkpoint its engine instead.")
    if isinstance(value, nn.Module):
        capture = functools.partial(named_state.model_state, value)
        load = functools.partial(named_state.load_model, value)
        return Stateful(
            "model", capture, lambda saved: named_state.check_weights(capture(), saved), load, value
        )
    if isinstance(value, torch.optim.Optimizer):
        named = named_state.NamedOptimizer.of(value, names)
        return Stateful("optimizer", named.capture, named.check, named.load)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Stateful(
            "object", value.state_dict, _accept_anything, functools.partial(_load_object, value)
        )
    if isinstance(value, MutableMapping):
        return Stateful(
            "dict", lambda: dict(value), _accept_anything, functools.partial(_load_dict, value)
        )
    raise UsageError(
        f"{name!r} is {type(value).__name__}, which cannot be restored in place. Put it in a "
        "dict, or give it state_dict and load_state_dict."
    )


def _accept_anything(saved: Any) -> None:
    """Only the object itself can tell what fits it."""


def _in_memory(saved: Any, current: Any) -> Any:
    """`saved`, with each tensor read and put where its counterpart in `current` lives."""
    likes = dict(nested.leaves(current))

    def place(path: nested.Path, leaf: Any) -> Any:
        leaf, like = named_state.laid_out_like(leaf, likes.get(path)), likes.get(path)
        if isinstance(leaf, torch.Tensor) and isinstance(like, torch.Tensor):
            return leaf.to(like.device)
        return leaf

    return nested.map_leaves(place, saved)


def _load_object(target: Any, saved: Any) -> None:
    target.load_state_dict(_in_memory(saved, target.state_dict()))


def _load_dict(target: MutableMapping[Any, Any], saved: Any) -> None:
    saved = _in_memory(saved, target)
    target.clear()
    target.update(saved)


def pick(name: str, stateful: Stateful, saved: Mapping[str, Any]) -> Any:
    """The saved state for `stateful`, checked. A plain model may take an engine's weights."""
    if name not in saved:
        raise CheckpointError(
            f"it has no {name!r}, only {', '.join(map(repr, saved)) or 'nothing'}"
        )
    kind, value = saved[name]["kind"], saved[name]["value"]
    if (kind, stateful.kind) == ("engine", "model"):
        kind, value = "model", value["model"]
    try:
        if kind != stateful.kind:
            raise CheckpointError(f"it was saved as {kind}, and is now {stateful.kind}")
        stateful.check(value)
    except CheckpointError as error:
        raise CheckpointError(f"{name!r} does not fit: {error}") from None
    return value
