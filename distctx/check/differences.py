"""Finding the update at which two runs begin to differ, and the usual causes of that."""

from __future__ import annotations

import collections
import itertools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from distctx.check.records import Record, Sketches, Update, UpdateKey

Updates = Mapping[UpdateKey, Update]
#: A tensor's scale counts as at least this fraction of the largest scale, because a much smaller
#: tensor may hold nothing but rounding errors.
_SMALLEST_SCALE = 1e-3
#: A difference must be this many times what the perturbation of a control run has led to.
_MARGIN = 5
#: If a control run differs by this much at its first update, the script is not repeatable.
_UNREPEATABLE = 0.2


class Gap(NamedTuple):
    """A relative distance between two runs.

    Attributes:
        key: The update.
        part: "a gradient", "a weight" or "a module outside the engines".
        name: The tensor's name.
        size: The distance.
    """

    key: UpdateKey
    part: str
    name: str
    size: float


class Difference(NamedTuple):
    """What a check reports.

    Attributes:
        update: The number of the first update that differs, if the difference has one.
        what: What has differed first, in one or two words.
        detail: The same, as a sentence.
        causes: The usual causes, and what to do about them.
    """

    update: int | None
    what: str
    detail: str
    causes: str


def gaps(first: Updates, second: Updates) -> Iterator[Gap]:
    """All distances between two runs, in the order in which they have come about."""
    start = next(iter(first.values())).outside
    moving = _moving(first)
    for count, key in enumerate(key for key in second if key in first):
        ours, theirs = first[key], second[key]
        is_finite = [math.isfinite(each.norm or 0) for each in (ours, theirs)]
        if is_finite[0] != is_finite[1]:
            yield Gap(key, "a gradient", "the model", math.inf)
        elif ours.norm and theirs.norm is not None and is_finite[0]:
            yield Gap(key, "a gradient", "the model", abs(theirs.norm / ours.norm - 1))
        # A variable that the loop sets after each update is not current before the first.
        names = [name for name in moving if count and name in theirs.outside]
        moved = [{n: u.outside[n] - start[n] for n in names} for u in (ours, theirs)]
        parts = {
            "a gradient": (ours.gradients, theirs.gradients),
            "a weight": (ours.movement, theirs.movement),
            "a module outside the engines": moved,
        }
        for part, pair in parts.items():
            sizes = sorted(distances(*pair).items(), key=lambda each: -each[1])
            yield from (Gap(key, part, name, size) for name, size in sizes)


def distances(first: Sketches, second: Sketches) -> dict[str, float]:
    """The relative distance of each tensor that both have, and that is finite in both."""
    pairs = {n: (first[n], second[n]) for n in first if n in second}
    pairs = {n: (a, b) for n, (a, b) in pairs.items() if a.shape == b.shape}
    scales = {name: float(a.norm() + b.norm()) / 2 for name, (a, b) in pairs.items()}
    scales = {name: scale for name, scale in scales.items() if math.isfinite(scale)}
    least = _SMALLEST_SCALE * max(scales.values(), default=0) or 1.0
    return {n: float(pairs[n][0].dist(pairs[n][1])) / max(s, least) for n, s in scales.items()}


def first_beyond(found: Sequence[Gap], floor: float, control: Sequence[Gap] = ()) -> Gap | None:
    """The first gap above `floor` that is too large for rounding, judging by the `control` run.

    Rounding may show in one run an update sooner than in another, so the next update counts too.
    """
    noise = collections.defaultdict(list)
    for gap in control:
        noise[gap.key.model, gap.part, gap.name].append(gap)
    for gap in (gap for gap in found if gap.size > floor):
        alike = noise[gap.key.model, gap.part, gap.name]
        sizes = [each.size for each in alike if each.key.number <= gap.key.number + 1]
        if gap.size > _MARGIN * max(sizes, default=0):
            return gap
    return None


def is_repeatable(control: Sequence[Gap]) -> bool:
    """Whether the first update of a control run was at all like that of the run itself."""
    sizes = [gap.size for gap in control if gap.key == control[0].key]
    return not sizes or statistics.median(sizes) < _UNREPEATABLE


