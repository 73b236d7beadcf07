"""Writing one file whole or not at all, and reading one without running its code."""

from __future__ import annotations

import argparse
import collections
import contextlib
import os
import pathlib
import pickle
import re
import secrets
import stat
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch

from distctx._internal import torch_private
from distctx.collectives.group import Group
from distctx.collectives.leader import from_rank
from distctx.errors import CheckpointError, DistctxError
from distctx.health.interrupt import shielded

_HARMLESS = (argparse.Namespace, pathlib.PosixPath, pathlib.PurePosixPath, collections.deque)
# torch's list of allowed classes belongs to the whole process.
_allowing = threading.Lock()


class MissingFile(CheckpointError, FileNotFoundError):
    """Caught by either name."""


@contextlib.contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turn whatever goes wrong into a `CheckpointError` that says what was being done."""
    try:
        yield
    except Exception as error:
        if isinstance(error, DistctxError) and not isinstance(error, CheckpointError):
            raise
        text = (
            str(error) if isinstance(error, CheckpointError) else f"{type(error).__name__}: {error}"
        )
        kind = MissingFile if isinstance(error, FileNotFoundError) else CheckpointError
        raise kind(f"cannot {action}: {text.rstrip('.')}.") from error


def write(obj: object, file: BinaryIO) -> None:
    """`torch.save`, raising the file's own error if writing fails."""
    try:
        torch.save(obj, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch hides a full disk behind its own error
            raise error.__context__ from None
        raise


def sync_directory(path: Path) -> None:
    """Force a directory's entries to disk, so that a rename in it survives a power cut."""
    with contextlib.suppress(OSError):  # some file systems refuse, having no need of it
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@shielded
def save(obj: object, path: str | os.PathLike[str], check: Callable[[], None] | None) -> None:
    """`ctx.save`, through a temporary file. `check` may still call it off once that is written."""
    with reporting(f"save {path}"):
        target = Path(os.path.realpath(os.path.expanduser(path)))
        if target.exists() and not target.is_file():  # a directory, or a device such as /dev/null
            with target.open("wb") as file:
                write(obj, file)
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.partial")
        try:
            with partial.open("xb") as file:
                if target.exists():
                    os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
                write(obj, file)
                file.flush()
                os.fsync(file.fileno())
            if check:
                check()
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
        sync_directory(target.parent)


def load(source: Path | BinaryIO, **options: Any) -> Any:
    """`torch.load` of plain data only, with an error that names any class that it refuses."""
    with _allowing:
        allowed = torch.serialization.get_safe_globals()
        extra = [
            each for each in (*_HARMLESS, *torch_private.numpy_globals()) if each not in allowed
        ]
        try:
            with torch.serialization.safe_globals(extra):
                return torch.load(source, **{"weights_only": True, **options})
        except pickle.UnpicklingError as error:
            found = re.search(r"GLOBAL (\S+)|but got <class '(.*?)'>", str(error))
            if found is None:
                raise
            raise CheckpointError(
                f"it holds {found[1] or found[2]}, and loading that could run code. Store plain "
                "data, or allow the class with torch.serialization.add_safe_globals"
            ) from None


def load_everywhere(
    group: Group, reader: int, path: str | os.PathLike[str], options: dict[str, Any]
) -> Any:
    """`ctx.load`, with the rank `reader` reading the file."""

    def on_own_device(storage: Any, location: str) -> Any:
        stays = location == "cpu" or group.device.type == "cpu"
        return storage if stays else storage.to(device=group.device)

    def read() -> Any:
        with reporting(f"load {path}"):
            return load(Path(path).expanduser(), **{"map_location": on_own_device, **options})

    return from_rank(group, reader, "load()", read)
