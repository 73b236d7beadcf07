"""Noting the noise that a training loop draws from torch, or else taming it.

Two ranks draw other dropout masks than one rank does for the same samples, so such runs cannot be
compared. Seeding would not help, since a draw for eight samples is not two draws for four. A
*tamed* run therefore has no dropout, and each other draw gives a tensor that is full of one value.
That value depends only on the update and on the line that draws it, so no split changes it.
"""

from __future__ import annotations

import collections
import os
import sys
import zlib
from collections.abc import Callable
from typing import Any

import torch

from distctx._adapters import dispatch
from distctx._internal import frames, random_state
from distctx.check.records import Record, Update
from distctx.collectives.objects import fingerprint

#: Noise that is drawn below these folders is for loading data, which is replayed and not tamed.
_LOADING = (os.path.join("torch", "utils", "data", ""), os.path.join("distctx", "data", ""))
_BUILDING = ("__init__", "reset_parameters", "prepare")
#: A line that draws until it likes the result gets another value after this many draws.
_PATIENCE = 1000


class Noise:
    """Is given every operator of a rank.

    Args:
        record: The rank's.
        coming: Returns the update that is being worked on.
        is_tamed: Whether to tame the noise. If not, it is only noted.

    Attributes:
        is_on: Whether training has begun. Until then, noise builds the data and the model.
    """

    def __init__(self, record: Record, coming: Callable[[], Update], is_tamed: bool) -> None:
        self._record, self._coming, self._is_tamed = record, coming, is_tamed
        self._draws: collections.Counter[tuple[str, int]] = collections.Counter()
        self.is_on = False

    def handle(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Run one operator."""
        if operator is torch.ops.aten.div.Tensor and args[0].numel() == 1:
            if isinstance(args[1], (int, float)) and args[0].requires_grad:
                self._coming().divisors.add(args[1])
        elif torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ()):
            return self._draw(operator, dispatch.named_arguments(operator, args, kwargs))
        return operator(*args, **kwargs)

    def _draw(self, operator: Any, arguments: dict[str, Any]) -> Any:
        codes = [frame.f_code for frame in frames.outwards(sys._getframe())]
        is_collating = any(code.co_name == "collate_and_keep" for code in codes)
        is_loading = any(part in code.co_filename for code in codes for part in _LOADING)
        is_building = any(code.co_name in _BUILDING for code in codes)
        if not (is_collating or (self.is_on and not is_loading and not is_building)):
            return _call(operator, arguments)
        name, line = operator.overloadpacket.__name__, frames.user_line()
        if not self._is_tamed:
            result = _call(operator, arguments)
        else:
            # A worker does not know which update its batch is for.
            key = (line, 0 if is_collating else len(self._record.updates))
            self._draws[key] += not is_collating
            seed = zlib.crc32(repr((key, self._draws[key] // _PATIENCE)).encode())
            if (result := _tamed(operator, name, arguments, seed)) is None:
                self._record.other_noise = f"{name} at {line}"
                result = _call(operator, arguments)
        drawn = result[1] if name == "native_dropout" else result
        if type(drawn) is torch.Tensor and drawn.numel() and name != "randperm":
            digest = fingerprint(drawn) if drawn.ne(drawn.flatten()[0]).any() else None
            is_dropout = any("dropout" in code.co_name for code in codes)
            self._coming().draws.setdefault(line, (tuple(drawn.shape), digest, is_dropout))
        return result


def _call(operator: Any, arguments: dict[str, Any]) -> Any:
    """An operator cannot take `self` by name."""
    rest = dict(arguments)
    return operator(*([rest.pop("self")] if "self" in rest else []), **rest)


def _tamed(operator: Any, name: str, arguments: dict[str, Any], seed: int) -> Any:
    """The result of a random operator in a tamed run, or None if it has no tame form."""
    if name == "native_dropout":
        return arguments["input"].clone(), torch.ones_like(arguments["input"], dtype=torch.bool)
    if "attention" in name or "dropout" in arguments:  # or a recurrent layer
        rates = arguments.keys() & {"dropout", "dropout_p"}
        return _call(operator, {**arguments, **dict.fromkeys(rates, 0.0)})
    result = _call(operator, arguments)
    if type(result) is not torch.Tensor:
        return None
    with random_state.preserved():
        torch.default_generator.manual_seed(seed)
        uniform, normal = float(torch.rand((), device="cpu")), float(torch.randn((), device="cpu"))
    match name.removesuffix("_like").rstrip("_"):
        case "bernoulli":  # whatever can happen does, so a dropout mask keeps everything
            value = arguments.get("p", arguments["self"] if name == "bernoulli" else 0.5) > 0
        case "rand" | "uniform":
            low = arguments.get("from", 0.0)
            value = low + (arguments.get("to", 1.0) - low) * uniform
        case "randn" | "normal":
            value = arguments.get("mean", 0.0) + arguments.get("std", 1.0) * normal
        case "randint" | "random" if high := arguments.get("high", arguments.get("to")):
            low = arguments.get("low", arguments.get("from", 0))
            value = low + int((high - low) * uniform)
        case "exponential":
            value = uniform / arguments.get("lambd", 1.0)
        case "randperm":
            value = torch.arange(len(result))
        case "multinomial":
            value = arguments["self"].argsort(descending=True, stable=True)[..., : result.shape[-1]]
        case _:
            return None
    value = torch.as_tensor(value)
    return result.copy_(value) if value.ndim == 0 or value.shape == result.shape else None
