"""A directory of checkpoints: what is in it, what is whole, and what may go.

Object stores and mounted buckets cannot rename a folder, so a checkpoint is written under its final
name, and exists once its manifest does. A folder with no manifest may then be a save that was
killed, which is harmless, or a checkpoint that has lost its manifest, which must be reported. A
*mark* tells them apart: a file that is there for as long as a folder is being written or removed.
It lies beside the folder, so that there is no moment at which a folder has neither.
"""

from __future__ import annotations

import contextlib
import logging
import re
import secrets
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import BinaryIO

import attrs

from distctx.checkpoint.manifest import (
    FORMAT,
    MANIFEST,
    SHARDS,
    STATE,
    Damaged,
    Manifest,
    NewerFormat,
)
from distctx.checkpoint.storage import Fingerprint, Storage
from distctx.errors import CheckpointError

logger = logging.getLogger("distctx")

_FOLDER = re.compile(r"step-([0-9]{8,})(?:\.([0-9]+))?")
_MARK = re.compile(rf"\.{_FOLDER.pattern}\.unfinished")
# Where 0.1.0 wrote a checkpoint before renaming it.
_PARTIAL = ".distctx-partial-"


@attrs.frozen(order=True)
class Entry:
    """One checkpoint's folder. Entries sort from the oldest to the newest."""

    step: int
    #: Saving a step again makes a new folder, as the old one must last until the commit.
    version: int = 0

    @property
    def name(self) -> str:
        """The folder's name."""
        return f"step-{self.step:08d}" + (f".{self.version}" if self.version else "")

    @property
    def mark(self) -> str:
        """The name of the file that says that the folder is unfinished."""
        return f".{self.name}.unfinished"

    def file(self, name: str) -> str:
        """The name, within the directory, of one of its files."""
        return f"{self.name}/{name}"


def entry_named(name: str) -> Entry | None:
    """The entry whose folder has this name, if it is that of a checkpoint."""
    found = _FOLDER.fullmatch(name)
    entry = Entry(int(found[1]), int(found[2] or 0)) if found else None
    return entry if entry and entry.name == name else None


