"""A `Stateful` for each thing that a user may list in a checkpoint's state."""

from __future__ import annotations

import functools
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from distctx._adapters import dtensors
from distctx._internal import nested
from distctx._internal.stateful import OffersStateful, Stateful
from distctx.checkpoint import in_place
from distctx.errors import CheckpointError, UsageError
from distctx.training.model.wrappers import plain_name
from distctx.training.state import named_state
from distctx.training.state.deferred import laid_out_like

#: Kinds that may hold anything, so that nothing need say where a restored tensor belongs.
FREE_FORM = ("dict", "object")


def statefuls(objects: Mapping[str, Any]) -> dict[str, Stateful]:
    """How to save each of `objects`. An optimizer's state is named after the models among them."""
    if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
        raise UsageError("checkpoints takes its state by name, as in {'model': model}.")
    names: dict[int, str] = {}
    models = []
    for name, value in objects.items():
        if isinstance(value, nn.Module):
            for _, module in dtensors.sharded_modules(value):
                module.reshard()  # a forward pass leaves copies in place, which no optimizer has
            names = {**named_state.parameter_names(value, f"{name}."), **names}
            models.append(value)
        elif isinstance(value, OffersStateful):
            models += [each for each in [value.__distctx_stateful__().model] if each is not None]
    restorer = in_place.Restorer(models)
    return {name: _stateful(name, value, names, restorer) for name, value in objects.items()}


def capture(held: Mapping[str, Stateful]) -> dict[str, Any]:
    """The state of each, with its kind."""
    state: dict[str, Any] = {}
    for name, each in held.items():
        state[name] = {"kind": each.kind, "value": each.capture()}
        leaves = nested.leaves(state[name]["value"]) if each.kind in FREE_FORM else ()
        if on_device := [p for p, v in leaves if isinstance(v, torch.Tensor) and not v.is_cpu]:
            state[name]["on_device"] = on_device
    return state


def watched_paths(
    held: Mapping[str, Stateful], state: Mapping[str, Any]
) -> dict[nested.Path, bool]:
    """Where parameters and buffers are in a captured `state`, and whether each is trained."""
    paths: dict[nested.Path, bool] = {}
    for name, each in held.items():
        if each.model is not None:
            prefix = (name, "value", "model") if each.kind == "engine" else (name, "value")
            for key, tensor in (*each.model.named_parameters(), *each.model.named_buffers()):
                paths[(*prefix, plain_name(each.model, key))] = tensor.requires_grad
        elif each.kind == "dict":
            leaves = nested.leaves(state[name], (name,))
            paths.update({p: v.requires_grad for p, v in leaves if isinstance(v, nn.Parameter)})
    return paths


def holds_shards(held: Mapping[str, Stateful]) -> bool:
    """Whether FSDP, tensor parallelism or ZeRO has divided any of their models' state."""
    parameters = (
        p for each in held.values() if each.model is not None for p in each.model.parameters()
    )
    return any(each.is_sharded for each in held.values()) or any(
        map(dtensors.is_dtensor, parameters)
    )


def pick(name: str, stateful: Stateful, saved: Mapping[str, Any], device: torch.device) -> Any:
    """The saved state for `stateful`, checked. A plain model may take an engine's weights."""
    if name not in saved:
        raise CheckpointError(
            f"it has no {name!r}, only {', '.join(map(repr, saved)) or 'nothing'}. If that is "
            f"new, pass missing_ok=[{name!r}]"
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
    if on_device := set(saved[name].get("on_device", ())):
        return nested.map_leaves(
            lambda p, v: v.to(device) if p in on_device and torch.is_tensor(v) else v, value
        )
    return value


def _stateful(
    name: str, value: Any, names: named_state.Names, restorer: in_place.Restorer
) -> Stateful:
    if isinstance(value, OffersStateful):
        return value.__distctx_stateful__()
    if named_state.is_held_by_zero(value):
        raise UsageError(f"ZeRO holds the real state of {name!r}. Checkpoint its engine instead.")
    if isinstance(value, nn.Module):
        weights = functools.partial(named_state.model_state, value)
        load = functools.partial(named_state.load_model, value)
        return Stateful(
            "model",
            weights,
            lambda saved: named_state.check_weights(value, weights(), saved),
            load,
            value,
            weights,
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
            "dict",
            lambda: dict(value),
            functools.partial(in_place.check, value),
            lambda saved: restorer.restore(name, value, _in_memory(saved, value)),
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
        leaf, like = laid_out_like(leaf, likes.get(path)), likes.get(path)
        if isinstance(leaf, torch.Tensor) and isinstance(like, torch.Tensor):
            return leaf.to(like.device)
        return leaf

    return nested.map_leaves(place, saved)


def _load_object(target: Any, saved: Any) -> None:
    target.load_state_dict(_in_memory(saved, target.state_dict()))
