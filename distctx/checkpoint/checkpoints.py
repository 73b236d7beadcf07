"""`Checkpoints`, which saves a run's state at a step, and resumes from the latest save."""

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
from distctx.checkpoint.background import BackgroundSaves, check_on_this_thread, warn_of_nan
from distctx.checkpoint.candidates import Candidates, check_step
from distctx.checkpoint.directory import Directory, mark_of
from distctx.checkpoint.kinds import statefuls
from distctx.checkpoint.locations import Location, open_storage
from distctx.checkpoint.preemption import SaveInterval
from distctx.checkpoint.restore import RESTORE, CheckpointReader, OpenCheckpoint, require_shared
from distctx.checkpoint.save import Job, Save
from distctx.checkpoint.snapshot import SAVE, HostBuffers, Snapshot
from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.collectives.leader import from_rank, on_every_rank
from distctx.errors import CheckpointError, UsageError
from distctx.timeouts import seconds


class Checkpoints:
    """Saves a run's state in one directory, and restores it. Get one from `ctx.checkpoints`."""

    def __init__(
        self,
        group: Group,
        writer: int,
        in_flight: BackgroundSaves,
        location: Location,
        state: Mapping[str, Any],
        per_rank: Mapping[str, Any],
        keep: int | None,
        storage_options: Mapping[str, Any] | None,
        skip_frozen: bool,
    ) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise UsageError(
                f"keep={keep!r} is not a number of checkpoints. Pass an int of at least 1, or None "
                "to keep all of them."
            )
        for each in (state, per_rank):
            samples = kinds.samples_of_wrappers(statefuls(each))  # also refuses unsupported objects
            with files.reporting("save this model's weights"):
                files.check_loadable([] if skip_frozen else samples)
        check = functools.partial(check_on_this_thread, group)
        storage = open_storage(location, storage_options, lambda: group.state.timeouts, check)
        self._directory, self._keep = Directory(storage), keep
        self._job: Job | None = None
        self._location = storage.locate().rstrip("/")
        self._interval = in_flight.intervals.setdefault(self._location, SaveInterval())
        listed = (*state.values(), *per_rank.values())
        #: By `id`, the keys that each listed dict has now. Those stay if a checkpoint lacks them.
        self._first_keys = {id(each): set(each) for each in listed if isinstance(each, Mapping)}
        self._group, self._state, self._per_rank = group, state, per_rank
        #: The rank that reads and writes everything but shards.
        self._writer = writer
        self._in_flight, self._buffers = in_flight, HostBuffers()
        self._base = frozen.FrozenBase(group, statefuls(state)) if skip_frozen else None

    @collective
    def save(self, step: int, *, pin: bool | str = False, background: bool = False) -> None:
        """Write a checkpoint, after waiting for any background save. Collective.

        Args:
            step: The number that names the checkpoint, usually `engine.updates`.
            pin: True protects this checkpoint from pruning permanently. A name, such as "best",
                protects it until you give that name to a later save. You can pass the name to
                `restore`.
            background: If true, return as soon as the state has been copied, and write the copy on
                a thread. The next `save`, `restore` or `wait`, or the end of the `with` block,
                raises any error. If false, the checkpoint is durable when the call returns.

        Raises:
            CheckpointError: The checkpoint could not be written, and earlier checkpoints are
                unchanged. If the previous background save has failed, its error is raised here too,
                but only after this checkpoint has been written.
        """
        step = check_step(step)
        self._refuse_torn_state()
        pin = pin if isinstance(pin, str) and pin else bool(pin)
        if isinstance(pin, str) and pin.isdecimal():
            raise UsageError(f"pin={pin!r} would be taken for a step. Pass a name, such as 'best'.")
        background = observer.current.saving(step, background)
        how = ", background" if background else ""
        try:
            self._begin(f"checkpoints.save({step}{how}) of {self._names()}")
        except CheckpointError as earlier:
            self._save(step, pin, background=False)  # first, since the error may end the job
            raise CheckpointError(f"{earlier} Step {step} has been saved since.") from (
                earlier.__cause__
            )
        began = time.monotonic()
        with terminal.progress(f"saving step {step}", is_shown=not self._group.state.rank):
            self._save(step, pin, background)
        self._interval.note_save(began)

    @collective
    def due(self, every: float | timedelta | None = None) -> bool:
        """Whether it is time to save. Collective: all ranks get the same answer.

        The answer is false while a background save is still being written.

        Args:
            every: The seconds from one save to the next. By default the interval is chosen so that
                saves block training for about 1% of the time, and is at least 5 seconds. Once the
                run has been restarted after a fault, the default shortens to the interval that
                loses the least time at that rate of faults.
        """
        interval = None if every is None else seconds(every, "every")
        is_due = self._interval.is_due(interval) and not self._in_flight.is_writing
        is_due = observer.current.answer("due", is_due)
        is_due = objects.vote(self._group, "checkpoints.due()", is_due, every=True)
        self._interval.note_answer(is_due)
        return is_due

    @collective
    def wait(self) -> None:
        """Wait until the current background save, if there is one, is committed. Collective.

        Raises:
            CheckpointError: The checkpoint could not be written. Earlier checkpoints are unchanged.
        """
        self._begin("checkpoints.wait()")

    @collective
    def steps(self) -> list[int]:
        """The steps at which this run has a checkpoint, in ascending order. Collective."""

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
            step: The step to load, or the name of a pin. The default is the run's most recently
                written checkpoint that is intact. A checkpoint with NaN in it is chosen only if
                there is no other.
            missing_ok: Names in the state that the checkpoint may lack, such as an object that you
                have added since the save. Such an object is then left as it is.

        Returns:
            The step that was loaded, or None if no checkpoint was ever completed.

        Raises:
            CheckpointError: Every checkpoint is damaged, the chosen one does not fit the state, the
                directory holds several runs, or the storage cannot be reached.
        """
        group = self._group
        step = step if step is None or isinstance(step, str) else check_step(step)
        optional = {missing_ok} if isinstance(missing_ok, str) else set(missing_ok)
        if unknown := optional - {*self._state, *self._per_rank}:
            raise UsageError(f"missing_ok has {min(unknown)!r}, which is not in {self._names()}.")
        self._begin(f"checkpoints.restore({step}) of {self._names()}")
        job = self._job_so_far()
        candidates = Candidates(self._directory, step, job.run if job else None)
        reader = CheckpointReader(group, self._writer, self._directory, candidates)

        def load(found: OpenCheckpoint) -> None:
            fill_in = functools.partial(frozen.fill_in, group, statefuls(self._state), found.state)
            on_every_rank(group, RESTORE, fill_in, alone=False)
            loads = on_every_rank(group, RESTORE, lambda: self._fit(found, optional))
            with restore.keeping_generators_in_sync(group, statefuls(self._state)):
                on_every_rank(group, RESTORE, lambda: _load_all(loads), alone=False)

        with _with_ordinary_tensors(), terminal.progress("restoring", None, not group.state.rank):
            manifest = reader.restore(kinds.holds_shards(statefuls(self._state)), load)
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
        """Check that all ranks make the call `what`, and wait for any background save."""
        objects.named_barrier(self._group, what, patient=True)
        self._in_flight.finish()

    def _job_so_far(self) -> Job | None:
        """This object's job, or else the one that the `with` block has for the same directory."""
        return self._job or self._in_flight.jobs.get(self._location)

    def _act_as(self, job: Job) -> Job:
        self._job = self._in_flight.jobs[self._location] = job
        return job

    # Saving

    def _refuse_torn_state(self) -> None:
        """Refuse to save in the middle of an optimizer step or a restore.

        In a signal handler the interrupted call is further up the stack, and in an `except` clause
        it is in the traceback. An engine also tracks its own updates, so it refuses even after the
        exception has been handled.
        """
        listed = [*self._state.values(), *self._per_rank.values()]
        optimizers = {id(each) for each in listed if isinstance(each, torch.optim.Optimizer)}
        error = self._group.state.handled_exception()
        ended = [frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)]
        for frame in [*frames.outwards(inspect.currentframe()), *ended]:
            is_step = (
                frame.f_code.co_name == "step" and id(frame.f_locals.get("self")) in optimizers
            )
            if is_step or frame.f_code is _load_all.__code__:
                what = "optimizer.step()" if is_step else "checkpoints.restore()"
                raise CheckpointError(f"{what} was interrupted, {INTERRUPTED}")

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

    def _snapshot(self, buffers: HostBuffers | None) -> Snapshot:
        """Capture the state, and divide the writing among the ranks. Collective."""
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
            even_out(group.members, differences.digest_of_weight)  # also changes `captured`
        if uneven:
            state, comparison = self._compare(held, captured)

        def take() -> Snapshot:
            try:
                return snapshot.take(group, writer, state, comparison, watched, buffers)
            finally:
                if buffers:
                    buffers.finish(group.device)

        # This also raises if the job has failed, in which case the values may be wrong.
        taken: Snapshot = on_every_rank(group, SAVE, take, alone=False)
        if taken.content is not None:
            taken.content["ranks"] = ranks
        return taken

    def _compare(
        self, held: Mapping[str, Stateful], captured: Mapping[str, Any]
    ) -> tuple[dict[str, Any], differences.Comparison]:
        """Join the stages of each model, and find how the result differs from the writer's."""
        group = self._group
        join = functools.partial(stages.joined, group, held, captured)
        state = differences.with_own_shards(group, on_every_rank(group, SAVE, join, alone=False))
        # A loader's state already includes the part of every rank.
        compared = {name: each for name, each in state.items() if each["kind"] != "loader"}
        return state, differences.compare(group, self._writer, compared)

    def _capture(self, held: Mapping[str, Stateful]) -> tuple[dict[str, Any], torch.Tensor]:
        """Return the listed state, and this rank's serialized random and `per_rank` state."""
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
        """If all ranks write files, have the writer claim a folder and tell them its name.

        Otherwise only the writer needs the folder, and claims it when it writes its first file.
        """
        if save.snapshot.plan:
            directory = self._directory
            entry, mark = self._on_writer(SAVE, lambda: save.job.begin(directory, save.step))
            save.entry, save.mark = entry, mark

            def check_shared() -> None:
                try:
                    require_shared(self._group, directory.storage, mark_of(entry), mark.__eq__)
                except CheckpointError:
                    directory.check_not_abandoned(entry)  # also explains a missing mark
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

    def _fit(self, found: OpenCheckpoint, optional: set[str]) -> list[Callable[[], None]]:
        """Check that the checkpoint fits the state, and return the calls that will load it."""
        group, saved_size = self._group, found.manifest.world_size
        if self._per_rank.keys() - optional and saved_size != group.size:
            raise CheckpointError(
                f"its per_rank state is for {saved_size} ranks, and there are {group.size}. Resume "
                f"on {saved_size} ranks, or name that state in missing_ok to continue without it"
            )

        def plan(wanted: Mapping[str, Any], saved: Mapping[str, Any]) -> list[Callable[[], None]]:
            return [
                functools.partial(each.load, kinds.pick(name, each, saved, group.device))
                for name, each in statefuls(wanted, self._first_keys).items()
                if name in saved or name not in optional
            ]

        # Where the saved ranks differed, a new rank has no saved value, so it keeps its own.
        named = {name: self._state[name] for name, *_ in found.differing if name in self._state}
        built = files.unpacked(kinds.capture(statefuls(named)))
        loads = plan(
            self._state, differences.with_built_values(found.state, built, found.differing)
        )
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
    """Make the calls. `_refuse_torn_state` recognizes a restore by this function's frame."""
    for load in loads:
        load()


@contextlib.contextmanager
def _with_ordinary_tensors() -> Iterator[None]:
    """Leave any `inference_mode`, whose tensors could not be trained or have views taken."""
    is_grad_enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
        yield
