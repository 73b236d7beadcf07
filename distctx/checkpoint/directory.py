"""A directory of checkpoints: what is in it, what is whole, and what may go.

docs/checkpoints.md describes the format.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs

from distctx.checkpoint.files import sync_directory
from distctx.errors import CheckpointError

logger = logging.getLogger("distctx")

FORMAT = 1
MANIFEST = "manifest.json"
STATE = "state.pt"
SHARDS = "shards"
_NAME = re.compile(r"step-([0-9]{8,})(?:\.([0-9]+))?")
_PARTIAL = ".distctx-partial-"

#: For each file, by its path within the checkpoint: [size, CRC-32].
Listing = dict[str, list[int]]


class Damaged(Exception):
    """A checkpoint is not as its manifest says."""


@attrs.frozen(order=True)
class Entry:
    """One checkpoint's folder. Entries sort from the oldest to the newest."""

    step: int
    #: Saving a step again makes a new directory, as one cannot be replaced atomically.
    version: int
    path: Path

    def manifest(self) -> dict[str, Any]:
        """The manifest, once it is known to describe this folder."""
        try:
            manifest: dict[str, Any] = json.loads((self.path / MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise CheckpointError(
                    f"{self.path} has format {manifest['format']}, and this distctx reads up to "
                    f"{FORMAT}. Upgrade distctx"
                )
            names = list(manifest["files"].keys())
            inside = not any(os.path.isabs(name) or ".." in Path(name).parts for name in names)
            if manifest["step"] != self.step or STATE not in names or not inside:
                raise ValueError("it describes another checkpoint")
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise Damaged(f"{MANIFEST} cannot be read ({error})") from None
        return manifest

    def verify(self) -> dict[str, Any]:
        """The manifest, once every file is known to match it."""
        manifest = self.manifest()
        for name, expected in manifest["files"].items():
            try:
                found = fingerprint(self.path / name)
            except OSError as error:
                raise Damaged(f"{name} cannot be read ({error.strerror})") from None
            if found != expected:
                raise Damaged(f"{name} has the wrong size or checksum")
        return manifest


def entries(root: Path) -> list[Entry]:
    """Newest first."""
    paths = list(root.iterdir()) if root.exists() else []
    named = [(path, _NAME.fullmatch(path.name)) for path in paths if path.is_dir()]
    return sorted((Entry(int(m[1]), int(m[2] or 0), path) for path, m in named if m), reverse=True)


def fingerprint(path: Path) -> list[int]:
    """A file's size and CRC-32."""
    size, checksum, buffer = 0, 0, memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            size, checksum = size + count, zlib.crc32(buffer[:count], checksum)
    return [size, checksum]


def seal(path: Path, inspect: Callable[[], object] = lambda: None) -> list[int]:
    """Force the file to disk. While the disk is busy, `inspect` it and take its checksum."""
    with path.open("rb") as file, ThreadPoolExecutor(1) as pool:
        synced = pool.submit(os.fsync, file.fileno())
        inspect()
        mark = fingerprint(path)
        synced.result()
    return mark


def begin(root: Path) -> Path:
    """A new hidden directory to write into. Those that killed saves left are cleared away."""
    root.mkdir(parents=True, exist_ok=True)
    for stale in root.glob(_PARTIAL + "*"):
        shutil.rmtree(stale, ignore_errors=True)
    partial = root / (_PARTIAL + secrets.token_hex(4))
    partial.mkdir()
    return partial


def commit(partial: Path, step: int, files: Listing, details: Mapping[str, Any]) -> Entry:
    """Write the manifest into `partial`, and give that folder its final name."""
    root = partial.parent
    twins = [entry for entry in entries(root) if entry.step == step]
    pinned = details["pinned"] or any(_readable(twin).get("pinned") for twin in twins)
    manifest = {"format": FORMAT, "step": step, **details, "pinned": pinned, "files": files}
    with (partial / MANIFEST).open("w") as file:
        json.dump(manifest, file, indent=1)
        file.flush()
        os.fsync(file.fileno())
    for folder in {(partial / name).parent for name in files}:
        sync_directory(folder)
    version = twins[0].version + 1 if twins else 0
    final = root / (f"step-{step:08d}" + (f".{version}" if version else ""))
    partial.rename(final)
    sync_directory(root)
    return Entry(step, version, final)


def prune(newest: Entry, keep: int | None, damaged: Collection[Path]) -> None:
    """Keep `keep` unpinned steps up to `newest`. Later ones are not this run's to remove."""
    kept, steps = 0, set()
    for entry in entries(newest.path.parent):
        manifest = _readable(entry)
        if entry > newest or not manifest:
            continue
        superseded = entry.step in steps
        steps.add(entry.step)
        if manifest.get("pinned") and not superseded:
            continue
        if superseded or (keep is not None and kept >= keep):
            _remove(entry, manifest)
        else:
            kept += entry.path not in damaged


def _readable(entry: Entry) -> dict[str, Any]:
    try:
        return entry.manifest()
    except (Damaged, CheckpointError):
        return {}


def _remove(entry: Entry, manifest: Mapping[str, Any]) -> None:
    """Only what the manifest lists, and the manifest last, so that a later prune can finish."""
    try:
        for name in (*manifest["files"], MANIFEST):
            (entry.path / name).unlink(missing_ok=True)
    except OSError as error:
        logger.warning("could not prune %s: %s", entry.path, error)
    for folder in (entry.path / SHARDS, entry.path):
        with contextlib.suppress(OSError):  # the user keeps files of their own there
            folder.rmdir()
