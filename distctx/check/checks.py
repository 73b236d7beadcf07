"""The four checks: which runs each of them makes, and what it concludes.

A difference is never reported just because it is above a threshold. A control run, whose weights
are perturbed by about a rounding error, shows how far rounding alone moves this model. An accident
of rounding, such as the input of a ReLU that changes its sign, does not happen again with perturbed
weights. So a difference between two configurations must also show between their control runs.
"""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Callable

import attrs

from distctx.check import differences
from distctx.check.differences import Difference, Gap, Updates, first_beyond, gaps
from distctx.check.records import CallSite, Plan, Record, Update, UpdateKey
from distctx.check.runs import CannotTell, Run, RunFailed, Runner

#: How many updates an epoch is cut to.
_UPDATES_PER_EPOCH = 4
#: The updates after which `due()` is true. The last is in the middle of the second epoch.
_DUE = (2, 6)
#: The runs of the resume check go on for longer if that is cheap, to see where the script ends.
_LONG_RUN_SECONDS, _LONGEST_RUN = 1.5, 500
_LEAST_SHARED_ITEMS = 5


class Checks:
    """The checks of one script. Each returns a `Difference`, or a description of what was the same.

    Call `ranks` before `noise`, which uses its run on one rank to tell which noise is per sample.

    Args:
        runner: Runs the script.
        ranks: The number of ranks.
        updates: How many updates are compared.

    Raises:
        CannotTell: A check could compare nothing.
    """

    def __init__(self, runner: Runner, ranks: int, updates: int) -> None:
        self._runner, self._ranks, self._updates = runner, ranks, updates
        self._done: list[tuple[Plan, Run | RunFailed]] = []
        #: The record of the run on one rank, and the leader's record of the run that it replays.
        self._joined: tuple[Record, Record] | None = None

    def ranks(self) -> Difference | str:
        """Compare several ranks with one rank that gets their batches joined."""
        if self._ranks == 1:
            raise CannotTell("-n 1 leaves nothing to compare one rank with")
        try:
            survey = self._survey()
        except RunFailed as failure:
            return self._fails_only_on_several(failure)
        if survey[0].has_own_parameters or len(survey[0].data_parallel) < self._ranks:
            raise CannotTell("the model is divided among the ranks, so one rank cannot train it")
        if found := _wrong_samples(survey):
            return found
        fixed = Plan(self._ranks, self._updates, fixes_noise=True)
        many = self._cut_short(f"{self._ranks} ranks, without noise", fixed)
        one = self._join("one rank, with their batches", many)
        self._joined = one, many[0]
        if found := _divided_twice(one, survey[0]):
            return found

        def controls() -> tuple[Updates, Updates]:
            plan = attrs.evolve(fixed, perturbation=self._rounding)
            again = self._join("a control on one rank", many, self._rounding)
            return again.updates, self._cut_short("a control on all ranks", plan)[0].updates

        if not (gap := self._confirmed(one.updates, many[0].updates, controls)):
            return _compared(one.updates, many[0].updates)
        found = differences.between_sizes(gap, one, many)
        if found.what != "a layer's output":
            _rule_out_harmless(gap, one, many, self._survey()[0])
        return found

    def noise(self) -> Difference | str:
        """Compare the ranks' noise with each other."""
        survey = self._survey()
        if len(others := [survey[rank] for rank in survey[0].data_parallel]) < 2:
            raise CannotTell("no two ranks get different batches")
        lines = {line: None for update in survey[0].updates.values() for line in update.draws}
        for line in lines:
            keys = [key for key, update in survey[0].updates.items() if line in update.draws]
            every = [[r.updates.get(key, Update()).draws.get(line) for r in others] for key in keys]
            is_same = all(len(set(draws)) == 1 for draws in every)
            telling = {draws[0][1] for draws in every if draws[0]} - {None}
            if is_same and len(telling) > 1 and self._is_for_samples(line, keys[-1]):
                detail = f"all ranks draw the same values at {line}"
                return Difference(keys[0].number, "noise", detail, _SAME_SEED)
        generators = _unfixed_generators(self._joined[0]) if self._joined else []
        for name in generators:
            states = [[u.generators.get(name) for u in r.updates.values()] for r in others]
            if all(each == states[0] for each in states) and self._draws_by_batch_size(name):
                return Difference(1, "noise", f"all ranks draw the same from {name}", _SAME_SEED)
        if not (lines or generators):
            return "no noise was seen in the loop"
        return "the ranks draw different noise for their samples"

    def resume(self) -> Difference | str:
        """Compare a run that is stopped after a save and started again with an unbroken one."""
        cheap = min(_LONG_RUN_SECONDS / self._survey()[0].seconds_per_update, _LONGEST_RUN)
        plan = Plan(self._ranks, max(4 * self._updates, int(cheap)), due=_DUE)
        unbroken = self._cut_short("an unbroken run", plan)[0]
        plan = attrs.evolve(plan, limits=self._limits)
        saves = sorted(count for count in unbroken.saves.values() if 0 < count < unbroken.count)
        stop = min(_DUE[-1], unbroken.count - 1)
        stop = next((count for count in saves if count >= _DUE[-1] - 1), max(saves, default=stop))
        is_preempted = not saves and unbroken.asks_for_preemption
        if unbroken.restored and not (saves or is_preempted):
            raise CannotTell(_NO_SAVE.format(unbroken.count))
        first = attrs.evolve(
            plan, updates=stop + is_preempted, preempted=stop if is_preempted else None
        )
        try:
            saved = self._runner.run("a run that is stopped", first)[0].saves
        except RunFailed as failure:
            if not (is_preempted and failure.records):  # it may exit with a status of its own
                raise
            saved = failure.records[0].saves
        second = attrs.evolve(plan, due=())
        try:
            resumed = self._runner.run("that run, started again", second, resumes=True)[0]
        except RunFailed as failure:
            return Difference(
                stop + 1, "a failure", f"it fails when it is started again: {failure}", _RESTART
            )
        done = _updates_before(resumed, unbroken, saved, stop)
        return self._compare_resumed(unbroken, resumed, done, plan)

    def backend(self, name: str) -> Difference | str:
        """Compare a backend with DDP."""
        self._survey()

        def run(backend: str, perturbation: float = 0.0) -> Record:
            plan = Plan(
                self._ranks, self._updates, backend, fixes_noise=True, perturbation=perturbation
            )
            return self._cut_short(f"{'a control under ' * bool(perturbation)}{backend}", plan)[0]

        ddp, other = run("torch"), run(name)
        if ddp.strategy == other.strategy:
            raise CannotTell("DISTCTX_BACKEND does not change how this script trains its model")

        def controls() -> tuple[Updates, Updates]:
            return run("torch", self._rounding).updates, run(name, self._rounding).updates

        gap = self._confirmed(ddp.updates, other.updates, controls)
        if gap is None:
            return _compared(ddp.updates, other.updates)
        return differences.between_backends(gap, ddp.updates, other.updates)

    # Runs

    def _run(self, purpose: str, plan: Plan) -> Run:
        """Run the script, or reuse the result of an earlier run with an equal plan."""
        result = next(
            (each for done, each in self._done if done == plan and not plan.replays), None
        )
        if result is None:
            try:
                result = self._runner.run(purpose, plan)
            except RunFailed as failure:
                result = RunFailed(f"the script has failed ({purpose}): {failure}", ())
            self._done.append((plan, result))
        if isinstance(result, RunFailed):
            raise result
        if not result[0].updates:
            raise CannotTell("the script makes no optimizer step")
        return result

    def _survey(self) -> Run:
        """The run of the unchanged script, from which the other runs are planned."""
        plan = Plan(self._ranks, max(self._updates, 3), is_survey=True)
        return self._run(f"{self._ranks} ranks, as the script is", plan)

    def _cut_short(self, purpose: str, plan: Plan) -> Run:
        """A run with short epochs, unless the script relies on their length."""
        try:
            return self._run(purpose, attrs.evolve(plan, limits=self._limits))
        except RunFailed:
            have_worked = (p.limits and not isinstance(r, RunFailed) for p, r in self._done)
            if self._limits is None or any(have_worked):
                raise
            self._limits = None
            return self._run(f"{purpose}, with full epochs", plan)

    @functools.cached_property
    def _limits(self) -> dict[CallSite, int] | None:
        """See `Plan.limits`. This is set to None if the script fails with short epochs."""
        survey = self._survey()[0]

        def batches_per_update(batches: int) -> int:
            return max(round(batches / (survey.count + (not survey.is_finished))), 1)

        return {
            site: _UPDATES_PER_EPOCH
            * (1 if loader.is_global else batches_per_update(loader.batches))
            for site, loader in survey.loaders.items()
        }

    @property
    def _rounding(self) -> float:
        """The perturbation of a control run, which suits the script's precision."""
        return 2.0**-8 if self._survey()[0].is_low_precision else 2.0**-20

    def _join(self, purpose: str, many: Run, perturbation: float = 0.0) -> Record:
        """Run one rank on the joined batches of `many`, or raise if the runs are not comparable."""
        loaders = many[0].loaders
        if not any(update.batches for update in many[0].updates.values()):
            raise CannotTell("its batches come from no DataLoader, so they cannot be joined")
        is_global = any(loader.is_global for loader in loaders.values())
        if not is_global and any(None in kept for kept in many[0].samples.values()):
            raise CannotTell("its loader does not make batches from lists of samples")
        loops = [{site for site, kept in rank.samples.items() if len(kept) > 1} for rank in many]
        if not is_global and any(each != loops[0] for each in loops):
            raise CannotTell("its ranks read their batches at different lines")
        # With one rank, an epoch has more batches, and the script may go by their number.
        lengths = {p: f.length for p, f in loaders.items() if f.length and not f.is_global}
        limits = self._limits and {**self._limits, **lengths}
        plan = Plan(
            1,
            self._updates,
            fixes_noise=True,
            perturbation=perturbation,
            limits=limits,
            replays=many,
        )
        (one,) = self._run(purpose, plan)
        for key in one.updates.keys() & many[0].updates.keys():
            ours, theirs = one.updates[key], many[0].updates[key]
            seen = {batch for rank in many for batch in rank.updates.get(key, theirs).batches}
            if is_global and set(ours.batches) != seen:
                raise CannotTell("one rank gets other batches, as when its data has no seed")
            if not is_global and len(ours.batches) != len(theirs.batches):
                raise CannotTell("it makes an update of another number of batches on one rank")
            moved = differences.distances(ours.before, theirs.before).values()
            if key.number == 1 and not perturbation and max(moved, default=0) > 1e-3:
                raise CannotTell(
                    "its first weights differ from run to run, as with a seed from the clock"
                )
        return one

    # Verdicts

    def _confirmed(
        self, first: Updates, second: Updates, controls: Callable[[], tuple[Updates, Updates]]
    ) -> Gap | None:
        """The first gap between two runs, if their control runs show that rounding is no cause."""
        is_low_precision = self._survey()[0].is_low_precision
        floor, found = 2e-2 if is_low_precision else 1e-3, list(gaps(first, second))
        if is_low_precision:  # a loss scaler may skip an update in one run only, which is no fault
            found = list(itertools.takewhile(lambda gap: math.isfinite(gap.size), found))
        if not first_beyond(found, floor):
            return None
        first_again, second_again = controls()
        control = _checked(list(gaps(first, first_again)))
        is_confirmed = first_beyond(list(gaps(first_again, second_again)), floor, control)
        return is_confirmed and first_beyond(found, floor, control)

    def _compare_resumed(
        self, unbroken: Record, resumed: Record, done: int, plan: Plan
    ) -> Difference | str:
        later = {
            UpdateKey(key.number + _count_of(unbroken, key.model, done), key.model): update
            for key, update in resumed.updates.items()
        }
        floor = 2e-2 if unbroken.is_low_precision else 1e-2
        if first_beyond(found := list(gaps(unbroken.updates, later)), floor):
            again = self._run("a control", attrs.evolve(plan, perturbation=self._rounding))[0]
            control = _checked(list(gaps(unbroken.updates, again.updates)))
            if gap := first_beyond(found, floor, control):
                return differences.across_a_restart(gap, unbroken.updates, later)
        total = done + resumed.count
        ends_early = resumed.is_finished and total < unbroken.count
        if ends_early or (unbroken.is_finished and total > unbroken.count):
            detail = (
                f"it makes {'' if resumed.is_finished else 'over '}{total} updates in all, and the "
                f"unbroken run makes {'' if unbroken.is_finished else 'over '}{unbroken.count}"
            )
            return Difference(
                min(total, unbroken.count) + 1, "the number of updates", detail, _LOOP
            )
        return f"{_compared(unbroken.updates, later)}, after a stop at update {done}"

    def _fails_only_on_several(self, failure: RunFailed) -> Difference:
        """Report a failure on several ranks as a difference, if the script runs on one rank."""
        # Such a failure is not the script's: there may be too few GPUs, or a library may not work.
        if re.search(r"LaunchError|, at \S*-packages", str(failure)):
            raise failure
        try:
            self._run("one rank, as the script is", Plan(1, max(self._updates, 3)))
        except CannotTell:
            raise failure from None
        return Difference(None, "a failure", f"it runs on one rank, but {failure}", _SEE_THE_ERROR)

    def _draws_by_batch_size(self, generator: str) -> bool:
        """Whether a joined batch has used up more of a generator than a rank's own batch."""
        assert self._joined
        ours, theirs = (next(iter(each.updates.values())).generators for each in self._joined)
        return generator in theirs and ours[generator] != theirs[generator]

    def _is_for_samples(self, line: str, key: UpdateKey) -> bool:
        """Whether a line draws noise for each sample. Ranks may share other noise on purpose."""
        update = self._survey()[0].updates[key]
        shape, _, is_dropout = update.draws[line]
        joined = self._joined and self._joined[0].updates.get(key)
        if joined and line in joined.draws and joined.shape != update.shape:
            return joined.draws[line][0] != shape
        return is_dropout or (
            shape[:1] == update.shape[:1] and shape not in self._survey()[0].shapes
        )


