"""Storage on a file system: a disk, a shared one, or a mounted bucket."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from distctx.checkpoint.storage import Fingerprint, Storage


class LocalStorage(Storage):
    """The directory `root`, which is made at the first write."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def locate(self, name: str = "") -> str:
        """The absolute path."""
        return str(self.root / name)

    def names(self, folder: str = "") -> list[str]:
        """A dangling link is no empty directory: what it leads to is probably not mounted."""
        path = self.root / folder
        try:
            return os.listdir(path)
        except FileNotFoundError:
            for link in (path, *path.parents):
                if link.is_symlink() and not link.exists():
                    problem = f"{link} is a link to {os.readlink(link)}, which does not exist"
                    raise OSError(errno.ENOLINK, problem) from None
            return []

    def size(self, name: str) -> int:
        """See `Storage.size`."""
        return (self.root / name).stat().st_size

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        """See `Storage.read`."""
        with self.open(name) as file:
            file.seek(start)
            return file.read(-1 if length is None else length)

    def open(self, name: str) -> BinaryIO:
        """See `Storage.open`."""
        return (self.root / name).open("rb")

    def fetch(self, name: str) -> tuple[BinaryIO, Fingerprint]:
        """The file is read twice, which is cheap since the system caches it."""
        fingerprint = self.fingerprint(name)
        return self.open(name), fingerprint

    def fingerprint(self, name: str, copy_to: BinaryIO | None = None) -> Fingerprint:
        """In pieces that fit the processor's cache."""
        size, checksum, buffer = 0, 0, memoryview(bytearray(2**20))
        with (self.root / name).open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                size, checksum = size + count, zlib.crc32(buffer[:count], checksum)
                if copy_to:
                    copy_to.write(buffer[:count])
        return [size, checksum]

    def write(
        self, name: str, produce: Callable[[BinaryIO], object], meanwhile: Callable[[], None]
    ) -> Fingerprint:
        """The checksum is taken while the file is forced to disk, which hides its cost."""
        path = self._with_folder(name)
        with path.open("wb") as file:
            produce(file)
        errors: list[OSError] = []

        def force_to_disk() -> None:
            try:
                with path.open("rb") as written:
                    os.fsync(written.fileno())
                sync_directory(path.parent)
            except OSError as error:
                errors.append(error)

        forcing = threading.Thread(target=force_to_disk, name="distctx-fsync", daemon=True)
        forcing.start()
        try:
            meanwhile()
            fingerprint = self.fingerprint(name)
        finally:
            forcing.join()
        if errors:
            raise errors[0]
        return fingerprint

    def create(self, name: str, data: bytes) -> None:
        """See `Storage.create`."""
        path = self._with_folder(name)
        with path.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        for folder in {path.parent, self.root}:
            sync_directory(folder)

    def remove(self, name: str) -> None:
        """See `Storage.remove`."""
        (self.root / name).unlink(missing_ok=True)

    def remove_if_empty(self, folder: str) -> None:
        """See `Storage.remove_if_empty`."""
        with contextlib.suppress(OSError):
            (self.root / folder).rmdir()

    def is_own(self, name: str) -> bool:
        """See `Storage.is_own`."""
        return os.path.realpath(self.root / name) == os.path.join(os.path.realpath(self.root), name)

    def _with_folder(self, name: str) -> Path:
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path


def sync_directory(path: Path) -> None:
    """Force a directory's entries to disk, so that a new file in it survives a power cut."""
    with contextlib.suppress(OSError):  # some file systems refuse, having no need of it
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
