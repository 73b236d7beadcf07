"""A directory of checkpoints: reading what is in it, and adding and removing folders safely.

Object stores and mounted buckets cannot rename a folder, so a checkpoint is written under its final
name, and exists once its manifest does. A folder without a manifest can then be one of two things:
a save that was killed, which is harmless, or a checkpoint that has lost its manifest, which must be
reported. A *mark* tells them apart. It is a file that exists for as long as a folder is being
written or removed. It lies beside the folder, so that at every moment the folder has a mark or a
manifest. Only one job can create the mark, and that job then owns the folder.

No storage can tell whether the owner of a mark is dead or only stalled. So a job that clears away
another job's folder first leaves a permanent *tombstone*: an empty file that keeps the name from
being used again. Whatever the owner still writes or removes then does no harm. The owner checks for
a tombstone after it has written its manifest, and the other job checks for a manifest after it has
written the tombstone. So a save cannot both succeed and be cleared away.
"""

from __future__ import annotations

import contextlib
import copy
import errno
import json
import secrets
from collections.abc import Collection, Iterable, Iterator
from typing import BinaryIO, NamedTuple

from distctx._internal.terminal import logger
from distctx.checkpoint.history import (
    ITSELF,
    JOB,
    MANIFEST,
    SHARDS,
    STATE,
    Damaged,
    Entry,
    History,
    Manifest,
    NewerFormat,
    Owner,
)
from distctx.checkpoint.storage import Fingerprint, Storage
from distctx.errors import CheckpointError

_MARK, _TOMBSTONE = ".unfinished", ".abandoned"
_ABSENT = (FileNotFoundError, NotADirectoryError, IsADirectoryError)

#: For each folder that no job was working on, its manifest, or None if the folder was emptied.
ManifestCache = dict[Entry, Manifest | None]


def mark_of(entry: Entry) -> str:
    """The name of the file that marks a folder as unfinished."""
    return f".{entry.name}{_MARK}"


class _Listing(NamedTuple):
    """The entries of a directory that have a folder, a mark and a tombstone, respectively."""

    folders: set[Entry]
    marked: set[Entry]
    tombstones: set[Entry]


