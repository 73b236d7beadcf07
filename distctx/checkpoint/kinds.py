"""Capturing and restoring each kind of object that a checkpoint's state may list."""

from __future__ import annotations

import collections
import functools
import operator
import sys
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from typing import Any

import attrs
import torch
from torch import nn

from distctx._adapters import dtensors, opaque
from distctx._internal import nested
from distctx._internal.stateful import OffersStateful, Stateful
from distctx._internal.terminal import logger
from distctx.checkpoint import files
from distctx.errors import CheckpointError, UsageError
from distctx.training.model import replicas
from distctx.training.model.wrappers import plain_name
from distctx.training.state import conventions, named_state
from distctx.training.state.deferred import laid_out_like

# Restoring a dict in place, so that other references to its tensors and lists stay valid.


FirstKeys = Mapping[int, Collection[Any]]


def check_in_place(target: Mapping[Any, Any], saved: Any) -> None:
    """Raise `CheckpointError` if a trained tensor in the dict `target` has another saved shape.

    An optimizer refers to such a tensor, so it must be restored in place and cannot be replaced.
    """
    stored = dict(nested.leaves(saved))
    for path, leaf in nested.leaves(target):
        if isinstance(leaf, torch.Tensor) and leaf.requires_grad and leaf.is_leaf:
            shape = getattr(stored.get(path), "shape", leaf.shape)
            if shape != leaf.shape:
                raise CheckpointError(
                    f"{'/'.join(map(str, path))} is {list(leaf.shape)} here, and {list(shape)} in "
                    "the checkpoint"
                )