def _checked(control: list[Gap]) -> list[Gap]:
    if not differences.is_repeatable(control):
        raise CannotTell("two runs of the script differ from the start, as with unseeded noise")
    return control


def _compared(first: Updates, second: Updates) -> str:
    if not (count := len({key.number for key in first.keys() & second.keys()})):
        raise CannotTell("the runs have no update in common")
    return f"{count} update{'s' * (count > 1)}"


def _wrong_samples(run: Run) -> Difference | None:
    """Find a mistake in how ranks get their samples, which joining their batches would hide."""
    for site, loader in run[0].loaders.items():
        ours, theirs = loader.probes, run[1].loaders.get(site, loader).probes
        are_distinct = len(set(ours)) == len(ours) and len(set(theirs)) == len(theirs)
        moved = set(ours) & set(theirs) - {a for a, b in zip(ours, theirs, strict=False) if a == b}
        if are_distinct and len(moved) >= _LEAST_SHARED_ITEMS:
            detail = f"the dataset at {site[0]} has its samples at other indices on each rank"
            return Difference(1, "samples", detail, _UNSEEDED_SPLIT)

    def inputs(record: Record) -> list[object]:
        return [(u.batches, next(iter(u.layers.values()), None)) for u in record.updates.values()]

    has_data = any(u.batches and u.layers for u in run[0].updates.values())
    varies = (
        len({each[0] for u in run[0].updates.values() for each in list(u.layers.values())[:1]}) > 1
    )
    if (has_data or varies) and all(inputs(rank) == inputs(run[0]) for rank in run):
        return Difference(1, "samples", "all ranks train on the same samples", _SAME_SAMPLES)
    return None