class Directory:
    """The checkpoints in one storage. Any number of jobs may read and write at once."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def locate(self, entry: Entry) -> str:
        """The path or URL of a checkpoint."""
        return self.storage.locate(entry.name)

    # Reading

    def history(self, known: ManifestCache | None = None) -> History:
        """Read what the directory holds.

        The result has each run's latest commit, even while another job is saving and pruning.

        Args:
            known: A cache to fill with what is found, for later calls of `history_since`.
        """
        known = {} if known is None else known
        listing = self._list()
        while True:
            history = self._examine(listing, known)
            if history.commits.keys() >= listing.folders:
                return history
            listing, before = self._list(), listing
            if listing == before:  # or else a newer checkpoint may have replaced a listed one
                return history

    def history_since(self, known: ManifestCache, skipped: Iterable[str] = ()) -> History:
        """Like `history`, but list the directory once, and read only manifests not yet `known`.

        The folders whose names are in `skipped` are left out, at almost no cost for each.
        """
        return self._examine(self._list(skipped), known)

    def manifest(self, entry: Entry) -> Manifest:
        """Read a checkpoint's manifest, or raise `Damaged` or `NewerFormat`."""
        with _as_damage(MANIFEST):
            data = self.storage.read(entry.file(MANIFEST))
        return Manifest.decode(data, None if entry == ITSELF else entry.step)

    def verify(self, entry: Entry, manifest: Manifest, names: Iterable[str]) -> None:
        """Raise `Damaged` unless these files have the sizes and checksums in the manifest."""
        for name in names:
            with _as_damage(name):
                _compare(name, self.storage.fingerprint(entry.file(name)), manifest)

    def check_sizes(self, entry: Entry, manifest: Manifest) -> None:
        """Raise `Damaged` unless every file has the size in the manifest. No file is read."""
        for name, (_, checksum) in manifest.files.items():
            with _as_damage(name):
                _compare(name, [self.storage.size(entry.file(name)), checksum], manifest)

    @contextlib.contextmanager
    def verified(self, entry: Entry, manifest: Manifest, name: str) -> Iterator[BinaryIO]:
        """Open one file of a checkpoint, after verifying its size and checksum."""
        with _as_damage(name):
            file, fingerprint = self.storage.fetch(entry.file(name))
        with file:
            _compare(name, fingerprint, manifest)
            yield file

    # Writing

    def begin(self, step: int, owner: Owner, taken: Collection[Entry]) -> tuple[Entry, bytes]:
        """Mark a new folder for `step`, with a version above those that are known to be `taken`.

        Returns the entry and the content of the mark. Other ranks compare that content to check
        that they see the same directory.
        """
        entry = Entry(step, max((e.version + 1 for e in taken if e.step == step), default=0))
        while True:
            if content := self._mark(entry, owner):
                # Another job may have used the name since we looked.
                if {entry.name, f".{entry.name}{_TOMBSTONE}"}.isdisjoint(self.storage.names()):
                    break
                self._unmark(entry)
            entry = Entry(step, entry.version + 1)
        return entry, content

    def commit(self, entry: Entry, manifest: Manifest) -> None:
        """Write the manifest, and remove the mark. All other files must be durable by now."""
        self.storage.create(entry.file(MANIFEST), manifest.encode())
        missing = self._missing_files(entry, manifest)
        self.check_not_abandoned(entry)
        if missing:
            raise CheckpointError(f"{missing[0]} has been moved or removed during the save")
        self._unmark(entry)

    def _missing_files(self, entry: Entry, manifest: Manifest) -> list[str]:
        """The files that the manifest names and the folder lacks.

        A save does not otherwise notice that its folder was moved: writes to an open file still
        succeed, and later writes create the folder again. Only names are checked, because a shared
        file system may show the sizes of another host's files with a delay.
        """
        folders = {entry.file(name).rpartition("/")[0] for name in manifest.files}
        there = {f"{folder}/{name}" for folder in folders for name in self.storage.names(folder)}
        return [name for name in manifest.files if entry.file(name) not in there]

    def check_not_abandoned(self, entry: Entry) -> None:
        """Raise `CheckpointError` if another job has cleared this folder away."""
        with contextlib.suppress(FileNotFoundError):
            self.storage.read(f".{entry.name}{_TOMBSTONE}")
            raise CheckpointError(
                "a later job has resumed this run, and has cleared this unfinished save away. If "
                "both jobs are meant to continue, give each its own directory"
            )

    def discard(self, entry: Entry) -> None:
        """Remove a folder that this job has marked. No rank may still be writing there."""
        self._empty(entry.name)
        self.storage.remove(mark_of(entry))

    def clear_away(self, entry: Entry) -> None:
        """Remove an unfinished folder whose owner may only be stalled. A failure is just logged."""
        with _logging_failure(self.locate(entry)):
            with _unless_full():
                self._leave_tombstone(entry)
            if not self._is_complete(entry):
                self._empty(entry.name)
                self._leave_tombstone(entry)  # in case the disk was full before
                self.storage.remove(mark_of(entry))

    def remove(self, entry: Entry, manifest: Manifest, owner: Owner) -> None:
        """Remove the checkpoint that has this manifest, unless another job has done so."""
        is_marked_by_us = True
        with _unless_full():
            if not (is_marked_by_us := bool(self._mark(entry, owner))):
                self._leave_tombstone(entry)
        with contextlib.suppress(Damaged, NewerFormat):
            if self.manifest(entry) == manifest:  # the name may have been reused by now
                self.discard(entry)
                return
        if is_marked_by_us:
            self._unmark(entry)

    def prune(self, manifests: dict[Entry, Manifest], owner: Owner) -> None:
        """Remove these checkpoints. A failure is just logged."""
        with _logging_failure(f"old checkpoints in {self.storage.locate()}"):
            for entry, manifest in manifests.items():
                self.remove(entry, manifest, owner)

    def can_remove(self, entry: Entry) -> bool:
        """Whether the entry is a real subfolder, and not a link or the directory itself."""
        return entry != ITSELF and self.storage.is_own(entry.name)

    def _mark(self, entry: Entry, owner: Owner) -> bytes | None:
        """Mark a folder, and return the mark's content, or None if it has a mark already."""
        content = json.dumps([*owner, secrets.token_hex(8)]).encode()
        try:
            self.storage.create(mark_of(entry), content)
        except FileExistsError:
            return None
        return content

    def _unmark(self, entry: Entry) -> None:
        """Remove a mark if the storage allows that. A mark left beside a manifest is harmless."""
        with contextlib.suppress(OSError, CheckpointError):
            self.storage.remove(mark_of(entry))

    def _leave_tombstone(self, entry: Entry) -> None:
        with contextlib.suppress(FileExistsError):
            self.storage.create(f".{entry.name}{_TOMBSTONE}", b"")

    def _empty(self, folder: str) -> None:
        """Remove a checkpoint's files, the manifest first. Files that the user has added stay."""
        storage, shards = self.storage, f"{folder}/{SHARDS}"
        if not storage.is_own(folder):
            return
        storage.remove(f"{folder}/{MANIFEST}")
        storage.remove(f"{folder}/{STATE}")
        for name in self._shard_files(shards) if storage.is_own(shards) else ():
            storage.remove(f"{shards}/{name}")
        storage.remove_if_empty(shards)
        storage.remove_if_empty(folder)

    def _shard_files(self, folder: str) -> list[str]:
        return [name for name in self.storage.names(folder) if name.startswith((".metadata", "__"))]

    # Classifying the folders

    def _list(self, skipped: Iterable[str] = ()) -> _Listing:
        names = set(self.storage.names()).difference(skipped)

        def entries(prefix: str, suffix: str) -> set[Entry]:
            fitting = (name for name in names if name.startswith(prefix) and name.endswith(suffix))
            stems = (name.removeprefix(prefix).removesuffix(suffix) for name in fitting)
            return set(filter(None, map(Entry.named, stems)))

        folders = entries("", "")
        is_named_as_one = Entry.named(self.storage.locate().rstrip("/").rpartition("/")[2])
        if {MANIFEST, STATE} <= names or (is_named_as_one and not folders):
            folders.add(ITSELF)
        return _Listing(folders, entries(".", _MARK), entries(".", _TOMBSTONE))

    def _examine(self, listing: _Listing, known: ManifestCache) -> History:
        """Classify each entry of a listing, and bring the cache `known` up to date."""
        settled = listing.folders - listing.marked - listing.tombstones
        for entry in known.keys() - settled:
            del known[entry]
        new = sorted(listing.folders - known.keys())
        found = {**known, **dict(zip(new, self.storage.map(self._look_into, new), strict=True))}
        history = History(taken=listing.folders | listing.marked | listing.tombstones)
        for entry in sorted(listing.folders | listing.marked):
            content = found.get(entry)
            is_committed = isinstance(content, (Manifest, CheckpointError))
            if entry in listing.tombstones and not (is_committed and self._is_complete(entry)):
                history.abandoned.add(entry)
            elif entry in listing.marked and not is_committed:
                history.unfinished[entry] = self._owner_of(entry)
            elif isinstance(content, Exception):
                history.unreadable[entry] = content
            else:
                if content is None:
                    history.emptied.add(entry)
                else:
                    history.commits[entry] = content
                if entry in settled:
                    known[entry] = content
        return history

    def _look_into(self, entry: Entry) -> Manifest | Exception | None:
        """A folder's manifest, or what is wrong with it, or None if the folder was emptied.

        An error is returned as a copy, which has no traceback. That of the original would form a
        reference cycle that keeps the caller's variables alive, such as a loader and its workers.
        """
        try:
            return self.manifest(entry)
        except NewerFormat as newer:
            return copy.copy(newer)
        except PermissionError as error:
            return CheckpointError(f"{self.locate(entry)} cannot be read ({error.strerror})")
        except Damaged as damage:
            with contextlib.suppress(Damaged), _as_damage(entry.name):
                names = set(self.storage.names(entry.name))
                has_shards = SHARDS in names and self._shard_files(entry.file(SHARDS))
                if not (names & {MANIFEST, STATE} or has_shards):
                    return None
            return copy.copy(damage)

    def _is_complete(self, entry: Entry) -> bool:
        """Whether a folder has a manifest, and all the files that are named in it."""
        try:
            self.check_sizes(entry, self.manifest(entry))
        except Damaged:
            return False
        except NewerFormat:
            pass  # committed, by a later distctx
        return True

    def _owner_of(self, entry: Entry) -> Owner | None:
        """The job that a folder's mark names, or None if the mark cannot be read."""
        try:
            run, job, _ = json.loads(self.storage.read(mark_of(entry)))
        except (FileNotFoundError, PermissionError, ValueError, TypeError):
            return None
        return Owner(str(run), job) if JOB.fullmatch(str(job)) else None


def _compare(name: str, found: Fingerprint, manifest: Manifest) -> None:
    if found != manifest.files[name]:
        raise Damaged(f"{name} has the wrong size or checksum")


@contextlib.contextmanager
def _as_damage(name: str) -> Iterator[None]:
    """Turn a missing file into `Damaged`.

    Other errors pass through, because they do not justify falling back to an older checkpoint.
    """
    try:
        yield
    except OSError as error:
        if not (isinstance(error, _ABSENT) or error.errno in (errno.ENOLINK, errno.ELOOP)):
            raise
        raise Damaged(f"{name} cannot be read ({error.strerror or 'it is absent'})") from None


@contextlib.contextmanager
def _unless_full() -> Iterator[None]:
    """Go on without a mark or a tombstone if the disk is full, since removing frees space."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise


@contextlib.contextmanager
def _logging_failure(what: str) -> Iterator[None]:
    """Log a failure to remove something. It only wastes space, so it must not fail a save."""
    try:
        yield
    except (OSError, CheckpointError) as error:
        logger.warning("could not remove %s: %s", what, error)