@attrs.define(slots=False)
class DictRestorer:
    """Restores dicts by writing the saved values into the objects that the dicts already hold.

    An object is replaced instead if writing into it would change something else. That is so if it
    has already been written under another key, or if it is a view of a model's tensor.

    Args:
        models: The models that are restored together with the dicts.
        first_keys: By `id`, the keys that each dict had when `ctx.checkpoints` was called.
    """

    _models: Collection[nn.Module]
    _first_keys: FirstKeys
    #: The `id` of each container, and the address of each tensor, that has been written to.
    _written: set[int] = attrs.Factory(set)

    def restore(
        self, name: str, target: MutableMapping[Any, Any], saved: Mapping[Any, Any]
    ) -> None:
        """Give each key of `target`, the dict that the state lists as `name`, its saved value.

        The keys that the dict had at first are the program's variables, so one that the checkpoint
        lacks keeps its value. Keys that were added later are data, and are removed if the
        checkpoint lacks them. So are all keys of a nested dict, a `Counter` or a `defaultdict`.
        """
        first = self._first_keys.get(id(target), target)
        new = {key: value for key, value in target.items() if key in first and key not in saved}
        self._make_equal(target, saved)
        if new and not hasattr(target, "__missing__"):
            target.update(new)
            logger.info("the checkpoint's %r lacks %s, which stay as they are.", name, list(new))

    def _make_equal(self, target: MutableMapping[Any, Any], saved: Mapping[Any, Any]) -> None:
        items = {key: self._merged(target.get(key), value) for key, value in saved.items()}
        target.clear()
        target.update(items)

    def _merged(self, current: Any, saved: Any) -> Any:
        """Write `saved` into `current` and return that, or return `saved` if that is impossible."""
        if current is saved:
            return current
        if isinstance(current, torch.Tensor) and isinstance(saved, torch.Tensor):
            return self._merged_tensor(current, saved)
        if type(current) is tuple is type(saved):
            return tuple(self._merged_items(current, saved))
        is_dict = isinstance(current, MutableMapping) and isinstance(saved, Mapping)
        if not (is_dict or type(current) is type(saved)) or id(current) in self._written:
            return saved
        if is_dict:
            self._make_equal(current, saved)
        elif isinstance(current, (list, collections.deque)):
            items = self._merged_items(current, saved)
            current.clear()
            current.extend(items)
        elif isinstance(current, set):
            current.clear()
            current.update(saved)
        elif _fits_in_array(current, saved):
            current[...] = saved
        else:
            return saved
        self._written.add(id(current))
        return current

    def _merged_items(self, current: Iterable[Any], saved: Collection[Any]) -> list[Any]:
        counterparts = [*current, *[None] * len(saved)]
        return [self._merged(*pair) for pair in zip(counterparts, saved, strict=False)]

    def _merged_tensor(self, current: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
        is_trained = current.requires_grad and current.is_leaf
        if current.shape != saved.shape or not current.layout == saved.layout == torch.strided:
            return saved
        own = dtensors.local(current)
        is_expanded = any(
            n > 1 and not step for n, step in zip(own.shape, own.stride(), strict=True)
        )
        if not is_trained and (
            current.dtype != saved.dtype
            or current.requires_grad
            or current.is_inference()
            or is_expanded
            or own.data_ptr() in self._written
            or own.untyped_storage().data_ptr() in self._memory_of_models
        ):
            return saved
        self._written.add(own.data_ptr())
        own.detach().copy_(dtensors.local(saved).detach())
        return current

    @functools.cached_property
    def _memory_of_models(self) -> set[int]:
        tensors = (t for m in self._models for t in (*m.parameters(), *m.buffers()))
        plain = (dtensors.local(t) for t in tensors if not nn.parameter.is_lazy(t))
        return {t.untyped_storage().data_ptr() for t in plain if t.layout == torch.strided}


def _fits_in_array(current: Any, saved: Any) -> bool:
    """Whether `current` is a NumPy array that `saved` can be copied into."""
    numpy = sys.modules.get("numpy")
    if not (numpy and isinstance(current, numpy.ndarray) and current.flags.writeable):
        return False
    return bool((current.shape, current.dtype) == (saved.shape, saved.dtype))


# A `Stateful` for each thing that a user may list in a checkpoint's state.


#: The kinds that may hold anything, so that a restored tensor may have no counterpart to go by.
FREE_FORM = ("dict", "object")
#: For each kind that has a model, the keys that lead from its saved entry to the model's weights.
WEIGHTS_AT = {"engine": ("value", "model"), "model": ("value",)}


def weights_in(entry: Mapping[str, Any]) -> Any:
    """The model's state dict within the saved entry of an engine or a model."""
    return functools.reduce(operator.getitem, WEIGHTS_AT[entry["kind"]], entry)


def statefuls(
    objects: Mapping[str, Any], first_keys: FirstKeys | None = None
) -> dict[str, Stateful]:
    """A `Stateful` for each of `objects`, by name.

    An optimizer's state is saved under the parameter names of the models among `objects`.
    """
    if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
        raise UsageError(
            "checkpoints takes its state by name. Pass a dict with strings as keys, as in "
            "{'model': model}."
        )
    names: dict[int, str] = {}
    models = []
    for name, value in objects.items():
        if isinstance(value, nn.Module):
            for _, module in dtensors.sharded_modules(value):
                module.reshard()  # a forward pass leaves unsharded copies, which no optimizer has
            names = {**named_state.parameter_names(value, f"{name}."), **names}
            models.append(value)
        elif isinstance(value, OffersStateful):
            models += [each for each in [value.__distctx_stateful__().model] if each is not None]
    restorer = DictRestorer(models, first_keys or {})
    return {name: _stateful(name, value, names, restorer) for name, value in objects.items()}


def capture(held: Mapping[str, Stateful]) -> dict[str, Any]:
    """Capture the state of each object, together with its kind."""
    state: dict[str, Any] = {}
    for name, each in held.items():
        value = each.capture()
        if each.kind in (*FREE_FORM, "loader"):
            value = files.packed(value)
        state[name] = {"kind": each.kind, "value": value}
        leaves = nested.leaves(value) if each.kind in FREE_FORM else ()
        if on_device := [p for p, v in leaves if isinstance(v, torch.Tensor) and not v.is_cpu]:
            state[name]["on_device"] = on_device
        if each.model is not None and (found := conventions.of_model(each.model)):
            state[name]["conventions"] = found
    return state


def watched_paths(
    held: Mapping[str, Stateful], state: Mapping[str, Any]
) -> dict[nested.Path, bool]:
    """The path of each parameter and buffer in a captured `state`, and whether it is trained."""
    paths: dict[nested.Path, bool] = {}
    for name, each in held.items():
        if each.model is not None:
            for key, tensor in (*each.model.named_parameters(), *each.model.named_buffers()):
                if not opaque.is_opaque(tensor):
                    paths[(name, *WEIGHTS_AT[each.kind], plain_name(each.model, key))] = (
                        tensor.requires_grad
                    )
        elif each.kind == "dict":
            leaves = nested.leaves(state[name], (name,))
            paths.update({p: v.requires_grad for p, v in leaves if isinstance(v, nn.Parameter)})
    return paths


def samples_of_wrappers(held: Mapping[str, Stateful]) -> list[torch.Tensor]:
    """For each wrapper subclass among the models' parameters, the smallest such parameter."""
    every = (p for each in held.values() if each.model is not None for p in each.model.parameters())
    wrappers = sorted(filter(opaque.is_wrapper, every), key=torch.Tensor.numel, reverse=True)
    return list({type(each): each for each in wrappers}.values())


def holds_shards(held: Mapping[str, Stateful]) -> bool:
    """Whether FSDP, tensor parallelism or ZeRO has sharded the state of any of the models."""
    parameters = (
        p for each in held.values() if each.model is not None for p in each.model.parameters()
    )
    return any(each.is_sharded for each in held.values()) or any(
        map(dtensors.is_dtensor, parameters)
    )


def pick(name: str, stateful: Stateful, saved: Mapping[str, Any], device: torch.device) -> Any:
    """Return the saved state for `stateful`, after checking that it fits.

    A plain model may take the weights of a saved engine.
    """
    if name not in saved:
        raise CheckpointError(
            f"it has no {name!r}, only {', '.join(map(repr, saved)) or 'nothing'}. If you have "
            f"added that since the save, pass missing_ok=[{name!r}]"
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


def _stateful(name: str, value: Any, names: named_state.Names, restorer: DictRestorer) -> Stateful:
    if isinstance(value, OffersStateful):
        return value.__distctx_stateful__()
    if named_state.is_held_by_zero(value):
        raise UsageError(
            f"ZeRO holds the real state of {name!r}, so it cannot be saved by itself. Checkpoint "
            "its engine instead."
        )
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
            even_out=functools.partial(replicas.compare_wrapped, value, "at this save"),
        )
    if isinstance(value, torch.optim.Optimizer):
        named = named_state.NamedOptimizer.of(value, names)
        return Stateful("optimizer", named.capture, named.check, named.load)
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return Stateful(
            "object",
            value.state_dict,
            lambda saved: None,  # only the object itself can tell what fits it
            lambda saved: value.load_state_dict(_in_memory(saved, value.state_dict())),
        )
    if isinstance(value, MutableMapping):
        return Stateful(
            "dict",
            lambda: dict(value),
            functools.partial(check_in_place, value),
            lambda saved: restorer.restore(name, value, _in_memory(saved, value)),
        )
    raise UsageError(
        f"{name!r} is {type(value).__name__}, which cannot be restored in place. Put it in a "
        "dict, or give it state_dict and load_state_dict."
    )


def _in_memory(saved: Any, current: Any) -> Any:
    """Read each tensor of `saved`, and place it like its counterpart in `current`."""
    likes = dict(nested.leaves(current))

    def place(path: nested.Path, leaf: Any) -> Any:
        leaf, like = laid_out_like(leaf, likes.get(path)), likes.get(path)
        if isinstance(leaf, torch.Tensor) and isinstance(like, torch.Tensor):
            return leaf.to(like.device)
        return leaf

    return nested.map_leaves(place, saved)