class Directory:
    """The checkpoints in one storage. One job at a time may write to it."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage

    def locate(self, entry: Entry) -> str:
        """The path or URL of a checkpoint."""
        return self.storage.locate(entry.name)

    # Reading

    def entries(self) -> list[Entry]:
        """All that were committed, whole or not. The newest comes first."""
        folders, marked = _parse(self.storage.names())
        return sorted(
            (e for e in folders if e not in marked or self._has_manifest(e)), reverse=True
        )

    def manifest(self, entry: Entry) -> Manifest:
        """The manifest. Raises `Damaged`, or `CheckpointError` for a newer format."""
        try:
            return self._read_manifest(entry)
        except NewerFormat as newer:
            raise CheckpointError(
                f"{self.locate(entry)} has format {newer}, and this distctx reads up to {FORMAT}. "
                "Upgrade distctx"
            ) from newer

    def manifests(self, entries: Iterable[Entry]) -> dict[Entry, Manifest]:
        """Those of `entries` whose manifests can be read, in the same order."""
        found = {}
        for entry in entries:
            with contextlib.suppress(Damaged, NewerFormat):
                found[entry] = self._read_manifest(entry)
        return found

    def verify(self, entry: Entry, manifest: Manifest, names: Iterable[str]) -> None:
        """Raise `Damaged` unless these files are as the manifest says."""
        for name in names:
            with _as_damage(name):
                _compare(name, self.storage.fingerprint(entry.file(name)), manifest)

    def check_sizes(self, entry: Entry, manifest: Manifest) -> None:
        """As much of `verify` as needs no reading."""
        for name, (_, checksum) in manifest.files.items():
            with _as_damage(name):
                _compare(name, [self.storage.size(entry.file(name)), checksum], manifest)

    @contextlib.contextmanager
    def verified(self, entry: Entry, manifest: Manifest, name: str) -> Iterator[BinaryIO]:
        """One file, open, once it is known to be as the manifest says."""
        with _as_damage(name):
            file, fingerprint = self.storage.fetch(entry.file(name))
        with file:
            _compare(name, fingerprint, manifest)
            yield file

    # Writing

    def begin(self, step: int) -> tuple[Entry, bytes]:
        """Mark a new folder for `step`, and clear away what killed saves have left.

        Returns the entry, and the mark's content, by which other ranks know that they see it.
        """
        names = self.storage.names()
        folders, marked = _parse(names)
        for name in names:
            if name.startswith(_PARTIAL):
                self._empty(name)
        for entry in marked:
            if self._has_manifest(entry):
                self.storage.remove(entry.mark)
            elif self.remove(entry, is_marked=True):
                folders.discard(entry)
        taken = folders | marked if self.storage.finishes_abandoned_writes else folders
        entry = Entry(step, max((e.version + 1 for e in taken if e.step == step), default=0))
        token = secrets.token_hex(8).encode()
        self.storage.create(entry.mark, token)
        return entry, token

    def commit(self, entry: Entry, manifest: Manifest) -> None:
        """Make the checkpoint exist. All of its files must be durable by now."""
        self.storage.create(entry.file(MANIFEST), manifest.encode())
        with contextlib.suppress(OSError):  # the manifest decides, and the next save tries again
            self.storage.remove(entry.mark)

    def remove(self, entry: Entry, is_marked: bool = False) -> bool:
        """Remove a checkpoint's own files, and say whether its folder has gone with them."""
        storage = self.storage
        if not storage.is_own(entry.name):
            return False
        if not is_marked:
            with contextlib.suppress(FileExistsError):
                storage.create(entry.mark, b"")
        self._empty(entry.name)
        storage.remove(entry.mark)
        return not storage.names(entry.name)

    def prune(self, newest: Entry, manifests: Mapping[Entry, Manifest], keep: int | None) -> None:
        """Remove what `_prunable` names. A fault here costs only space, so it is just logged."""
        own = {e: manifest for e, manifest in manifests.items() if self.storage.is_own(e.name)}
        for entry in _prunable(newest, own, keep):
            try:
                self.remove(entry)
            except (OSError, CheckpointError) as error:
                logger.warning("could not prune %s: %s", self.locate(entry), error)
                return

    def _empty(self, folder: str) -> None:
        """The manifest goes first, and files that the user has put there stay."""
        storage, shards = self.storage, f"{folder}/{SHARDS}"
        storage.remove(f"{folder}/{MANIFEST}")
        storage.remove(f"{folder}/{STATE}")
        for name in storage.names(shards) if storage.is_own(shards) else ():
            if name.startswith((".metadata", "__")):
                storage.remove(f"{shards}/{name}")
        storage.remove_if_empty(shards)
        storage.remove_if_empty(folder)

    def _read_manifest(self, entry: Entry) -> Manifest:
        with _as_damage(MANIFEST):
            data = self.storage.read(entry.file(MANIFEST))
        return Manifest.decode(data, entry.step)

    def _has_manifest(self, entry: Entry) -> bool:
        try:
            self._read_manifest(entry)
        except Damaged:
            return False
        except NewerFormat:
            pass  # committed, by a later distctx
        return True


def pin_holders(manifests: Mapping[Entry, Manifest]) -> dict[str, Entry]:
    """The checkpoint that each pin's name now belongs to."""
    claims = [(n, entry, name) for entry, m in manifests.items() for name, n in m.pins.items()]
    return {name: entry for _, entry, name in sorted(claims)}


def _prunable(newest: Entry, manifests: Mapping[Entry, Manifest], keep: int | None) -> list[Entry]:
    """What may go, now that `newest` is committed. Later steps are not this run's to remove.

    A checkpoint with NaN never causes the removal of one without.
    """
    held = set(pin_holders(manifests).values())
    if manifests[newest].nan:
        return [e for e, m in manifests.items() if m.nan and not m.pinned and e != newest]
    kept, seen, going = 0, set(), []
    for entry in sorted((e for e in manifests if e <= newest), reverse=True):
        manifest = manifests[entry]
        if entry.step in seen:
            going.append(entry)
        elif not (manifest.pinned or manifest.nan or entry in held):
            kept += 1
            if keep is not None and kept > keep:
                going.append(entry)
        if not manifest.nan:
            seen.add(entry.step)
    return going


def _parse(names: Collection[str]) -> tuple[set[Entry], set[Entry]]:
    """The entries that have a folder, and those that have a mark."""
    marks = filter(None, map(_MARK.fullmatch, names))
    marked = {Entry(int(mark[1]), int(mark[2] or 0)) for mark in marks}
    return set(filter(None, map(entry_named, names))), marked


def _compare(name: str, found: Fingerprint, manifest: Manifest) -> None:
    if found != manifest.files[name]:
        raise Damaged(f"{name} has the wrong size or checksum")


@contextlib.contextmanager
def _as_damage(name: str) -> Iterator[None]:
    """A file that cannot be read is damage, unless all of the storage is out of reach."""
    try:
        yield
    except ConnectionError:
        raise
    except OSError as error:
        raise Damaged(f"{name} cannot be read ({error.strerror or 'it is absent'})") from None
