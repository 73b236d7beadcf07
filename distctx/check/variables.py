"""Finding the weights and the random generators that a script keeps in its own variables."""

from __future__ import annotations

import random
import sys
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from distctx._adapters import dtensors
from distctx._internal import frames
from distctx.collectives.objects import digest_of
from distctx.training.engine import Engine

_DEPTH = 2


def of_the_script() -> Iterator[tuple[str, Any]]:
    """The variables of the running functions, and the attributes of the script's own objects."""
    seen: set[int] = set()

    def visit(names: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
        for name, value in list(names.items()):
            if id(value) not in seen and not name.startswith("__"):
                seen.add(id(value))
                yield prefix + name, value
                if depth and _is_users(type(value)) and not issubclass(type(value), nn.Module):
                    yield from visit(getattr(value, "__dict__", {}), f"{prefix}{name}.", depth - 1)

    for frame in reversed(list(frames.user_frames(sys._getframe()))):
        yield from visit(dict(frame.f_locals), "", _DEPTH)


def weights_in(name: str, value: Any, shapes: Collection[Any]) -> dict[str, torch.Tensor]:
    """A variable's parameters, or its tensors if they copy a model that has those `shapes`."""
    kind = type(value)
    if issubclass(kind, (Engine, nn.Module)):
        named = dict((value.module if issubclass(kind, Engine) else value).named_parameters())
    elif issubclass(kind, nn.Parameter):
        named = {"data": value}
    elif issubclass(kind, (dict, list, tuple)) and len(value) <= 4 * len(shapes):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        named = {key: each for key, each in pairs if torch.is_tensor(each)}
        named = named if {each.shape for each in named.values()} >= set(shapes) else {}
    else:
        return {}
    return {f"{name}.{key}": tensor for key, tensor in named.items()}


def shards_of(named: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """This rank's part of each, since another rank may not have the variable.

    The name includes the part's shape, so that it is not compared with a part of another size.
    """
    shards = {name: dtensors.local(tensor.detach()) for name, tensor in named.items()}
    return {f"{name} {list(shard.shape)}": shard for name, shard in shards.items()}


def generator_state(value: Any) -> str | None:
    """The library and a digest of a generator of torch, NumPy or Python, and else None."""
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if issubclass(kind, torch.Generator):
        state = value.get_state().tolist()
    elif kind is random.Random:
        state = value.getstate()
    elif numpy and kind in (numpy.Generator, numpy.RandomState):
        state = value.bit_generator.state if kind is numpy.Generator else value.get_state()
    else:
        return None
    return f"{kind.__module__} {digest_of(repr(state).encode())}"


def _is_users(kind: type) -> bool:
    """Whether the class is from the script or its project, or from a library of averages."""
    path = getattr(sys.modules.get(kind.__module__), "__file__", None) or sys.base_prefix
    is_installed = "-packages" in path or path.startswith(sys.base_prefix) or frames.is_ours(path)
    return not is_installed or hasattr(kind, "copy_to")
