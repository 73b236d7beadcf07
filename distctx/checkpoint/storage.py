"""The little that checkpoints ask of a disk or an object store."""

from __future__ import annotations

import io
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, TypeVar, cast

T = TypeVar("T")
R = TypeVar("R")

#: A file's size and CRC-32.
Fingerprint = list[int]
#: The most that one request carries, so that a request that takes long means a fault.
PIECE = 16 * 2**20
#: The password in a URL's "user:password@". It may itself have slashes and at signs.
PASSWORD = re.compile(r"(:/+[^:/@\s]*:)(\S+)(@)")


def without_passwords(text: str) -> str:
    """`text` with stars in place of the password of any URL in it."""
    return PASSWORD.sub(r"\1***\3", text)


class Storage(ABC):
    """One directory. Names are relative to it, with "/" between their parts.

    A file that is absent gives `FileNotFoundError`, and storage that cannot be reached gives
    `ConnectionError`. Neither is ever taken for the other.
    """

    @abstractmethod
    def locate(self, name: str = "") -> str:
        """The path or URL of `name`, for a message."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """What is directly in `folder`, which is nothing if it has not been made yet."""

    @abstractmethod
    def size(self, name: str) -> int:
        """The file's length in bytes."""

    @abstractmethod
    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        """All of a small file, or a range that lies within any file."""

    @abstractmethod
    def write(
        self, name: str, produce: Callable[[BinaryIO], object], meanwhile: Callable[[], None]
    ) -> Fingerprint:
        """Make a file of what `produce` writes. It is durable when this returns.

        `meanwhile` is work that can be done while the storage is busy.
        """

    @abstractmethod
    def create(self, name: str, data: bytes) -> None:
        """Make a small, durable file. One that exists gives `FileExistsError`."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file, if it is there."""

    @abstractmethod
    def move(self, name: str, target: str) -> None:
        """Give a file another name, in place of any that has it. A store may have to copy it."""

    @abstractmethod
    def remove_if_empty(self, folder: str) -> None:
        """Remove a folder, unless something is left in it."""

    def is_own(self, name: str) -> bool:
        """False if `name` is, or lies behind, a link to somewhere else."""
        return True

    def map(self, read: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """`read(item)` for each item, where each takes a few small requests."""
        return [read(item) for item in items]

    def fingerprint(self, name: str, copy_to: BinaryIO | None = None) -> Fingerprint:
        """Read a whole file, and pass it on to `copy_to` if that is given."""
        size, checksum = self.size(name), 0
        for start in range(0, size, PIECE):
            data = self.read(name, start, min(PIECE, size - start))
            checksum = zlib.crc32(data, checksum)
            if copy_to:
                copy_to.write(data)
        return [size, checksum]

    def fetch(self, name: str) -> tuple[BinaryIO, Fingerprint]:
        """A file that is about to be read whole, and its fingerprint, in one transfer."""
        copy = io.BytesIO()
        fingerprint = self.fingerprint(name, copy)
        copy.seek(0)
        return copy, fingerprint

    def open(self, name: str) -> BinaryIO:
        """A file of which only what is asked for is read."""
        return cast(BinaryIO, io.BufferedReader(_Ranges(self, name), 2**16))


class _Ranges(io.RawIOBase):
    """A file whose every read is one of `Storage.read`."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage, self._name = storage, name
        self._size, self._position = storage.size(name), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = max(min(len(buffer), self._size - self._position, PIECE), 0)
        if length:
            buffer[:length] = self._storage.read(self._name, self._position, length)
        self._position += length
        return length
