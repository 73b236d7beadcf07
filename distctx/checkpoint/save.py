"""The second and third steps of a save: each rank writes its snapshot, and the writer commits.

Neither makes a collective call, so a thread can take them while the rank trains. What a rank has
written reaches the writer as a *receipt*: through a gather when the ranks wait for the save, and as
a small file when they do not.
"""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import BinaryIO, NamedTuple

import attrs
import torch

from distctx.checkpoint import files, shard_index, sharded
from distctx.checkpoint.directory import Directory, Entry, pin_holders
from distctx.checkpoint.manifest import SHARDS, STATE, Manifest
from distctx.checkpoint.shard_index import Place
from distctx.checkpoint.snapshot import Snapshot
from distctx.checkpoint.storage import Fingerprint
from distctx.errors import CheckpointError

logger = logging.getLogger("distctx")


class Receipt(NamedTuple):
    """What one rank has made durable.

    Attributes:
        files: The fingerprint of each of its files.
        places: Where its chunks are.
        nan: A parameter in which it found NaN.
    """

    files: dict[str, Fingerprint]
    places: list[Place]
    nan: str | None


@attrs.define
class Retention:
    """What one `Checkpoints` keeps, and what it has learnt about its directory.

    Attributes:
        keep: How many unpinned checkpoints stay, or None for all.
        damaged: Those that a restore has found not to be whole.
    """

    keep: int | None
    damaged: set[Entry] = attrs.Factory(set)
    has_warned_of_later: bool = False


@attrs.define
class Save:
    """One rank's part in one save.

    Attributes:
        directory: Where it goes.
        retention: What is pruned after it.
        step: Its step.
        pin: The user's `pin=`.
        rank: This rank.
        world_size: The number of ranks that save.
        snapshot: What this rank writes.
        entry: Its folder, once that is marked.
    """

    directory: Directory
    retention: Retention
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
            self.entry = self.entry or self.directory.begin(self.step)[0]
            written[name] = self.directory.storage.write(self.entry.file(name), produce, inspect)

        def inspect() -> None:
            """Check the snapshot once, while the storage is busy with the first file."""
            if not found:
                files.check_loadable(content)
                found.append(_first_with_nan(self.snapshot.parameters))

        if chunks:
            name = f"{SHARDS}/{sharded.file_of(self.rank)}"
            write_file(name, lambda f: places.extend(sharded.write_chunks(self.rank, chunks, f)))
        if content is not None:
            write_file(STATE, lambda file: files.write(content, file))
        return Receipt(written, places, found[0] if found else None)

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
                    storage.remove(self._receipt_of(rank))

    def commit(self, receipts: Sequence[Receipt], check: Callable[[], None]) -> str | None:
        """Make the checkpoint exist, unless `check` raises, and then prune.

        Returns the name of a parameter that holds NaN, if any does.
        """
        assert self.entry
        directory, entry, keep = self.directory, self.entry, self.retention.keep
        written = {name: each for receipt in receipts for name, each in receipt.files.items()}
        nan = next((receipt.nan for receipt in receipts if receipt.nan), None)
        if self.snapshot.sharded:
            places = (place for receipt in receipts for place in receipt.places)
            index = shard_index.dumps(self.snapshot.sharded, places)
            written[sharded.INDEX] = directory.storage.write(
                entry.file(sharded.INDEX), lambda file: file.write(index), lambda: None
            )
        others = [each for each in directory.entries() if each != entry]
        if keep is None and not nan and not isinstance(self.pin, str):
            others = [each for each in others if each.step >= entry.step]  # no other can matter
        known = directory.manifests(others)
        manifest = Manifest(self.step, self.world_size, False, written, nan=nan)
        known[entry] = self._with_pins(manifest, known)
        check()
        directory.commit(entry, known[entry])
        self.entry = None

        whole = {e: m for e, m in known.items() if e not in self.retention.damaged}
        replaced = {e: m for e, m in known.items() if e.step == entry.step}
        directory.prune(entry, {**whole, **replaced}, keep)
        self._warn_of_later([e for e, m in whole.items() if e > entry and not m.nan])
        return nan

    def abandon(self, error: BaseException | None) -> None:
        """On the writer, clear away a save that has failed. If that fails, the next save will."""
        if self.is_writer and self.entry and not isinstance(error, ConnectionError):
            with contextlib.suppress(OSError, CheckpointError):
                self.directory.remove(self.entry, is_marked=True)

    def _with_pins(self, manifest: Manifest, known: dict[Entry, Manifest]) -> Manifest:
        """A step that is saved again keeps its pins. One with NaN takes none from a good one."""
        if manifest.nan:
            return attrs.evolve(manifest, pinned=self.pin is True)
        same_step = [known[entry] for entry in sorted(known) if entry.step == self.step]
        pins = {name: count for each in same_step for name, count in each.pins.items()}
        if isinstance(self.pin, str):
            holder = pin_holders(known).get(self.pin)
            pins[self.pin] = known[holder].pins[self.pin] + 1 if holder else 1
        pinned = self.pin is True or any(each.pinned for each in same_step)
        return attrs.evolve(manifest, pinned=pinned, pins=pins)

    def _warn_of_later(self, later: list[Entry]) -> None:
        if later and not self.retention.has_warned_of_later:
            self.retention.has_warned_of_later = True
            logger.warning(
                "saved step %d, but %s is later, and is what restore() would choose. Remove it, "
                "or use another directory for this run.",
                self.step,
                self.directory.locate(max(later)),
            )

    def _receipt_of(self, rank: int) -> str:
        assert self.entry
        return self.entry.file(f"{SHARDS}/__{rank}.receipt")


def _first_with_nan(parameters: Iterable[tuple[str, torch.Tensor]]) -> str | None:
    """The maximum is NaN if any element is, and takes no memory to find."""
    for name, tensor in parameters:
        if tensor.layout != torch.strided or not tensor.numel():
            continue
        values = torch.view_as_real(tensor) if tensor.is_complex() else tensor.detach()
        if not values.is_floating_point():
            continue
        if (values.float() if values.element_size() == 1 else values).amax().isnan():
            return name
    return None
