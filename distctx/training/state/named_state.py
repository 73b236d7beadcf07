"""Training state keyed by parameter name, so that it fits any backend, stage and world size."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, TypeVar

import attrs
import torch
from torch import nn

from distctx._adapters import marks, module_private, opaque
from distctx._internal import nested
from distctx.errors import CheckpointError
from distctx.training.model.wrappers import plain_name, without_recomputation
from distctx.training.state.deferred import Deferred, laid_out_like

Names = Mapping[int, str]
#: By the index of a parameter, the leaves of its state in an optimizer.
_Leaves = Mapping[int, Mapping[nested.Path, Any]]
K = TypeVar("K")
R = TypeVar("R")

#: The attribute in which an optimizer keeps its `ShardedOptimizerState`, while ZeRO has its state.
SHARDED_STATE = "_distctx_sharded_state"
#: The attribute in which a shard keeps the `id` of the full parameter that temporarily replaces it.
STAND_IN = "_distctx_stand_in"
_MANY_CHILDREN = 100


def is_held_by_zero(value: object) -> bool:
    """Whether ZeRO holds the real state of this model or optimizer, so its own is incomplete."""
    if isinstance(value, nn.Module):
        return any(map(marks.is_partitioned, value.parameters()))
    return isinstance(value, torch.optim.Optimizer) and SHARDED_STATE in vars(value)


def parameter_names(model: nn.Module, prefix: str = "") -> dict[int, str]:
    """The name of each parameter in the unwrapped model, by the parameter's `id`."""
    return {id(p): prefix + plain_name(model, name) for name, p in model.named_parameters()}


def once_for_tied(convert: Callable[[K, Any], R], values: Mapping[K, Any]) -> dict[K, R]:
    """Map `convert(key, value)` over a dict, but only once for an object that has several keys.

    That is how tied weights stay one object, and so are gathered, copied and stored once.
    """
    converted: dict[int, R] = {}
    for key, value in values.items():
        if id(value) not in converted:
            converted[id(value)] = convert(key, value)
    return {key: converted[id(value)] for key, value in values.items()}


def model_state(
    model: nn.Module, weight_of: Callable[[nn.Parameter], Any] | None = None
) -> dict[str, Any]:
    """The state dict under the names of the unwrapped model.

    If the parameters' values are kept elsewhere, as under ZeRO, `weight_of` returns each of them.
    """
    state = model.state_dict(keep_vars=True) if weight_of else model.state_dict()
    every = model.named_parameters(remove_duplicate=False)
    named = ((without_recomputation(name), parameter) for name, parameter in every)
    parameters = {name: parameter for name, parameter in named if name in state}
    state.update(
        once_for_tied(lambda name, p: weight_of(p) if weight_of else state[name], parameters)
    )
    return {plain_name(model, name): value for name, value in state.items()}


def check_weights(
    model: nn.Module, mine: Mapping[str, Any], saved: Mapping[str, Any], source: str = "checkpoint"
) -> None:
    """Raise `CheckpointError` unless `saved` has the names and shapes of the state `mine`."""
    flexible = functools.cache(lambda: buffers_of_any_shape(model))
    problems = [f"{name} is not in the {source}" for name in mine if name not in saved]
    problems += [f"{name} is not in the model" for name in saved if name not in mine]
    problems += [
        f"{name} is {list(value.shape)} in the model, {list(saved[name].shape)} in the {source}"
        for name, value in mine.items()
        if isinstance(value, (torch.Tensor, Deferred))
        and not isinstance(value, (nn.UninitializedParameter, nn.UninitializedBuffer))
        and getattr(saved.get(name), "shape", value.shape) != value.shape
        and not (name.endswith(module_private.EXTRA_STATE) or name in flexible())
    ]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise CheckpointError("; ".join(problems[:5]) + more)


def buffers_of_any_shape(model: nn.Module) -> set[str]:
    """The buffers whose modules have their own loading code, which may resize them.

    The observers of `torch.ao.quantization` are such modules.
    """
    return {
        plain_name(model, f"{prefix}.{key}".lstrip("."))
        for prefix, module in model.named_modules()
        if module_private.loads_in_its_own_way(module)
        for key, _ in module.named_buffers(recurse=False)
    }


