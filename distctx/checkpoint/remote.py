"""Storage behind a URL, through fsspec.

Its file systems have habits that would lose work. Listings are cached; `exists` is false when the
server is down; a file that is dropped half-written is published; and an upload to a frozen server
never ends. So this turns caches off, never asks whether something exists, commits each upload
itself, and gives up any request that takes longer than a limit.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import zlib
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO, TypeVar, cast

from distctx._internal.abandonable import call_abandonably
from distctx.checkpoint.storage import PIECE, Fingerprint, Storage
from distctx.errors import CheckpointError

T = TypeVar("T")

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# The store was reached, and had something to say about the request itself.
_ANSWERS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_MISUSE = (TypeError, ValueError, NotImplementedError, ImportError)


def _check_driver(url: str) -> None:
    """Raise `CheckpointError` unless fsspec has all that it needs for `url`."""
    import fsspec

    for link in url.split("::"):
        protocol = link.partition("://")[0]
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            how = f"pip install 'distctx[{_EXTRAS[protocol]}]'" if protocol in _EXTRAS else error
            raise CheckpointError(f"{url} needs a driver that is not installed: {how}") from None
        except ValueError:
            raise CheckpointError(f"fsspec knows no protocol {protocol!r}, as in {url}.") from None


class RemoteStorage(Storage):
    """The directory at a URL. It connects at its first use.

    Args:
        url: Any that fsspec knows.
        options: Passed to the file system.
        limit: Gives the most seconds that one request may take.
        check: Called now and then during a request. It ends the wait by raising.
    """

    finishes_abandoned_writes = True

    def __init__(
        self,
        url: str,
        options: Mapping[str, Any],
        limit: Callable[[], float],
        check: Callable[[], None],
    ) -> None:
        _check_driver(url)
        self._url, self._options, self._limit, self._check = url, options, limit, check

    def locate(self, name: str = "") -> str:
        """The URL."""
        return f"{self._url.rstrip('/')}/{name}" if name else self._url

    def names(self, folder: str = "") -> list[str]:
        """`ls` fails alike for a prefix with no objects and for a bucket that does not exist."""
        path = self._path(folder)
        try:
            found = self._request(self._fs.ls, path, detail=False)
        except FileNotFoundError:
            try:
                self._request(self._fs.find, path)
            except FileNotFoundError:
                raise CheckpointError(f"the bucket of {self._url} does not exist") from None
            return []
        paths = (each.rstrip("/") for each in found)
        return [each.rpartition("/")[2] for each in paths if each != path]

    def size(self, name: str) -> int:
        """See `Storage.size`."""
        return int(self._request(self._fs.info, self._path(name))["size"])

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        """See `Storage.read`."""
        read = functools.partial(self._request, self._fs.cat_file, self._path(name))
        if length is None:
            return bytes(read())
        end = start + length
        return b"".join(read(start=at, end=min(at + PIECE, end)) for at in range(start, end, PIECE))

    def write(
        self, name: str, produce: Callable[[BinaryIO], object], meanwhile: Callable[[], None]
    ) -> Fingerprint:
        """The object appears only once all of it is there."""
        meanwhile()
        path = self._with_folder(name)
        file = self._request(self._fs.open, path, "wb", block_size=PIECE, autocommit=False)
        upload = _Upload(functools.partial(self._request, file.write))
        buffered = io.BufferedWriter(upload, PIECE // 2)
        try:
            produce(cast(BinaryIO, buffered))
            buffered.flush()
            self._request(file.close)
            self._request(file.commit)
        except BaseException as error:
            upload.close()  # so that what is buffered is dropped
            if not isinstance(error, ConnectionError):
                with contextlib.suppress(Exception):
                    self._request(file.discard)
            with contextlib.suppress(AttributeError):
                file.closed = True  # or its finalizer would go on uploading
            raise
        return [upload.size, upload.checksum]

    def create(self, name: str, data: bytes) -> None:
        """A client repeats a request whose answer was lost, and then meets its own object."""
        try:
            self._request(self._fs.pipe_file, self._with_folder(name), data, mode="create")
        except FileExistsError:
            if self.read(name) != data:
                raise

    def remove(self, name: str) -> None:
        """See `Storage.remove`."""
        with contextlib.suppress(FileNotFoundError):
            self._request(self._fs.rm_file, self._path(name))

    def remove_if_empty(self, folder: str) -> None:
        """See `Storage.remove_if_empty`."""
        with contextlib.suppress(OSError):
            if self._has_folders:
                self._request(self._fs.rmdir, self._path(folder))

    @functools.cached_property
    def _connection(self) -> tuple[Any, str]:
        import fsspec

        options = {"skip_instance_cache": True, "use_listings_cache": False, **self._options}
        fs, root = self._request(fsspec.core.url_to_fs, self._url, **options)
        return fs, root.rstrip("/")

    @property
    def _fs(self) -> Any:
        return self._connection[0]

    @property
    def _has_folders(self) -> bool:
        """Object stores, whose drivers are the asynchronous ones, would make a bucket instead."""
        return not self._fs.async_impl

    def _path(self, name: str) -> str:
        return f"{self._connection[1]}/{name}" if name else self._connection[1]

    def _with_folder(self, name: str) -> str:
        path = self._path(name)
        if self._has_folders:
            self._request(self._fs.makedirs, path.rpartition("/")[0], exist_ok=True)
        return path

    def _request(self, method: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        def check(waited: float) -> None:
            self._check()
            if waited > self._limit():
                raise ConnectionError(
                    f"{self._url} has not answered for {waited:.0f} s. If it is only slow, raise "
                    "Timeouts(unreachable=...)"
                )

        def ask() -> T:
            try:
                return method(*args, **kwargs)
            except Exception as error:
                raise self._explained(error) from error.__cause__

        self._check()
        return call_abandonably(ask, check)

    def _explained(self, error: Exception) -> Exception:
        kind = type(error).__name__
        if isinstance(error, PermissionError) or "Credential" in kind:
            return CheckpointError(
                f"{self._url} refuses the credentials, or there are none ({kind}: {error})"
            )
        is_final = getattr(error, "errno", None) in (errno.EINVAL, errno.ENOSPC, errno.EDQUOT)
        if is_final or isinstance(error, (*_ANSWERS, *_MISUSE)):
            return error
        return ConnectionError(f"{self._url} cannot be reached ({kind}: {error})")


class _Upload(io.RawIOBase):
    """Passes what is written on to `send`, a piece at a time, and takes its fingerprint."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self._send = send
        self.size = self.checksum = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        piece = bytes(data[:PIECE])  # a request that is given up must not read freed memory
        self._send(piece)
        self.size, self.checksum = self.size + len(piece), zlib.crc32(piece, self.checksum)
        return len(piece)
