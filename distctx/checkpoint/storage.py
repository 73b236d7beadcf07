"""The `Storage` interface, and its implementation for a file system."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import re
import shutil
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from distctx._internal import terminal
from distctx._internal.threads import in_parallel

# The operations that checkpoints need from a disk or an object store.


T = TypeVar("T")
R = TypeVar("R")

#: A file's size and CRC-32.
Fingerprint = list[int]
#: The most bytes that one request carries, so that a slow request indicates a fault.
PIECE = 16 * 2**20
#: The password in a URL's "user:password@". It may itself have slashes and at signs.
PASSWORD = re.compile(r"(:/+[^:/@\s]*:)(\S+)(@)")


def without_passwords(text: str) -> str:
    """Replace the password of any URL in `text` with stars."""
    return PASSWORD.sub(r"\1***\3", text)


class Storage(ABC):
    """One directory. Names are relative to it, with "/" between their parts.

    A missing file raises `FileNotFoundError`, and storage that cannot be reached raises
    `ConnectionError`. One is never mistaken for the other.
    """

    #: How many bytes `fingerprint` reads at a time.
    _read_size = PIECE

    @abstractmethod
    def locate(self, name: str = "") -> str:
        """The path or URL of `name`, for a message."""

    @abstractmethod
    def names(self, folder: str = "") -> list[str]:
        """The names directly inside `folder`. A folder that does not exist yet has none."""

    @abstractmethod
    def size(self, name: str) -> int:
        """The file's length in bytes."""

    @abstractmethod
    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        """Read all of a small file, or a range of any file. The range must lie within the file."""

    @abstractmethod
    def write(
        self, name: str, produce: Callable[[BinaryIO], object], meanwhile: Callable[[], object]
    ) -> Fingerprint:
        """Write a file by calling `produce` with it. The file is durable when this returns.

        `meanwhile` is called once, if possible while the storage is busy.
        """

    @abstractmethod
    def create(self, name: str, data: bytes) -> None:
        """Write a small file durably, or raise `FileExistsError` if it exists."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Remove a file, if it exists."""

    @abstractmethod
    def copy(self, name: str, target: str) -> None:
        """Copy a file to `target`, replacing any file of that name."""

    def move(self, name: str, target: str) -> None:
        """Rename a file. At every moment, `target` is either the old file or the new one."""
        self.copy(name, target)
        self.remove(name)

    @abstractmethod
    def remove_if_empty(self, folder: str) -> None:
        """Remove a folder, unless something is left in it."""

    def is_own(self, name: str) -> bool:
        """False if `name` is a symbolic link, or lies behind one."""
        return True

    def map(self, read: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Return `read(item)` for each item. Each call is expected to make a few small requests."""
        return [read(item) for item in items]

    def fingerprint(self, name: str) -> Fingerprint:
        """Read an entire file, and return its size and checksum."""
        size, checksum, buffer = 0, 0, memoryview(bytearray(self._read_size))
        with self.open(name) as file:
            while count := file.readinto(buffer):  # type: ignore[attr-defined]
                size, checksum = size + count, zlib.crc32(buffer[:count], checksum)
        return [size, checksum]

    def fetch(self, name: str) -> tuple[BinaryIO, Fingerprint]:
        """Download a file once, and return it in memory together with its fingerprint."""
        copy = io.BytesIO()
        shutil.copyfileobj(self.open(name), copy, PIECE)
        data = copy.getvalue()  # which shares the memory
        return io.BytesIO(data), [len(data), zlib.crc32(data)]

    def open(self, name: str) -> BinaryIO:
        """Open a file for reading. Only the parts that are asked for are transferred."""
        return cast(BinaryIO, io.BufferedReader(_Ranges(self, name), 2**16))


class _Ranges(io.RawIOBase):
    """A read-only file that turns each read into a call of `Storage.read`."""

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


# Storage on a file system: a disk, a shared one, or a mounted bucket.


_WORTH_A_THREAD = 2**20


class LocalStorage(Storage):
    """The directory `root`, which is created at the first write."""

    _read_size = 2**20  # fits in the processor's cache

    def __init__(self, root: Path) -> None:
        self.root = root

    def locate(self, name: str = "") -> str:
        """The absolute path."""
        return str(self.root / name)

    def names(self, folder: str = "") -> list[str]:
        """See `Storage.names`. A dangling link is an error: its target is probably not mounted."""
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
        """Open a file and take its fingerprint. Reading it twice is cheap, since it is cached."""
        fingerprint = self.fingerprint(name)
        return self.open(name), fingerprint

    def write(
        self, name: str, produce: Callable[[BinaryIO], object], meanwhile: Callable[[], object]
    ) -> Fingerprint:
        """See `Storage.write`. Checksums overlap the writes, and `meanwhile` overlaps the sync."""
        path = self._with_folder(name)
        with path.open("wb") as file:
            counted = _Fingerprinting(file)
            produce(cast(BinaryIO, counted))
            file.flush()
            syncing = in_parallel(os.fsync, file.fileno())
            try:
                meanwhile()
            finally:
                syncing.result()
        _sync_directory(path.parent)
        return [counted.size, counted.checksum]

    def create(self, name: str, data: bytes) -> None:
        """See `Storage.create`."""
        path = self._with_folder(name)
        with path.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        for folder in {path.parent, self.root}:
            _sync_directory(folder)

    def remove(self, name: str) -> None:
        """See `Storage.remove`."""
        (self.root / name).unlink(missing_ok=True)

    def copy(self, name: str, target: str) -> None:
        """See `Storage.copy`. This makes a hard link, if the file system has those."""
        self.remove(target)
        try:
            os.link(self.root / name, self.root / target)
        except OSError:
            with self.open(name) as source:
                self.write(target, lambda file: shutil.copyfileobj(source, file), lambda: None)
        _sync_directory((self.root / target).parent)

    def move(self, name: str, target: str) -> None:
        """Rename a file durably.

        A mounted bucket cannot rename. It gets a copy, which it shows only once it is complete.
        """
        source, path = self.root / name, self._with_folder(target)
        try:
            source.replace(path)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            shutil.copyfile(source, path)
            source.unlink()
        _sync_directory(path.parent)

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


class _Fingerprinting:
    """A file that passes what is written on to `file`, and takes its fingerprint."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self.flush, self.tell = file, file.flush, file.tell
        self.size = self.checksum = 0

    def write(self, data: bytes | memoryview) -> int:
        if len(data) < _WORTH_A_THREAD:
            count, self.checksum = self._file.write(data), zlib.crc32(data, self.checksum)
        else:
            checksum = in_parallel(zlib.crc32, data, self.checksum)
            try:
                count = self._file.write(data)
            finally:
                self.checksum = checksum.result()  # `data` may be freed after this call
            self._start_writing_back(self.size, count)
        self.size += count
        terminal.note_transfer(count)
        return count

    def _start_writing_back(self, start: int, length: int) -> None:
        """Have the disk start writing now, while the rest is serialized, and not at the final sync.

        `posix_fadvise` does that without waiting. An early `fsync` would end a mounted bucket's
        upload.
        """
        with contextlib.suppress(OSError, AttributeError):  # macOS has no posix_fadvise
            os.posix_fadvise(self._file.fileno(), start, length, os.POSIX_FADV_DONTNEED)


def _sync_directory(path: Path) -> None:
    """Force a directory's entries to disk, so that a new file in it survives a power cut."""
    with contextlib.suppress(OSError):  # some file systems do not support this
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
