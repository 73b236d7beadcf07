"""What one run of `distctx check` is told to do, and what each of its ranks reports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from distctx._adapters import dtensors, opaque

#: A prime, so that it does not divide the length of a weight's rows.
_COLUMNS = 509

#: A small summary of each tensor, by the tensor's name. See `sketches_of`.
Sketches = dict[str, torch.Tensor]
#: The line that has made or iterated over a loader, and how many times it has done so.
CallSite = tuple[str, int]


class UpdateKey(NamedTuple):
    """Identifies an update by its number, counted from 1, and by the index of the trained model."""

    number: int
    model: int


@attrs.frozen
class Plan:
    """How to run the script.

    Attributes:
        ranks: The number of ranks.
        updates: The run is stopped when any model is about to make more than this many.
        backend: The value for `DISTCTX_BACKEND`, or None to leave that variable alone.
        is_survey: Whether to record the script's random draws and sample its datasets.
        fixes_noise: Whether to make noise independent of how the batch is split, as `noise.py`
            explains, and to keep the samples of each batch.
        perturbation: The relative amount by which the weights are changed before training.
        limits: The most batches in an epoch of each training loader. With None, no loader is cut
            short, whether it is for training or for evaluation.
        due: `due()` is true once after each of these numbers of updates.
        preempted: `requested()` is true after this many updates, if that is not None.
        replays: The records of another run, whose batches and learning rates this run uses.
    """

    ranks: int
    updates: int
    backend: str | None = None
    is_survey: bool = False
    fixes_noise: bool = False
    perturbation: float = 0.0
    limits: Mapping[CallSite, int] | None = None
    due: tuple[int, ...] = ()
    preempted: int | None = None
    replays: tuple[Record, ...] = attrs.field(default=(), eq=False)


@attrs.define
class Update:
    """One update of one model, and what the rank has done since the update before it.

    Attributes:
        batches: A digest of each training batch that was read.
        shape: The shape of the first layer's first input.
        layers: For each layer, `size_of` all of its inputs and of all of its outputs.
        draws: For each line that has drawn noise, the first result's shape and digest, and whether
            that was a dropout mask. The digest is None if all values were equal.
        divisors: The numbers by which a loss was divided.
        settings: The numbers in each of the optimizers' `param_groups`.
        gradients: The gradients that the optimizers received. There are none under ZeRO.
        before: The parameters before the update.
        after: The parameters after it.
        outside: The weights that the script keeps outside the trained models, before the update.
        generators: A digest of NumPy's and Python's generators, and of the script's own.
        loss: `engine.loss`.
        norm: The norm of the gradient, before the engine has clipped it.
    """

    batches: list[str] = attrs.Factory(list)
    shape: tuple[int, ...] = ()
    layers: dict[str, tuple[float, float]] = attrs.Factory(dict)
    draws: dict[str, tuple[tuple[int, ...], str | None, bool]] = attrs.Factory(dict)
    divisors: set[float] = attrs.Factory(set)
    settings: list[dict[str, Any]] = attrs.Factory(list)
    gradients: Sketches = attrs.Factory(dict)
    before: Sketches = attrs.Factory(dict)
    after: Sketches = attrs.Factory(dict)
    outside: Sketches = attrs.Factory(dict)
    generators: dict[str, str] = attrs.Factory(dict)
    loss: float | None = None
    norm: float | None = None

    @property
    def movement(self) -> Sketches:
        """How the update has changed each parameter."""
        names = (name for name in self.after if name in self.before)
        return {name: self.after[name] - self.before[name] for name in names}


@attrs.define
class LoaderRecord:
    """What a rank has recorded about one training loader.

    Attributes:
        batches: How many batches the loader has yielded.
        length: The number of batches in an epoch, if that is known.
        items: The length of its dataset, if the loader divides the dataset among the ranks.
        probes: Digests that stand for the first items of that dataset.
        is_global: Whether it has a `global_batch_size`.
    """

    batches: int = 0
    length: int | None = None
    items: int | None = None
    probes: list[str] = attrs.Factory(list)
    is_global: bool = False


@attrs.define
class Record:
    """What one rank reports of one run.

    Attributes:
        updates: The updates, in the order in which they were made.
        pending: What has been recorded so far for the next update.
        loaders: The training loaders, by where they were made.
        samples: For each iteration over a training loader, the pickled samples of each batch. The
            entry is None for a batch that was not collated from a list of samples.
        shapes: The shapes of the trained parameters.
        windows: The `steps` of each call of `accumulate`.
        data_parallel: The ranks that get different batches for the first model, including this one.
        has_own_parameters: Whether any model has parameters that belong to one rank alone.
        strategy: The name of the first engine's `Strategy`, or "" if no engine trains a model.
        is_low_precision: Whether anything was computed in 16 bits.
        other_noise: A line whose noise from torch could not be fixed.
        saves: The number of updates before each save, by its step.
        asks_for_preemption: Whether the script has called `requested()`.
        restored: What each call of `restore` has returned.
        is_finished: Whether the script has ended by itself, without being stopped.
        seconds: How long the script ran.
        seconds_per_update: The shortest time between two updates.
    """

    updates: dict[UpdateKey, Update] = attrs.Factory(dict)
    pending: Update = attrs.Factory(Update)
    loaders: dict[CallSite, LoaderRecord] = attrs.Factory(dict)
    samples: dict[CallSite, list[bytes | None]] = attrs.Factory(dict)
    shapes: set[tuple[int, ...]] = attrs.Factory(set)
    windows: list[int] = attrs.Factory(list)
    data_parallel: Sequence[int] = ()
    has_own_parameters: bool = False
    strategy: str = ""
    is_low_precision: bool = False
    other_noise: str | None = None
    saves: dict[int, int] = attrs.Factory(dict)
    asks_for_preemption: bool = False
    restored: list[int | None] = attrs.Factory(list)
    is_finished: bool = False
    seconds: float = 0.0
    seconds_per_update: float = float("inf")

    @property
    def count(self) -> int:
        """The highest number of updates that any model has made."""
        return max((key.number for key in self.updates), default=0)


def sketches_of(named: Mapping[str, Any]) -> Sketches:
    """Summarize each float tensor in a few hundred numbers. This is collective for a DTensor.

    A sketch is linear in its tensor, so the distance between two sketches is about that between
    the tensors. Records of a large model are therefore small.
    """
    sketches = {}
    for name, tensor in named.items():
        if torch.is_tensor(tensor) and tensor.is_floating_point() and not opaque.is_opaque(tensor):
            full = dtensors.gathered(tensor) if dtensors.is_dtensor(tensor) else tensor.detach()
            if full.numel() and not full.is_meta:
                flat = full.to_dense().cpu().flatten()
                flat = torch.nn.functional.pad(flat, (0, -len(flat) % min(_COLUMNS, len(flat))))
                sketches[name] = flat.view(-1, min(_COLUMNS, len(flat))).sum(0, dtype=torch.float64)
    return sketches


def size_of(tensor: torch.Tensor) -> float:
    """A measure that adds up over the samples of a batch, however ranks divide that batch.

    It is the sum of cubes, since a normalization would make the sum of squares a constant.
    """
    return float(tensor.detach().float().abs().pow(3).sum())