def _divided_twice(one: Record, leader: Record) -> Difference | None:
    """Find a dataset that the script has split by rank, and that its loader divides again."""
    for site, loader in leader.loaders.items():
        if loader.probes and (one.loaders.get(site, loader).items or 0) > 1.5 * (loader.items or 0):
            detail = f"the dataset at {site[0]} is already one rank's part, and is divided again"
            return Difference(1, "samples", detail, _TWICE)
    return None


def _unfixed_generators(joined: Record) -> list[str]:
    """The generators of NumPy and Python that the loop draws from. A joined run loads no data."""
    every = [update.generators for update in joined.updates.values()]
    drawn = [name for name, state in every[0].items() if every[-1].get(name) != state]
    return [name for name in drawn if not every[0][name].startswith("torch")]


def _rule_out_harmless(gap: Gap, one: Record, many: Run, survey: Record) -> None:
    """Raise `CannotTell` if a right script could show this gap, because of how it was checked."""
    ours, theirs = one.updates[gap.key], many[0].updates[gap.key]
    if noise := one.other_noise or next(iter(_unfixed_generators(one)), None):
        raise CannotTell(f"the runs differ, but so does their noise, from {noise}")
    rows = theirs.shape[0] if theirs.shape and ours.shape != theirs.shape else 0
    fixed = [each for each in ours.divisors & theirs.divisors if rows > 1 and not each % rows]
    if fixed and set(fixed) - set(survey.windows):
        raise CannotTell(
            f"the loss is divided by a fixed {fixed[0]:g}, which is wrong for a joined batch. If "
            "that is the batch size, divide by the batch's own length"
        )


