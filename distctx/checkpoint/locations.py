"""Telling a path from a URL, and opening the storage for either."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import fsspec
from fsspec.core import split_protocol

from distctx.checkpoint.remote import RemoteStorage
from distctx.checkpoint.s3 import S3Storage
from distctx.checkpoint.storage import LocalStorage, Storage, without_passwords
from distctx.errors import UsageError
from distctx.timeouts import Timeouts

Location = str | os.PathLike[str]


def local_path(location: Location) -> Path | None:
    """The absolute path that `location` names, or None if it is a remote URL."""
    text = _text(location).removeprefix("file://")
    if _is_url(text):
        return None
    scheme, colon, _ = text.partition(":/")
    if colon and scheme in fsspec.available_protocols():
        raise UsageError(
            f"{without_passwords(text)} looks like a URL that has lost a slash, as it does in "
            "pathlib.Path. Pass the URL as a string. If you mean a local folder of that name, "
            "start the path with ./"
        )
    return Path(text).expanduser().absolute()


def open_storage(
    location: Location,
    options: Mapping[str, Any] | None,
    timeouts: Callable[[], Timeouts] = Timeouts,
    check: Callable[[], None] = lambda: None,
) -> Storage:
    """Open the directory `location`. See `RemoteStorage` for `options` and `check`."""
    if path := local_path(location):
        return LocalStorage(path)
    options = {**getattr(location, "storage_options", {}), **(options or {})}
    kind = S3Storage if split_protocol(_text(location))[0] in ("s3", "s3a") else RemoteStorage
    return kind(_text(location), options, lambda: timeouts().unreachable, check)


def split(location: Location) -> tuple[str, str]:
    """Split `location` into its parent folder and its name there."""
    folder, _, name = str(local_path(location) or _text(location)).rstrip("/").rpartition("/")
    return f"{folder}/", name


def _text(location: Location) -> str:
    """`location` as a string. A path object of an object store may download on `os.fspath`."""
    if not (isinstance(location, (str, os.PathLike)) or _is_url(str(location))):
        raise UsageError(f"{location!r:.80} is not a place to save or load. Pass a path or a URL.")
    return str(location) if _is_url(str(location)) else os.fspath(location)


def _is_url(text: str) -> bool:
    return split_protocol(text)[0] is not None