def between_sizes(gap: Gap, one: Record, many: Sequence[Record]) -> Difference:
    """Explain a gap between one rank with joined batches and several ranks."""
    ours, theirs, size = one.updates[gap.key], many[0].updates[gap.key], len(many)
    near = _nearness(one, gap.key)
    if gap.part == "a module outside the engines":
        causes = "Its gradients are not averaged. Give it to ctx.prepare, or put it in the model."
        return _plain(gap, causes)
    layers = [rank.updates[gap.key].layers for rank in many if gap.key in rank.updates]
    if len(set(map(str, layers))) == 1:  # all ranks had the same batch, which one rank got once
        layers = layers[:1]
    # Padding a joined batch to its longest sample changes every layer's input, and is harmless.
    is_unpadded = len({rank.updates[gap.key].shape[1:] for rank in (one, *many)}) == 1
    for name, (given, made) in ours.layers.items():
        totals = [sum(each.get(name, (0, 0))[side] for each in layers) for side in (0, 1)]
        if abs(totals[0] - given) > near * given:
            if name != next(iter(ours.layers)) or not is_unpadded:
                break
            detail = f"the input of {name} depends on how the batch is split"
            return Difference(gap.key.number, "a layer's input", detail, _STATISTICS)
        if abs(totals[1] - made) > near * made:
            detail = f"the output of {name} depends on how the batch is split"
            return Difference(gap.key.number, "a layer's output", detail, _BATCH_NORM)
    losses = theirs.loss / ours.loss if ours.loss and theirs.loss is not None else None
    ratio = losses if losses and abs(losses - 1) > near else _gradient_ratio(ours, theirs)
    what = "the loss" if ratio is losses else "a gradient"
    detail = f"{what if ratio is losses else 'the gradient'} is {ratio or 1:.4g} times one rank's"
    if ratio and math.isclose(ratio, 1 / size, rel_tol=0.02):
        causes = _DIVIDED if size in theirs.divisors - ours.divisors else _SUMMED
        is_only_gradient = losses is not None and ratio is not losses
        return Difference(gap.key.number, what, detail, _DETACHED if is_only_gradient else causes)
    if ratio and math.isclose(ratio, size, rel_tol=0.02):
        return Difference(gap.key.number, what, detail, _MULTIPLIED)
    if ratio and ratio is losses:
        return Difference(gap.key.number, what, detail, _NO_MEAN)
    if gap.part == "a weight" and ours.gradients:
        return _plain(gap, _OWN_STEP)
    return _plain(gap, _EDITED if losses else f"{_NO_MEAN} {_EDITED}")


def across_a_restart(gap: Gap, unbroken: Updates, resumed: Updates) -> Difference:
    """Explain a gap between an unbroken run and a resumed one."""
    ours, theirs = unbroken[gap.key], resumed[gap.key]
    first = next(key for key in resumed if key.model == gap.key.model)

    def found(what: str, detail: str, thing: str) -> Difference:
        return Difference(gap.key.number, what, detail, _UNSAVED.format(thing))

    lost = distances(unbroken[first].before, resumed[first].before) if first in unbroken else {}
    if max(lost.values(), default=0) > 1e-5:
        name = max(lost, key=lambda name: lost[name])
        return found("a weight", f"{name} is not what it was at the save", "The engine or model")
    # Only the last batch is compared, since either run may have read another just to inspect it.
    if ours.batches[-1:] != theirs.batches[-1:]:
        causes = _UNSAVED.format("The loader") + " Count epochs with loader.epochs(n)."
        return Difference(gap.key.number, "samples", "it trains on other samples", causes)
    for mine, other in zip(ours.settings, theirs.settings, strict=False):
        for name in (name for name in mine if mine[name] != other.get(name)):
            detail = f"{name} is {other.get(name)}, and not {mine[name]}"
            return found(
                "the learning rate", detail, "The scheduler, or the counter that it reads,"
            )
    for name, state in theirs.generators.items():
        if ours.generators.get(name, state) != state:
            detail = f"the generator {name} differs"
            return Difference(gap.key.number, "noise", detail, _UNSAVED_GENERATOR)
    outside = distances(ours.outside, theirs.outside)
    if gap.part == "a module outside the engines" or max(outside.values(), default=0) > 1e-5:
        name = max(outside, key=lambda name: outside[name]).rpartition(" [")[0]
        return found("a module outside the engines", f"{name} differs", "An average or a module")
    if gap.part == "a weight":
        return _plain(gap, _UNSAVED.format("The optimizer"))
    unsaved = _UNSAVED.format("A counter, a buffer or a random generator of your own")
    return _plain(
        gap,
        f"{unsaved} Or the resumed run does not go on from the line that has saved: it may fetch a "
        "batch or evaluate once more, which draws random numbers. Save last in the loop's body.",
    )


