"""How each kind of object gives up its state, and takes it back."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import nn

from distctx._internal import nested
from distctx.data.loader import Loader
from distctx.errors import CheckpointError, UsageError
from distctx.training import named_state
from distctx.training.engine import Engine


class Holder(NamedTuple):
    kind: str
    capture: Callable[[], Any]
    #: Raises `CheckpointError` for state that `load` could not take. It changes nothing.
    check: Callable[[Any], None]
    load: Callable[[Any], None]


def holders(objects: Mapping[str, Any]) -> dict[str, Holder]:
    if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
        raise UsageError("checkpoints takes its state by name, as in {'model': model}.")
    names: dict[int, str] = {}
    for name, value in objects.items():
        if isinstance(value, nn.Module):
            names = {**named_state.parameter_names(value, f"{name}."), **names}
    return {name: _holder(name, value, names) for name, value in objects.items()}


def _holder(name: str, value: Any, names: named_state.Names) -> Holder:
    if isinstance(value, Engine):
        return Holder("engine", value._capture, value._check, value._load)
    sharded = isinstance(value, nn.Module) and any(hasattr(p, "ds_id") for p in value.parameters())
    if sharded or named_state.OWNED_BY_ZERO in getattr(value, "__dict__", ()):
        raise UsageError(f"ZeRO holds the real state of {name!r}. Checkpoint its engine instead.")
    if isinstance(value, nn.Module):
        capture = functools.partial(named_state.model_state, value)
        load = functools.partial(named_state.load_model, value)
        return Holder(
            "model", capture, lambda saved: named_state.check_weights(capture(), saved), load
        )
    if isinstance(value, torch.optim.Optimizer):
        named = named_state.NamedOptimizer.of(value, names)
        return Holder("optimizer", named.capture, named.check, named.load)
    if isinstance(value, Loader):
        return Holder("loader", value.state_dict, value._check, value.load_state_dict)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Holder("object", value.state_dict, _any, functools.partial(_load_object, value))
    if isinstance(value, MutableMapping):
        return Holder("dict", lambda: dict(value), _any, functools.partial(_load_dict, value))
    raise UsageError(
        f"{name!r} is {type(value).__name__}, which cannot be restored in place. Put it in a "
        "dict, or give it state_dict and load_state_dict."
    )


def _any(saved: Any) -> None:
    """Only the object itself can tell what fits it."""


def _in_memory(saved: Any, current: Any) -> Any:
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


def pick(name: str, holder: Holder, saved: Mapping[str, Any]) -> Any:
    """The saved state for `holder`, checked. A plain model may take an engine's weights."""
    if name not in saved:
        raise CheckpointError(
            f"it has no {name!r}, only {', '.join(map(repr, saved)) or 'nothing'}"
        )
    kind, value = saved[name]["kind"], saved[name]["value"]
    if (kind, holder.kind) == ("engine", "model"):
        kind, value = "model", value["model"]
    try:
        if kind != holder.kind:
            raise CheckpointError(f"it was saved as {kind}, and is now {holder.kind}")
        holder.check(value)
    except CheckpointError as error:
        raise CheckpointError(f"{name!r} does not fit: {error}") from None
    return value
