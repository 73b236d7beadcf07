"""Recording the random numbers that a training loop draws, and fixing their values.

Two ranks draw other dropout masks than one rank does for the same samples, so such runs cannot be
compared. Seeding would not help, since a draw for eight samples does not equal two draws for four.
A run with *fixed noise* therefore has no dropout, and every other draw from torch gives a tensor
that is filled with one value. That value depends only on the update and on the line that draws it,
so it does not change with how the batch is split.
"""

from __future__ import annotations

import collections
import os
import sys
import zlib
from typing import Any

import torch

from distctx._adapters import dispatch
from distctx._internal import frames, random_state
from distctx.check.records import Record
from distctx.collectives.objects import digest_of, fingerprint

#: Noise that is drawn below these folders is for loading data, which is replayed and not fixed.
_LOADING = (os.path.join("torch", "utils", "data", ""), os.path.join("distctx", "data", ""))
#: Noise that is drawn inside these functions initializes a model.
_BUILDING = ("__init__", "reset_parameters", "prepare")
#: A line that draws until it likes the result gets another value after this many draws.
_PATIENCE = 1000


class Noise:
    """Intercepts every torch operator of a rank, and watches the other global generators.

    Args:
        record: The rank's record.
        is_fixed: Whether to fix the noise. Otherwise it is only recorded.
    """

    def __init__(self, record: Record, is_fixed: bool) -> None:
        self._record, self._is_fixed = record, is_fixed
        self._draws: collections.Counter[tuple[str, int]] = collections.Counter()
        #: The states of Python's and NumPy's generators just after `begin_batch` has seeded them.
        self._seeded: dict[str, str] = {}

    def handle(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Run one operator."""
        if operator is torch.ops.aten.div.Tensor and args[0].numel() == 1:
            if isinstance(args[1], (int, float)) and args[0].requires_grad:
                self._record.pending.divisors.add(args[1])
        elif torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ()):
            return self._draw(operator, dispatch.named_arguments(operator, args, kwargs))
        return operator(*args, **kwargs)

    def begin_batch(self) -> None:
        """With fixed noise, seed Python's and NumPy's generators from the number of the update.

        One number for each batch, such as mixup draws, is then the same on any number of ranks.
        """
        if self._is_fixed and not any(each.is_global for each in self._record.loaders.values()):
            state = torch.get_rng_state()
            random_state.seed_host(len(self._record.updates))
            torch.set_rng_state(state)
            self._seeded = _global_generators()

    def record_generators(self) -> None:
        """Record the states of Python's and NumPy's generators for the pending update."""
        for name, state in _global_generators().items():
            # With fixed noise, a generator counts only if it was used after `begin_batch`.
            if not self._is_fixed or self._seeded.get(name, state) != state:
                self._record.pending.generators[name] = state

    def _draw(self, operator: Any, arguments: dict[str, Any]) -> Any:
        codes = [frame.f_code for frame in frames.outwards(sys._getframe())]
        is_collating = any(code.co_name == "collate_and_keep" for code in codes)
        is_loading = any(part in code.co_filename for code in codes for part in _LOADING)
        is_building = any(code.co_name in _BUILDING for code in codes)
        # Until the first batch or update, noise builds the data and the model.
        is_training = self._record.updates or self._record.pending.batches
        if not (is_collating or (is_training and not is_loading and not is_building)):
            return _call(operator, arguments)
        name, line = operator.overloadpacket.__name__, frames.user_line()
        if not self._is_fixed:
            result = _call(operator, arguments)
        else:
            # A worker does not know which update its batch is for.
            key = (line, 0 if is_collating else len(self._record.updates))
            self._draws[key] += not is_collating
            seed = zlib.crc32(repr((key, self._draws[key] // _PATIENCE)).encode())
            if (result := _fixed(operator, name, arguments, seed)) is None:
                self._record.other_noise = f"{name} at {line}"
                result = _call(operator, arguments)
        drawn = result[1] if name == "native_dropout" else result
        if type(drawn) is torch.Tensor and drawn.numel() and name != "randperm":
            digest = fingerprint(drawn) if drawn.ne(drawn.flatten()[0]).any() else None
            is_dropout = any("dropout" in code.co_name for code in codes)
            self._record.pending.draws.setdefault(line, (tuple(drawn.shape), digest, is_dropout))
        return result


def _global_generators() -> dict[str, str]:
    """A digest of the state of Python's and of NumPy's global generator."""
    states = random_state.capture(torch.device("cpu"))
    names = {"Python's random": "python", "np.random": "numpy"}
    return {name: digest_of(repr(states.get(key)).encode()) for name, key in names.items()}


def _call(operator: Any, arguments: dict[str, Any]) -> Any:
    """Call an operator with named arguments, apart from `self`, which it takes only by position."""
    rest = dict(arguments)
    return operator(*([rest.pop("self")] if "self" in rest else []), **rest)


def _fixed(operator: Any, name: str, arguments: dict[str, Any], seed: int) -> Any:
    """The result of a random operator with fixed noise, or None if it cannot be fixed."""
    if name == "native_dropout":
        return arguments["input"].clone(), torch.ones_like(arguments["input"], dtype=torch.bool)
    if "attention" in name or "dropout" in arguments:  # a recurrent layer has "dropout"
        rates = arguments.keys() & {"dropout", "dropout_p"}
        return _call(operator, {**arguments, **dict.fromkeys(rates, 0.0)})
    result = _call(operator, arguments)
    if type(result) is not torch.Tensor:
        return None
    with random_state.preserved():
        torch.default_generator.manual_seed(seed)
        uniform, normal = float(torch.rand((), device="cpu")), float(torch.randn((), device="cpu"))
    match name.removesuffix("_like").rstrip("_"):
        case "bernoulli":  # 1 wherever p > 0, so a dropout mask keeps everything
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
