"""Training state by parameter name, so that it fits any backend, stage and world size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
from torch import nn

from distctx._internal import nested
from distctx.errors import CheckpointError
from distctx.training.models import plain_name

Names = Mapping[int, str]
#: An attribute of a model or optimizer whose real state is in a ZeRO engine's shards.
OWNED_BY_ZERO = "_distctx_owned_by_zero"


class Deferred:
    """A tensor that is not in this rank's memory. Fetch one at a time."""

    def __init__(self, shape: Iterable[int], dtype: torch.dtype, fetch: Callable[[], torch.Tensor]):
        self.shape, self.dtype, self.fetch = torch.Size(shape), dtype, fetch


def is_dtensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and hasattr(value, "placements")


def whole(value: Any) -> Any:
    return value.fetch() if isinstance(value, Deferred) else value


def laid_out_like(value: Any, like: Any) -> Any:
    """`value` in memory: this rank's shard of it, if `like` is sharded by FSDP2."""
    value = whole(value)
    if not (is_dtensor(like) and isinstance(value, torch.Tensor) and value.shape == like.shape):
        return value
    from torch.distributed.tensor import DTensor, Replicate

    mesh = like.device_mesh
    everywhere = DTensor.from_local(value.to(like.device), mesh, [Replicate()] * mesh.ndim)
    return everywhere.redistribute(mesh, like.placements).clone()


def parameter_names(model: nn.Module, prefix: str = "") -> dict[int, str]:
    return {id(p): prefix + plain_name(model, name) for name, p in model.named_parameters()}


def model_state(model: nn.Module) -> dict[str, Any]:
    """Tied weights are one object."""
    state = model.state_dict()
    tied: dict[int, Any] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in state:
            state[name] = tied.setdefault(id(parameter), state[name])
    return {plain_name(model, name): value for name, value in state.items()}


def check_weights(mine: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    problems = [f"{name} is not in the checkpoint" for name in mine if name not in saved]
    problems += [f"{name} is not in the model" for name in saved if name not in mine]
    problems += [
        f"{name} is {list(value.shape)} in the model, {list(saved[name].shape)} in the checkpoint"
        for name, value in mine.items()
        if isinstance(value, (torch.Tensor, Deferred))
        and not isinstance(value, (nn.UninitializedParameter, nn.UninitializedBuffer))
        and getattr(saved.get(name), "shape", value.shape) != value.shape
    ]
    if problems:
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise CheckpointError("; ".join(problems[:5]) + more)


def load_model(model: nn.Module, saved: Mapping[str, Any]) -> None:
    state = model.state_dict()  # keeps the metadata that modules read as they load
    for name, current in state.items():
        state[name] = laid_out_like(saved[plain_name(model, name)], current)
    model.load_state_dict(state)


@attrs.frozen
class NamedOptimizer:
    optimizer: torch.optim.Optimizer
    #: The name of each parameter of each group. ZeRO replaces the optimizer's own lists.
    groups: list[list[str]]

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer, names: Names) -> NamedOptimizer:
        groups = [
            [names.get(id(p), f"#{number}.{index}") for index, p in enumerate(group["params"])]
            for number, group in enumerate(optimizer.param_groups)
        ]
        return cls(optimizer, groups)

    def settings(self) -> list[dict[str, Any]]:
        pairs = zip(self.optimizer.param_groups, self.groups, strict=True)
        return [{**group, "params": names} for group, names in pairs]

    def describe(self, state: Mapping[str, Any]) -> dict[str, Any]:
        return {"kind": type(self.optimizer).__name__, "state": state, "groups": self.settings()}

    def capture(self) -> dict[str, Any]:
        plain = self.optimizer.state_dict()
        name_of = {
            index: name
            for group, names in zip(plain["param_groups"], self.groups, strict=True)
            for index, name in zip(group["params"], names, strict=True)
        }
        state = {name_of[index]: value for index, value in plain["state"].items()}
        extra = {key: value for key, value in plain.items() if key not in ("state", "param_groups")}
        return {**self.describe(state), "extra": extra}

    def check(self, saved: Mapping[str, Any]) -> None:
        mine, theirs = type(self.optimizer).__name__, saved["kind"]
        if mine != theirs and not ("Adam" in mine and "Adam" in theirs):
            raise CheckpointError(f"the optimizer is {mine}, but the checkpoint's is {theirs}")
        saved_groups = [set(group["params"]) for group in saved["groups"]]
        if saved_groups != [set(names) for names in self.groups]:
            raise CheckpointError(
                f"the optimizer's groups hold {self.groups!r:.200}, but the checkpoint's hold "
                f"{[group['params'] for group in saved['groups']]!r:.200}"
            )

    def load(self, saved: Mapping[str, Any]) -> None:
        state, groups, index = {}, [], 0
        for group, names, settings in zip(
            self.optimizer.param_groups, self.groups, saved["groups"], strict=True
        ):
            groups.append({**settings, "params": list(range(index, index + len(names)))})
            for parameter, name in zip(group["params"], names, strict=True):
                if name in saved["state"]:
                    state[index] = nested.map_leaves(
                        lambda _, value, like=parameter: laid_out_like(value, like),  # type: ignore[misc]
                        saved["state"][name],
                    )
                index += 1
        self.optimizer.load_state_dict(
            {"state": state, "param_groups": groups, **saved.get("extra", {})}
        )
