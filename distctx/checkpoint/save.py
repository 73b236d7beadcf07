"""Writing and committing a checkpoint."""

from __future__ import annotations

import contextlib
import functools
import json
import operator
import secrets
import time
from collections.abc import Callable, Mapping
from typing import BinaryIO, NamedTuple

import attrs

from distctx._internal.terminal import logger
from distctx.checkpoint import files, index, sharded
from distctx.checkpoint.directory import Directory, ManifestCache
from distctx.checkpoint.history import SHARDS, STATE, Entry, History, Manifest, Owner, Run
from distctx.checkpoint.snapshot import Snapshot, first_not_finite
from distctx.checkpoint.storage import Fingerprint
from distctx.errors import CheckpointError, DistctxError

# A job's position in a directory's history. Only the rank that commits keeps it up to date.


@attrs.define(eq=False)
class Job:
    """The saves that are made in one directory between one restore and the next.

    Attributes:
        run: The run that the job has resumed or begun, or None before it has done either.
        furthest: The highest step that the job knows the run to have reached.
        damaged: The checkpoints that a restore has found to be damaged.
    """

    run: str | None = None
    furthest: int = -1
    damaged: set[Entry] = attrs.Factory(set)
    _has_restored: bool = False
    #: The latest job of the run that the restore has seen. A later listing may show no job at all,
    #: if one that is still running prunes each checkpoint between the listing and the reading.
    _latest_seen: str = ""
    #: Set by the first save, which is when a resumed job takes the run over.
    _owner: Owner | None = None
    #: The manifest of the job's latest commit.
    _last: Manifest | None = None
    #: How many commits the job has tried. Failed ones count, because they may exist nonetheless.
    _saves: int = 0
    _is_superseded: bool = False
    _known: ManifestCache = attrs.Factory(dict)
    #: By step, the folders that a save does not need to read. See `Run.settled`.
    _settled: dict[int, str] = attrs.Factory(dict)

    def resume(self, history: History, run: str | None) -> None:
        """Record a restore from `run`, or with None one that found nothing. Nothing is written."""
        if run is None:  # an earlier job may have died during its first save, or still be in it
            owners = filter(None, history.unfinished.values())
            run = self.run or max((owner.run for owner in owners), default=None)
        steps = (manifest.step for manifest in history.run(run).commits.values())
        self.run, self.furthest = run, max(steps, default=-1)
        self._has_restored, self._owner = True, None
        self._latest_seen = max((m.job for m in history.run(run).commits.values()), default="")

    def begin(self, directory: Directory, step: int) -> tuple[Entry, bytes]:
        """Clear away the leftovers of earlier saves, and mark a folder. See `Directory.begin`."""
        if self._owner:
            self._settled.pop(step, None)
            history = directory.history_since(self._known, self._settled.values())
            leftovers = [e for e, owner in history.unfinished.items() if owner == self._owner]
        else:
            self._known, self._settled = {}, {}
            history = directory.history(self._known)
            self._owner = self._join(directory, history)
            leftovers = [e for e, owner in history.unfinished.items() if self._supersedes(owner)]
        for entry in (*leftovers, *history.abandoned):
            directory.clear_away(entry)
        self.furthest = max(self.furthest, step)
        entry, mark = directory.begin(step, self._owner, history.taken)
        self.damaged.discard(entry)
        return entry, mark

    def commit(
        self,
        directory: Directory,
        entry: Entry,
        manifest: Manifest,
        keep: int | None,
        check: Callable[[], None],
    ) -> Run:
        """Commit a folder as this job's next checkpoint, unless `check` raises at the last moment.

        Returns the run, including the new checkpoint.
        """
        assert self._owner
        # Manifests that pruning may remove are read again, because a later job may have reused the
        # folder's name. With `keep=None` no step is ever removed, so no name is reused.
        if keep is not None:
            self._known = {e: m for e, m in self._known.items() if m is None or m.pinned}
            self._settled = {}
        history = directory.history_since(self._known, self._settled.values())
        others = {each for each in history.unfinished.values() if each and each != self._owner}
        run = history.run(self.run)
        later = [each for each in run.commits.values() if each.job > self._owner.job]
        # A later commit that does not know this job's last one came from a copy of the directory.
        is_superseded = any(self._last is None or each.knows(self._last) for each in later)
        if is_superseded and not self._is_superseded:
            self._is_superseded = True
            logger.warning(
                "another job has resumed the run in %s and has saved, so restore() will choose its "
                "checkpoints, and not those that this job saves from now on. If both jobs are "
                "meant to continue, give each its own directory.",
                directory.storage.locate(),
            )
        check()
        self._saves += 1
        line, rivals = run.continued_by(self._last)
        manifest = attrs.evolve(
            manifest,
            **self._owner._asdict(),
            order=self._saves,
            superseded=self._is_superseded,
            line=line,
            rivals=rivals,
            beside=sorted(each.job for each in others),
        )
        directory.commit(entry, manifest)
        self._known[entry] = self._last = manifest
        return Run({**run.commits, entry: manifest})

    def prune(self, directory: Directory, run: Run, newest: Entry, keep: int | None) -> None:
        """Remove the checkpoints of `run` that are no longer needed now that `newest` exists."""
        assert self._owner
        going = run.prunable(newest, keep, self.damaged)
        directory.prune({e: run.commits[e] for e in going if directory.can_remove(e)}, self._owner)
        if keep is None:
            self._settled.update({entry.step: entry.name for entry in run.settled()})

    def _join(self, directory: Directory, history: History) -> Owner:
        """Name this job, with a number after those of its run's other jobs, or begin a new run."""
        if self.run is None:
            self.run = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
            if history.commits:
                logger.warning(
                    "%s holds another run, and this job has restored nothing, so it begins the "
                    "run %s beside it. A later restore() cannot tell which run you mean, until "
                    "you remove one with `distctx checkpoints DIR --remove-run ID`.",
                    directory.storage.locate(),
                    self.run,
                )
        owners = [Owner(each.run, each.job) for each in history.commits.values()]
        owners += filter(None, history.unfinished.values())
        last = max([self._latest_seen, *(each.job for each in owners if each.run == self.run)])
        number = last.partition("-")[0]
        self._last, self._saves, self._is_superseded = None, 0, False
        # The random part tells apart two jobs that resume at the same moment.
        return Owner(self.run, f"{int(number or 0) + 1:08d}-{secrets.token_hex(4)}")

    def _supersedes(self, owner: Owner | None) -> bool:
        """Whether this job should clear away an unfinished folder of `owner` at its first save."""
        return self._has_restored and (owner is None or owner.run == self.run)