def between_backends(gap: Gap, ddp: Updates, other: Updates) -> Difference:
    """Explain a gap between DDP and a backend that shards."""
    ours, theirs = ddp[gap.key], other[gap.key]
    if (
        ours.loss
        and theirs.loss
        and abs(theirs.loss / ours.loss - 1) > 1e-4
        and gap.key.number == 1
    ):
        detail = f"the loss is {theirs.loss / ours.loss:.4g} times DDP's"
        return Difference(gap.key.number, "the loss", detail, _SHARDS)
    return _plain(gap, _SHARDS)


def _plain(gap: Gap, causes: str) -> Difference:
    """Report a gap as it is, for want of a more specific explanation."""
    subject = {"a gradient": "the gradient of ", "a weight": "the change of "}.get(gap.part, "")
    detail = f"{subject}{gap.name.rpartition(' [')[0] or gap.name} differs by {gap.size:.1%}"
    if math.isinf(gap.size):
        detail = "the gradient is NaN or infinite in only one of the runs"
    return Difference(gap.key.number, gap.part, detail, causes)


def _nearness(record: Record, key: UpdateKey) -> float:
    """The relative distance within which two sums of one update count as equal."""
    return 1e-2 if record.is_low_precision else 1e-5 if key.number == 1 else 2e-4


def _gradient_ratio(ours: Update, theirs: Update) -> float | None:
    if ours.norm and theirs.norm:
        return theirs.norm / ours.norm
    norms = [math.hypot(*(g.norm() for g in each.gradients.values())) for each in (ours, theirs)]
    return norms[1] / norms[0] if norms[0] else None


def _moving(updates: Updates) -> list[str]:
    """The tensors outside the engines that change in most updates, unlike a frozen teacher."""
    every = [update.outside for key, update in updates.items() if key.model == 0]
    steps = list(itertools.pairwise(every))
    names = list(next(iter(updates.values())).outside)
    names = [name for name in names if all(name in each.outside for each in updates.values())]
    return [n for n in names if 2 * sum(not a[n].equal(b[n]) for a, b in steps) > len(steps)]


_BATCH_NORM = (
    "This layer mixes the samples of a batch, as BatchNorm does, and each rank has only its own. "
    "Use SyncBatchNorm, GroupNorm or LayerNorm, or give the loader a global_batch_size."
)
_STATISTICS = (
    "The loop uses statistics of the batch, such as its mean, and each rank has only its own. Use "
    "those of the dataset, or reduce them with ctx.all_reduce."
)
_SUMMED = (
    "The loss is a sum over the batch, and the ranks' gradients are averaged. Take the mean over "
    "the batch instead."
)
_DIVIDED = (
    "The loss is divided by the world size, although the ranks' gradients are averaged already. "
    "Remove that division."
)
_DETACHED = (
    "The gradient is divided by the world size, or tensors are gathered without their gradients. "
    "Gradients are averaged already, and ctx.all_concat takes grad=True."
)
_MULTIPLIED = (
    "The loss or the gradient is multiplied by the world size or summed over the ranks, although "
    "gradients are averaged already."
)
_NO_MEAN = (
    "The loss is not a plain mean over samples. If ranks have unequal token counts, give "
    "engine.accumulate a weight=. If it has contrastive negatives, gather them with "
    "ctx.all_concat(grad=True). If it has statistics of the batch, reduce them over the ranks."
)
_EDITED = (
    "A rank's own gradient may be clipped or edited before it is averaged, as through grad.data in "
    "the middle of an accumulation window. Use clip_norm=, or edit only if engine.will_update. Or "
    "tensors may be gathered without grad=True."
)
_OWN_STEP = "The gradients are equal, so the loop or the optimizer uses the rank or the world size."
_UNSAVED = "{} is not restored. List it in the state that ctx.checkpoints gets."
_UNSAVED_GENERATOR = (
    "It is not restored, or the script draws from it after restore(). To save a generator of your "
    "own, put it in a dict, and list that in the per_rank= of ctx.checkpoints."
)
_SHARDS = (
    "The loop mistakes a shard of a parameter or a gradient for the full tensor, as in a norm or a "
    "penalty. Use clip_norm= and engine.grad_norm, or full_tensor() in place of to_local()."
)