def _updates_before(resumed: Record, unbroken: Record, saves: dict[int, int], stop: int) -> int:
    """How many updates had been made at the point from which a restarted run resumes."""
    for step in reversed(resumed.restored):
        if step in saves:
            return saves[step]
    # A script that saves in its own way shows that only in its weights.
    start = next((update.before for update in resumed.updates.values()), {})
    for count in range(stop, 0, -1):
        weights = unbroken.updates.get(UpdateKey(count, 0), Update()).after
        if max(differences.distances(weights, start).values(), default=1) < 1e-7:
            return count
    raise CannotTell(_NO_RESTORE if saves else _NO_SAVE.format(stop))


def _count_of(record: Record, model: int, count: int) -> int:
    """How many updates `model` had made before any model made more than `count`."""
    before = itertools.takewhile(lambda key: key.number <= count, record.updates)
    return sum(key.model == model for key in before)


_NO_SAVE = "it saves no checkpoint between its first {} updates"
_NO_RESTORE = "it does not resume when it is started again with the same arguments"
_SAME_SEED = (
    "All ranks have the same seed. Call ctx.seed(seed, per_rank=True) once the data is made, add "
    "the rank to the seed of your own generator, or give the loader a global_batch_size."
)
_SAME_SAMPLES = (
    "The data is not divided among the ranks. Load it with ctx.loader, or draw it after "
    "ctx.seed(seed, per_rank=True)."
)
_UNSEEDED_SPLIT = (
    "The dataset is split or shuffled without a seed, or with each rank's own seed. The ranks then "
    "repeat and miss samples, and train on each other's validation data. Give the split a fixed "
    "seed."
)
_TWICE = "Give the loader the whole dataset, or pass shard=False for one that is split already."
_LOOP = (
    "The epoch loop or a step counter starts again after a restore, or skips ahead. Count with "
    "loader.epochs(n) or engine.updates, and list the loader in the checkpoint's state."
)
_RESTART = "The script depends on files that its first run has left, or on state that is not saved."
_SEE_THE_ERROR = "Run it with distctx run to see the full error."