def load_model(model: nn.Module, saved: Mapping[str, Any], prefix: str = "") -> None:
    """Load a result of `model_state` into `model`, whose names in `saved` begin with `prefix`."""
    children = dict(model.named_children())
    # For each child, torch scans all keys, which takes seconds if there are thousands of children.
    if len(children) > _MANY_CHILDREN and module_private.only_holds_children(model):
        for name, child in children.items():
            load_model(child, saved, f"{prefix}{name}.")
        return
    state = model.state_dict()  # keeps the metadata that modules read as they load
    current = dict(nested.leaves(state))
    for name in state:  # extra state may have tensors inside it
        value = saved[prefix + plain_name(model, name)]
        state[name] = nested.map_leaves(
            lambda p, v: laid_out_like(v, current.get(p)), value, (name,)
        )
    # A module may list entries that it does not load, as a quantized layer does with its scales.
    tensors = (*model.named_parameters(remove_duplicate=False), *model.named_buffers())
    has_others = not state.keys() <= {name for name, _ in tensors}
    model.load_state_dict(state, **{"strict": False} if has_others else {})
    check_loaded(model.state_dict(), state, prefix)


def check_loaded(now: Mapping[str, Any], given: Mapping[str, Any], prefix: str = "") -> None:
    """Raise `CheckpointError` unless a model's state `now` has each tensor that it was `given`."""
    found = dict(nested.leaves(now))
    for path, tensor in nested.leaves(given):
        # Extra state of bytes is usually a pickle, and equal objects can pickle differently.
        is_extra = path[0].endswith(module_private.EXTRA_STATE)
        is_pickle = is_extra and getattr(tensor, "dtype", None) == torch.uint8
        if not (is_pickle or _is_among(tensor, [found.get(path)])):
            raise CheckpointError(
                f"after load_state_dict, {prefix}{'/'.join(map(str, path))} does not have the "
                "value it was given. Build the model as the run that saved it did, with the same "
                "tied weights and the same quantized base, or fix how that module loads its state"
            )


def _is_among(value: Any, others: Iterable[Any]) -> bool:
    """Whether one of `others` equals the tensor `value`. True if `value` is not a tensor."""
    tensors = (each for each in others if isinstance(each, torch.Tensor))
    return not torch.is_tensor(value) or any(opaque.has_values_of(each, value) for each in tensors)


def _has_adams_state(kind: str) -> bool:
    """Whether the optimizer class of this name needs only Adam's two moments and its step count."""
    return "Adam" in kind and kind not in ("Adamax", "NAdam")