# The second and third steps of a save: each rank writes its snapshot, and the writer commits.
#
# Neither makes a collective call, so a thread can take them while the rank trains. What a rank has
# written reaches the writer as a *receipt*: through a gather when the ranks wait for the save, and
# as a small file when they do not.


class Receipt(NamedTuple):
    """One rank's report of what it has written durably.

    Attributes:
        files: The fingerprint of each of the rank's files.
        bounds: Where the rank's chunks are in its file. See `sharded.write_chunks`.
        nan: The name of a tensor that the rank found not to be finite. See `Manifest.nan`.
    """

    files: dict[str, Fingerprint]
    bounds: list[int]
    nan: str | None


@attrs.define
class Save:
    """One rank's part in one save.

    Attributes:
        directory: The directory that the checkpoint goes into.
        job: The job that the save belongs to. Only the writer's is used.
        keep: How many unpinned checkpoints stay after the save, or None for all.
        step: The step that is saved.
        pin: The user's `pin` argument.
        rank: This rank.
        world_size: The number of ranks that save.
        snapshot: What this rank writes.
        pace: See `Manifest.pace`.
        entry: The checkpoint's folder, from when it is marked until it is committed.
        mark: The content of the folder's mark, which is also the checkpoint's `seal`.
    """

    directory: Directory
    job: Job
    keep: int | None
    step: int
    pin: bool | str
    rank: int
    world_size: int
    snapshot: Snapshot
    pace: list[float]
    entry: Entry | None = None
    mark: bytes = b""

    @property
    def is_writer(self) -> bool:
        """Whether this rank writes the state file, and commits."""
        return self.snapshot.content is not None

    @property
    def action(self) -> str:
        """The description of this save in an error, after the word "cannot"."""
        return f"save step {self.step} in {self.directory.storage.locate()}"

    def write(self) -> Receipt:
        """Write this rank's files."""
        content, chunks = self.snapshot.content, self.snapshot.chunks
        written: dict[str, Fingerprint] = {}
        bounds: list[int] = []

        def write_file(name: str, produce: Callable[[BinaryIO], None]) -> None:
            if self.entry is None:
                self.entry, self.mark = self.job.begin(self.directory, self.step)
            written[name] = self.directory.storage.write(self.entry.file(name), produce, inspect)

        def write_shards(file: BinaryIO) -> None:
            bounds.extend(sharded.write_chunks(self.mark.decode(), name, chunks, file))

        def write_state(file: BinaryIO) -> None:
            files.write({**files.unpacked(content), "seal": self.mark.decode()}, file)

        @functools.cache
        def inspect() -> str | None:
            """Check the snapshot once, while the storage is busy with the first file."""
            files.check_loadable(content)
            return first_not_finite(self.snapshot.watched)

        if chunks:
            name = f"{SHARDS}/{index.FILE.format(self.rank)}"
            write_file(name, write_shards)
        if content is not None:
            write_file(STATE, write_state)
        return Receipt(written, bounds, (inspect() if written else None) or self.snapshot.nan)

    def leave_receipt(self, receipt: Receipt) -> None:
        """Write a receipt to the file in which the writer looks for it."""
        self.directory.storage.create(self._receipt_of(self.rank), json.dumps(receipt).encode())

    def take_receipts(self, taken: dict[int, Receipt]) -> None:
        """Add the receipts that have arrived as files to `taken`, and remove those files."""
        assert self.entry
        storage, folder = self.directory.storage, self.entry.file(SHARDS)
        there = {f"{folder}/{name}" for name in storage.names(folder)}

        def take(rank: int) -> None:
            with contextlib.suppress(ValueError):  # it is still being written
                taken[rank] = Receipt(*json.loads(storage.read(self._receipt_of(rank))))
                with contextlib.suppress(OSError, CheckpointError):  # or else pruning removes it
                    storage.remove(self._receipt_of(rank))

        storage.map(take, [r for r in range(self.world_size) if self._receipt_of(r) in there])
        self.directory.check_not_abandoned(self.entry)  # in which case some would never arrive

    def commit(self, receipts: Mapping[int, Receipt], check: Callable[[], None]) -> str | None:
        """Write the indexes and commit the checkpoint, unless `check` raises. Then prune.

        Returns the manifest's `nan`.
        """
        assert self.entry
        directory, job, entry = self.directory, self.job, self.entry
        written = {name: each for own in receipts.values() for name, each in own.files.items()}
        nan = next((receipt.nan for receipt in receipts.values() if receipt.nan), None)
        if self.snapshot.plan:
            bounds = {rank: receipt.bounds for rank, receipt in receipts.items()}
            for name, content in index.dump(self.snapshot.plan, bounds).items():
                produce = operator.methodcaller("write", content)
                written[name] = directory.storage.write(entry.file(name), produce, lambda: None)
        pins = {self.pin: 1} if isinstance(self.pin, str) else {}
        manifest = Manifest(
            step=self.step,
            world_size=self.world_size,
            pinned=self.pin is True,
            files=written,
            pins=pins,
            nan=nan,
            seal=self.mark.decode(),
            pace=self.pace,
        )
        run = job.commit(directory, entry, manifest, self.keep, check)
        self.entry = None
        job.prune(directory, run, entry, self.keep)
        return nan

    def abandon(self, error: BaseException) -> None:
        """On the writer, remove the folder of a failed save, if all writing is known to have ended.

        That is not known after the job has failed, or after a request has gone unanswered. The next
        save then clears the folder away.
        """
        has_ended = isinstance(error, CheckpointError) or (
            isinstance(error, Exception) and not isinstance(error, (ConnectionError, DistctxError))
        )
        if self.is_writer and self.entry and has_ended:
            with contextlib.suppress(OSError, CheckpointError):
                self.directory.discard(self.entry)

    def _receipt_of(self, rank: int) -> str:
        assert self.entry
        return self.entry.file(f"{SHARDS}/__{rank}.receipt")
