"""The second and third steps of a save: each rank writes its snapshot, and the writer commits.

Neither makes a collective call, so a thread can take them while the rank trains. What a rank has
written reaches the writer as a *receipt*: through a gather when the ranks wait for the save, and as
a small file when they do not.
"""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import BinaryIO, NamedTuple

import attrs

from distctx.checkpoint import files, shard_index, sharded
from distctx.checkpoint.directory import Directory
from distctx.checkpoint.finite import first_not_finite
from distctx.checkpoint.history import Entry, Run
from distctx.checkpoint.job import Job
from distctx.checkpoint.manifest import SHARDS, STATE, Manifest
from distctx.checkpoint.shard_index import Place
from distctx.checkpoint.snapshot import Snapshot
from distctx.checkpoint.storage import Fingerprint
from distctx.errors import CheckpointError, DistctxError


class Receipt(NamedTuple):
    """What one rank has made durable.

    Attributes:
        files: The fingerprint of each of its files.
        places: Where its chunks are.
        nan: A tensor that it found not to be finite. See `Manifest.nan`.
    """

    files: dict[str, Fingerprint]
    places: list[Place]
    nan: str | None


@attrs.define
class Save:
    """One rank's part in one save.

    Attributes:
        directory: Where it goes.
        job: Its place in that directory's history. Only the writer's is used.
        keep: How many unpinned checkpoints stay after it, or None for all.
        step: Its step.
        pin: The user's `pin=`.
        rank: This rank.
        world_size: The number of ranks that save.
        snapshot: What this rank writes.
        entry: Its folder, once that is marked.
    """

    directory: Directory
    job: Job
    keep: int | None
    step: int
    pin: bool | str
    rank: int
    world_size: int
    snapshot: Snapshot
    entry: Entry | None = None

    @property
    def is_writer(self) -> bool:
        """Whether this rank writes the state file, and commits."""
        return self.snapshot.content is not None

    @property
    def action(self) -> str:
        """What an error says could not be done."""
        return f"save step {self.step} in {self.directory.storage.locate()}"

    def write(self) -> Receipt:
        """Write this rank's files."""
        content, chunks = self.snapshot.content, self.snapshot.chunks
        written: dict[str, Fingerprint] = {}
        places: list[Place] = []
        found: list[str | None] = []

        def write_file(name: str, produce: Callable[[BinaryIO], None]) -> None:
            self.entry = self.entry or self.job.begin(self.directory, self.step)[0]
            written[name] = self.directory.storage.write(self.entry.file(name), produce, inspect)

        def inspect() -> None:
            """Check the snapshot once, while the storage is busy with the first file."""
            if not found:
                files.check_loadable(content)
                found.append(first_not_finite(self.snapshot.watched))

        if chunks:
            name = f"{SHARDS}/{sharded.file_of(self.rank)}"
            write_file(name, lambda f: places.extend(sharded.write_chunks(self.rank, chunks, f)))
        if content is not None:
            write_file(STATE, lambda file: files.write(content, file))
        return Receipt(written, places, (found[0] if found else None) or self.snapshot.nan)

    def leave_receipt(self, receipt: Receipt) -> None:
        """Put a receipt where the writer looks for it."""
        self.directory.storage.create(self._receipt_of(self.rank), json.dumps(receipt).encode())

    def take_receipts(self, taken: dict[int, Receipt]) -> None:
        """Add to `taken` those that have arrived since the last call, and remove their files."""
        assert self.entry
        storage, folder = self.directory.storage, self.entry.file(SHARDS)
        there = {f"{folder}/{name}" for name in storage.names(folder)}
        for rank in range(self.world_size):
            if rank not in taken and self._receipt_of(rank) in there:
                with contextlib.suppress(ValueError):  # it is still being written
                    written, places, nan = json.loads(storage.read(self._receipt_of(rank)))
                    taken[rank] = Receipt(written, [Place(*place) for place in places], nan)
                    with contextlib.suppress(OSError, CheckpointError):  # pruning will, then
                        storage.remove(self._receipt_of(rank))
        self.directory.check_not_abandoned(self.entry)  # or some would never arrive

    def commit(self, receipts: Sequence[Receipt], check: Callable[[], None]) -> str | None:
        """Make the checkpoint exist, unless `check` raises, and then prune.

        Returns the manifest's `nan`.
        """
        assert self.entry
        directory, job, entry = self.directory, self.job, self.entry
        written = {name: each for receipt in receipts for name, each in receipt.files.items()}
        nan = next((receipt.nan for receipt in receipts if receipt.nan), None)
        if self.snapshot.is_sharded:
            places = (place for receipt in receipts for place in receipt.places)
            index = shard_index.dumps(self.snapshot.sharded, places)
            written[sharded.INDEX] = directory.storage.write(
                entry.file(sharded.INDEX), lambda file: file.write(index), lambda: None
            )
        pins = {self.pin: 1} if isinstance(self.pin, str) else {}
        manifest = Manifest(self.step, self.world_size, self.pin is True, written, pins, nan)
        run = job.look_around(directory, self.keep)
        check()
        manifest = job.commit(directory, entry, manifest)
        self.entry = None
        job.prune(directory, Run({**run.commits, entry: manifest}), entry, self.keep)
        return nan

    def abandon(self, error: BaseException) -> None:
        """On the writer, remove the folder of a save that has failed, if all writing has ended.

        That is not known after the job has failed, or a request has gone unanswered. The next save
        then clears the folder away.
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