def upgraded(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Normalize an optimizer's saved state, so that any optimizer of its family can load it."""
    groups = [  # version 0.1.0 left the prefix of `checkpoint_wrapper` in the names
        {**group, "params": list(map(without_recomputation, group["params"]))}
        for group in saved["groups"]
    ]
    state = {without_recomputation(name): value for name, value in saved["state"].items()}
    if saved["kind"] == "FusedAdam":  # it leaves the count at 0, but for a group's last parameter
        for group in groups:
            names = [name for name in group["params"] if "step" in state.get(name, {})]
            count = max((state[name]["step"] for name in names), default=0)
            state.update({n: {**state[n], "step": state[n]["step"] or count} for n in names})
    return {**saved, "groups": groups, "state": state}


def saved_settings(group: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a saved parameter group that a restore should take over.

    The choice of kernels is left to the running script. It does not change the result, and the
    saved run may have been on another device.
    """
    kept = ("params", "capturable", "foreach", "fused")
    return {key: value for key, value in group.items() if key not in kept}


@attrs.frozen
class NamedOptimizer:
    """An optimizer whose state is saved by parameter name, and not by position."""

    optimizer: torch.optim.Optimizer
    #: The name of each parameter of each group. ZeRO replaces the optimizer's own lists.
    groups: list[list[str]]

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer, names: Names) -> NamedOptimizer:
        """Name the optimizer's parameters from `names`, and any others by their position."""
        groups = [
            [
                names.get(vars(p).get(STAND_IN, id(p)), f"#{number}.{index}")
                for index, p in enumerate(group["params"])
            ]
            for number, group in enumerate(optimizer.param_groups)
        ]
        return cls(optimizer, groups)

    def settings(self) -> list[dict[str, Any]]:
        """The parameter groups, with names in place of parameters."""
        pairs = zip(self.optimizer.param_groups, self.groups, strict=True)
        return [{**group, "params": names} for group, names in pairs]

    def describe(self, state: Mapping[str, Any]) -> dict[str, Any]:
        """The optimizer's entry in a checkpoint, given each parameter's `state` by name."""
        return {"kind": type(self.optimizer).__name__, "state": state, "groups": self.settings()}

    def capture(self) -> dict[str, Any]:
        """Return the optimizer's entry in a checkpoint, with all of its state."""
        plain = self.optimizer.state_dict()
        name_of = {
            index: name
            for group, names in zip(plain["param_groups"], self.groups, strict=True)
            for index, name in zip(group["params"], names, strict=True)
        }
        state = {name_of[index]: value for index, value in plain["state"].items()}
        extra = {key: value for key, value in plain.items() if key not in ("state", "param_groups")}
        own_dtypes = {
            key
            for group in self.optimizer.param_groups
            for parameter in group["params"]
            for key, value in self.optimizer.state.get(parameter, {}).items()
            if getattr(value, "dtype", parameter.dtype) != parameter.dtype and key != "step"
        }
        notes = {"own_dtypes": sorted(own_dtypes)} if own_dtypes else {}
        return {**self.describe(state), "extra": extra, **notes}

    def check(self, saved: Mapping[str, Any]) -> None:
        """Raise `CheckpointError` unless `load` can load `saved`."""
        mine, theirs = type(self.optimizer).__name__, saved["kind"]
        theirs_will_do = _has_adams_state(theirs) or theirs == "NAdam"
        if mine != theirs and not (_has_adams_state(mine) and theirs_will_do):
            raise CheckpointError(f"the optimizer is {mine}, but the checkpoint's is {theirs}")
        saved = upgraded(saved)
        saved_groups = [set(group["params"]) for group in saved["groups"]]
        if saved_groups != [set(names) for names in self.groups]:
            raise CheckpointError(
                f"the optimizer's groups hold {self.groups!r:.200}, but the checkpoint's hold "
                f"{[group['params'] for group in saved['groups']]!r:.200}"
            )

    def load(self, saved: Mapping[str, Any]) -> None:
        """Load what `capture` has returned."""
        saved, state, groups, index = upgraded(saved), {}, [], 0
        for group, names, settings in zip(
            self.optimizer.param_groups, self.groups, saved["groups"], strict=True
        ):
            indices = list(range(index, index + len(names)))
            groups.append({**group, **saved_settings(settings), "params": indices})
            for parameter, name in zip(group["params"], names, strict=True):
                if name in saved["state"]:
                    state[index] = nested.map_leaves(
                        lambda _, value, like=parameter: laid_out_like(value, like),  # type: ignore[misc]
                        saved["state"][name],
                    )
                index += 1
        given = {index: dict(nested.leaves(each)) for index, each in state.items()}
        self.optimizer.load_state_dict(
            {"state": state, "param_groups": groups, **saved.get("extra", {})}
        )
        self._undo_casts(given, saved.get("own_dtypes", ()))
        self._check_loaded(given)

    def _undo_casts(self, given: _Leaves, own_dtypes: Container[str]) -> None:
        """Undo torch's cast of all state to its parameter's dtype, where the state had its own."""
        parameters = [each for group in self.optimizer.param_groups for each in group["params"]]
        for index, leaves in given.items():
            own = self.optimizer.state.get(parameters[index], {})
            for key, now in own.items():
                value = leaves.get((key,))
                if torch.is_tensor(value) and torch.is_tensor(now) and key != "step":
                    keeps_dtype = key in own_dtypes or not value.is_floating_point()
                    own[key] = value.to(now.device) if keeps_dtype else now

    def _check_loaded(self, given: _Leaves) -> None:
        """Raise `CheckpointError` unless the optimizer has kept each tensor that it was given.

        A newer library may have moved a tensor to another key, so then any key will do.
        """
        names, state = [n for group in self.groups for n in group], self.optimizer.state_dict()
        for index, leaves in given.items():
            found = dict(nested.leaves(state["state"].get(index, {})))
            for path, value in leaves.items():
                if not _is_among(value, [found[path]] if path in found else found.values()):
                    raise CheckpointError(
                        f"after {type(self.optimizer).__name__}.load_state_dict, the {path[-1]} of "
                        f"{names[index]} does not have the value that it was given, so training "
                        "would not continue where it stopped. Fix that method, or list only the "
                        "model in the checkpoint's state"
                    )
