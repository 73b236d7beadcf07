"""Saving a run's whole state at a step, and resuming from the last commit."""

from __future__ import annotations

import contextlib
import functools
import inspect
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from datetime import timedelta
from typing import Any

import torch

from distctx._adapters import tracing
from distctx._internal import frames, observer, random_state, terminal
from distctx._internal.stateful import INTERRUPTED, Stateful
from distctx.checkpoint import differences, files, frozen, kinds, restore, snapshot, stages
from distctx.checkpoint.background import InFlight, check_on_this_thread, warn_of_nan
from distctx.checkpoint.candidates import Candidates, check_step
from distctx.checkpoint.directory import Directory, mark_of
from distctx.checkpoint.kinds import statefuls
from distctx.checkpoint.locations import Location, open_storage
from distctx.checkpoint.preemption import SaveInterval
from distctx.checkpoint.restore import RESTORE, Found, Search, require_shared
from distctx.checkpoint.save import Job, Save
from distctx.checkpoint.snapshot import SAVE, Buffers, Snapshot
from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.collectives.leader import from_rank, on_every_rank
from distctx.errors import CheckpointError, UsageError
from distctx.timeouts import seconds


class Checkpoints:
    """Saves a run's state in one directory, and resumes from it. `ctx.checkpoints` makes one."""

    def __init__(
        self,
        group: Group,
        writer: int,
        in_flight: InFlight,
        location: Location,
        state: Mapping[str, Any],
        per_rank: Mapping[str, Any],
        keep: int | None,
        storage_options: Mapping[str, Any] | None,
        skip_frozen: bool,
    ) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise UsageError(f"keep={keep!r} is not a count. Give an int from 1, or None for all.")
        for each in (state, per_rank):
            samples = kinds.samples_of_wrappers(statefuls(each))  # which refuses unknown kinds
            with files.reporting("save this model's weights"):
                files.check_loadable([] if skip_frozen else samples)
        check = functools.partial(check_on_this_thread, group)
        storage = open_storage(location, storage_options, lambda: group.state.timeouts, check)
        self._directory, self._keep = Directory(storage), keep
        self._job: Job | None = None
        self._location = storage.locate().rstrip("/")
        self._interval = in_flight.intervals.setdefault(self._location, SaveInterval())
        #: By `id`, the keys that each listed dict has now. Those stay if a checkpoint lacks them.
        listed = (*state.values(), *per_rank.values())
        self._first_keys = {id(each): set(each) for each in listed if isinstance(each, Mapping)}
        self._group, self._state, self._per_rank = group, state, per_rank
        #: The rank that reads and writes everything but shards.
        self._writer = writer
        self._in_flight, self._buffers = in_flight, Buffers()
        self._base = frozen.FrozenBase(group, statefuls(state)) if skip_frozen else None

    @collective
    def save(self, step: int, *, pin: bool | str = False, background: bool = False) -> None:
        """Write a checkpoint, after waiting for any that is still in flight. Collective.

        Args:
            step: Names the checkpoint. Usually `engine.updates`.
            pin: True keeps this checkpoint for good. A name, such as "best", keeps it until that
                name is given to a later save, and can be passed to `restore`.
            background: Return as soon as the state is copied, and write it on a thread. The next
                `save`, `restore` or `wait`, or the end of the block, raises any error. Without
                this, the checkpoint is durable when the call returns.

        Raises:
            CheckpointError: It could not be written, and earlier checkpoints are as they were. Or
                the background save before it has failed, which is raised once this one is durable.
        """
        step = check_step(step)
        self._refuse_torn_state()
        pin = pin if isinstance(pin, str) and pin else bool(pin)
        if isinstance(pin, str) and pin.isdecimal():
            raise UsageError(f"pin={pin!r} would be taken for a step. Give a name, such as 'best'.")
        background = observer.current.saving(step, background)
        how = ", background" if background else ""
        try:
            self._begin(f"checkpoints.save({step}{how}) of {self._names()}")
        except CheckpointError as earlier:
            self._save(step, pin, background=False)  # the error may end the job
            raise CheckpointError(f"{earlier} Step {step} has been saved since.") from (
                earlier.__cause__
            )
        began = time.monotonic()
        with terminal.progress(f"saving step {step}", is_shown=not self._group.state.rank):
            self._save(step, pin, background)
        self._interval.note_save(began)

    @collective
    def due(self, every: float | timedelta | None = None) -> bool:
        """Whether to save now. Collective: all ranks get the same answer.

        It is false while a background save is still being written.

        Args:
            every: Seconds from one save to the next. The default is as often as keeps training
                blocked for about 1% of the time, and at most every 5 seconds. Once the run has
                been restarted after a fault, it is as often as loses least at that rate of faults.
        """
        interval = None if every is None else seconds(every, "every")
        is_due = self._interval.is_due(interval) and not self._in_flight.is_writing
        is_due = observer.current.answer("due", is_due)
        is_due = objects.vote(self._group, "checkpoints.due()", is_due, every=True)
        self._interval.note_answer(is_due)
        return is_due

    @collective
    def wait(self) -> None:
        """Return once the background save that is in flight, if any, is committed. Collective.

        Raises:
            CheckpointError: It could not be written. Earlier checkpoints are as they were.
        """
        self._begin("checkpoints.wait()")

    @collective
    def steps(self) -> list[int]:
        """The steps of this run that have a committed checkpoint, in rising order. Collective."""

        def list_steps() -> list[int]:
            history, job = self._directory.history(), self._job_so_far()
            commits = history.run(job.run if job else None).commits or history.commits
            return sorted({manifest.step for manifest in commits.values()})

        with files.reporting(f"list {self._directory.storage.locate()}"):
            steps: list[int] = self._on_writer("checkpoints.steps()", list_steps)
        return steps

    @collective
    def restore(
        self, step: int | str | None = None, *, missing_ok: Collection[str] = ()
    ) -> int | None:
        """Load a checkpoint into the objects of the state, in place. Collective.

        Args:
            step: The step to load, or the name of a pin. The default is the run's last commit
                that is whole, and that is finite if there is such a one.
            missing_ok: Names in the state that the checkpoint need not have, such as one that was
                added since. Those objects then stay as they are.

        Returns:
            The step that was loaded, or None if nothing was ever committed.

        Raises:
            CheckpointError: Every checkpoint is damaged, the chosen one does not fit the state,
                the directory holds several runs, or the storage cannot be reached.
        """
        group = self._group
        step = step if step is None or isinstance(step, str) else check_step(step)
        optional = {missing_ok} if isinstance(missing_ok, str) else set(missing_ok)
        if unknown := optional - {*self._state, *self._per_rank}:
            raise UsageError(f"missing_ok has {min(unknown)!r}, which is not in {self._names()}.")
        self._begin(f"checkpoints.restore({step}) of {self._names()}")
        job = self._job_so_far()
        candidates = Candidates(self._directory, step, job.run if job else None)
        search = Search(group, self._writer, self._directory, candidates)

        def load(found: Found) -> None:
            fill_in = functools.partial(frozen.fill_in, group, statefuls(self._state), found.state)
            on_every_rank(group, RESTORE, fill_in, alone=False)
            loads = on_every_rank(group, RESTORE, lambda: self._fit(found, optional))
            with restore.keeping_draws_alike(group, statefuls(self._state)):
                on_every_rank(group, RESTORE, lambda: _load_all(loads), alone=False)

        with _with_ordinary_tensors(), terminal.progress("restoring", None, not group.state.rank):
            manifest = search.restore(kinds.holds_shards(statefuls(self._state)), load)
        run = manifest.run if manifest else None
        job = job if job and job.run in (None, run or job.run) else Job()
        job.resume(candidates.history, run)
        job.damaged.update(candidates.damaged)
        self._act_as(job)
        self._interval.note_restore(manifest.pace if manifest else ())
        observer.current.restored(manifest.step if manifest else None)
        return manifest.step if manifest else None

    def _names(self) -> str:
        return str(sorted([*self._state, *self._per_rank]))

    def _on_writer(self, what: str, work: Callable[[], Any]) -> Any:
        return from_rank(self._group, self._writer, what, work)

    def _begin(self, what: str) -> None:
        objects.meet(self._group, what, patient=True)
        self._in_flight.finish()

    def _job_so_far(self) -> Job | None:
        """This object's job, or else that of another over the same directory in this block."""
        return self._job or self._in_flight.jobs.get(self._location)

    def _act_as(self, job: Job) -> Job:
        self._job = self._in_flight.jobs[self._location] = job
        return job

    # Saving

    def _refuse_torn_state(self) -> None:
        """Refuse a save while an optimizer's step or a restore is cut short.

        A signal handler has such a call below it on the stack, and an `except` clause has it in the
        traceback. An engine also knows of its own updates, whatever has become of the exception.
        """
        listed = [*self._state.values(), *self._per_rank.values()]
        optimizers = {id(each) for each in listed if isinstance(each, torch.optim.Optimizer)}
        error = self._group.state.passing_exception()
        ended = [frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)]
        for frame in [*frames.outwards(inspect.currentframe()), *ended]:
            is_step = (
                frame.f_code.co_name == "step" and id(frame.f_locals.get("self")) in optimizers
            )
            if is_step or frame.f_code is _load_all.__code__:
                what = "optimizer.step()" if is_step else "checkpoints.restore()"
                raise CheckpointError(f"{what} has been cut short, {INTERRUPTED}")

    def _save(self, step: int, pin: bool | str, background: bool) -> None:
        group, directory, job = self._group, self._directory, self._job_so_far()
        # A new object that starts over at an earlier step, and has not restored, is a new run.
        job = self._act_as(job if job and (self._job or step > job.furthest) else Job())
        action = f"save step {step} in {directory.storage.locate()}"
        with tracing.named_range("save"), files.reporting(action), _with_ordinary_tensors():
            taken = self._snapshot(self._buffers if background else None)
            pace = self._interval.state()
            save = Save(directory, job, self._keep, step, pin, group.rank, group.size, taken, pace)
            try:
                self._open_folder(save)
                if background:
                    self._in_flight.start(group, self._writer, save)
                    return
                nan = self._write_and_commit(save)
            except BaseException as error:
                save.abandon(error)
                raise
        warn_of_nan(step, nan)

    def _snapshot(self, buffers: Buffers | None) -> Snapshot:
        group, writer, held = self._group, self._writer, statefuls(self._state)
        state, own = on_every_rank(group, SAVE, lambda: self._capture(held), alone=False)
        ranks = objects.gather_objects(Call(group, SAVE, patient=True), own, writer)
        if self._base:
            self._base.leave_out(state)
        watched = kinds.watched_paths(held, state)
        captured, (state, comparison) = state, self._compare(held, state)
        with Call(group, SAVE, patient=True) as call:
            own_names = {path[0] for path in comparison.own if held[path[0]].even_out}
            uneven = call.exchange(own_names, set.union)
        for even_out in filter(None, (held[name].even_out for name in sorted(uneven))):
            even_out(group.members, differences.digest_of_weight)  # in what was captured, too
        if uneven:
            state, comparison = self._compare(held, captured)

        def take() -> Snapshot:
            try:
                return snapshot.take(group, writer, state, comparison, watched, buffers)
            finally:
                if buffers:
                    buffers.finish(group.device)

        # This also ends in the job's failure if there is one, after which values may be wrong.
        taken: Snapshot = on_every_rank(group, SAVE, take, alone=False)
        if taken.content is not None:
            taken.content["ranks"] = ranks
        return taken

    def _compare(
        self, held: Mapping[str, Stateful], captured: Mapping[str, Any]
    ) -> tuple[dict[str, Any], differences.Comparison]:
        """The state with the parts of each model joined, and how it differs from the writer's."""
        group = self._group
        join = functools.partial(stages.joined, group, held, captured)
        state = differences.with_own_shards(group, on_every_rank(group, SAVE, join, alone=False))
        # A loader has put every rank's part into its state by itself.
        compared = {name: each for name, each in state.items() if each["kind"] != "loader"}
        return state, differences.compare(group, self._writer, compared)

    def _capture(self, held: Mapping[str, Stateful]) -> tuple[dict[str, Any], torch.Tensor]:
        """The listed state, and the bytes of this rank's random state and `per_rank` state."""
        per_rank = kinds.capture(statefuls(self._per_rank))
        if per_rank:
            files.check_loadable(per_rank)
        # While batches are seeded, the script's own state is the one that `accumulate` puts back.
        set_aside = self._group.state.progress.own_random_state
        own = {
            "random": set_aside or random_state.capture(self._group.device),
            "state": files.unpacked(per_rank),
        }
        return kinds.capture(held), files.as_bytes(own)

    def _open_folder(self, save: Save) -> None:
        """If all ranks write, they must learn the folder's name. Else the writer finds it alone."""
        if save.snapshot.plan:
            directory = self._directory
            entry, mark = self._on_writer(SAVE, lambda: save.job.begin(directory, save.step))
            save.entry, save.mark = entry, mark

            def check_shared() -> None:
                try:
                    require_shared(self._group, directory.storage, mark_of(entry), mark.__eq__)
                except CheckpointError:
                    directory.check_not_abandoned(entry)  # which is another reason for no mark
                    raise

            on_every_rank(self._group, SAVE, check_shared)

    def _write_and_commit(self, save: Save) -> Any:
        group, check = self._group, self._group.state.failure.check
        if not save.snapshot.plan:
            return self._on_writer(SAVE, lambda: save.commit({group.rank: save.write()}, check))
        receipt = on_every_rank(group, SAVE, save.write)
        receipts = objects.gather_objects(Call(group, SAVE, patient=True), receipt, self._writer)
        return self._on_writer(SAVE, lambda: save.commit(dict(enumerate(receipts)), check))

    # Restoring

    def _fit(self, found: Found, optional: set[str]) -> list[Callable[[], None]]:
        """What loading will do, once everything is known to fit."""
        group, saved_size = self._group, found.manifest.world_size
        if self._per_rank.keys() - optional and saved_size != group.size:
            raise CheckpointError(
                f"its per_rank state is for {saved_size} ranks, and there are {group.size}. Resume "
                f"on {saved_size}, or name that state in missing_ok to go on without it"
            )

        def plan(wanted: Mapping[str, Any], saved: Mapping[str, Any]) -> list[Callable[[], None]]:
            return [
                functools.partial(each.load, kinds.pick(name, each, saved, group.device))
                for name, each in statefuls(wanted, self._first_keys).items()
                if name in saved or name not in optional
            ]

        # Where the saved ranks differed, one that is new has no value of its own to get back.
        named = {name: self._state[name] for name, *_ in found.differing if name in self._state}
        built = files.unpacked(kinds.capture(statefuls(named)))
        loads = plan(self._state, differences.keeping(found.state, built, found.differing))
        if found.own is not None:  # a rank that the saved run did not have keeps its random state
            mine = files.from_bytes(found.own)
            loads += plan(self._per_rank, mine["state"] if saved_size == group.size else {})
            loads.append(functools.partial(self._load_random_state, mine["random"]))
        return loads

    def _load_random_state(self, saved: dict[str, Any]) -> None:
        random_state.restore(saved, self._group.device)
        progress = self._group.state.progress
        progress.own_random_state = progress.own_random_state and saved


def _load_all(loads: list[Callable[[], None]]) -> None:
    for load in loads:
        load()


@contextlib.contextmanager
def _with_ordinary_tensors() -> Iterator[None]:
    """Leave any `inference_mode`, whose tensors could not be trained, or have views taken."""
    is_grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
        yield
