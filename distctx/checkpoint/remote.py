"""Storage behind a URL, through fsspec.

Several defaults of fsspec's file systems could lose work. Listings are cached, `exists` returns
false when the server is down, a file that is dropped half-written is published, and an upload to a
frozen server never ends. So this module turns caches off, never calls `exists`, commits each upload
explicitly, and gives up on any request that takes longer than a limit.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, TypeVar, cast

import fsspec

from distctx._internal.threads import call_abandonably, in_parallel
from distctx.checkpoint.storage import PASSWORD, PIECE, Fingerprint, Storage, without_passwords
from distctx.errors import CheckpointError

T = TypeVar("T")
R = TypeVar("R")

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# Errors which show that the store was reached, and has answered the request.
_ANSWERS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_MISUSE = (TypeError, ValueError, NotImplementedError, ImportError)
_FINAL = (errno.EINVAL, errno.ENOSPC, errno.EDQUOT, errno.ENOSYS)
_READS_AT_ONCE = 16
#: How many times the limit of an ordinary request a long one may take.
_LONG_REQUEST_LIMITS = 60
#: Hiding shorter parts of a password would garble a message, and protect nothing.
_SHORTEST_SECRET = 3


def _check_driver(url: str) -> None:
    """Raise `CheckpointError` unless fsspec knows the protocols in `url`, and has their drivers."""
    shown = without_passwords(url)
    for link in url.split("::"):
        protocol = link.partition("://")[0]
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            how = f"pip install 'distctx[{_EXTRAS[protocol]}]'" if protocol in _EXTRAS else error
            raise CheckpointError(f"{shown} needs a driver that is not installed: {how}") from None
        except ValueError:
            raise CheckpointError(
                f"fsspec knows no protocol {protocol!r}, as in {shown}."
            ) from None


class RemoteStorage(Storage):
    """The directory at a URL. It connects when it is first used.

    Args:
        url: Any URL that fsspec knows.
        options: Passed to fsspec's file system.
        limit: Returns the most seconds that one request may take.
        check: Called periodically during a request. It can end the wait by raising.
    """

    def __init__(
        self,
        url: str,
        options: Mapping[str, Any],
        limit: Callable[[], float],
        check: Callable[[], None],
    ) -> None:
        _check_driver(url)
        self._url, self._options, self._limit, self._check = url, options, limit, check
        self._shown = without_passwords(url)

    def locate(self, name: str = "") -> str:
        """The URL, without its password."""
        return f"{self._shown.rstrip('/')}/{name}" if name else self._shown

    def names(self, folder: str = "") -> list[str]:
        """See `Storage.names`."""
        return self._list(self._path(folder))

    def map(self, read: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """See `Storage.map`. Many items are read several at a time, since each mostly waits."""
        if len(items) <= _READS_AT_ONCE:
            return super().map(read, items)
        results = []
        for start in range(0, len(items), _READS_AT_ONCE):
            started = [in_parallel(read, item) for item in items[start : start + _READS_AT_ONCE]]
            results += [each.result() for each in started]
        return results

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
        self, name: str, produce: Callable[[BinaryIO], object], meanwhile: Callable[[], object]
    ) -> Fingerprint:
        """See `Storage.write`. The object appears only once it is complete."""
        meanwhile()
        # Closing `upload` drops whatever is still buffered after an error.
        with self._uploading(self._with_folder(name)) as send, _Upload(send) as upload:
            buffered = io.BufferedWriter(upload, PIECE // 2)
            produce(cast(BinaryIO, buffered))
            buffered.flush()
        return [upload.size, upload.checksum]

    def create(self, name: str, data: bytes) -> None:
        """See `Storage.create`. An existing object with the same content is not an error.

        A client repeats a request whose response was lost, and then finds its own object.
        """
        try:
            self._put_new(self._with_folder(name), data)
        except FileExistsError:
            if self.read(name) != data:
                raise

    def remove(self, name: str) -> None:
        """See `Storage.remove`."""
        with contextlib.suppress(FileNotFoundError):
            self._request(self._fs.rm_file, self._path(name))

    def copy(self, name: str, target: str) -> None:
        """See `Storage.copy`."""
        self._request(self._fs.cp_file, self._path(name), self._with_folder(target), is_long=True)

    def remove_if_empty(self, folder: str) -> None:
        """See `Storage.remove_if_empty`."""
        with contextlib.suppress(OSError):
            if self._has_folders:
                self._request(self._fs.rmdir, self._path(folder))

    def _list(self, path: str) -> list[str]:
        """List a folder.

        `ls` fails in the same way for an empty prefix and for a missing bucket, so `find` is used
        to tell them apart.
        """
        try:
            found = self._request(self._fs.ls, path, detail=False)
        except FileNotFoundError:
            try:
                self._request(self._fs.find, path)
            except FileNotFoundError:
                raise self._no_bucket() from None
            return []
        paths = (each.rstrip("/") for each in found)
        return [each.rpartition("/")[2] for each in paths if each != path]

    def _no_bucket(self) -> CheckpointError:
        return CheckpointError(f"the bucket of {self._shown} does not exist")

    def _put_new(self, path: str, data: bytes) -> None:
        self._request(self._fs.pipe_file, path, data, mode="create")

    @contextlib.contextmanager
    def _uploading(self, path: str) -> Iterator[Callable[[bytes], object]]:
        """Yield a function that sends the next bytes. The object appears if the body succeeds."""
        file = self._request(self._fs.open, path, "wb", block_size=PIECE, autocommit=False)
        try:
            yield functools.partial(self._request, file.write)
            self._request(file.close)
            self._request(file.commit, is_long=True)
        except BaseException as error:
            if not isinstance(error, ConnectionError):
                with contextlib.suppress(Exception):
                    self._request(file.discard)
            with contextlib.suppress(AttributeError):
                file.closed = True  # or its finalizer would go on uploading
            raise

    @functools.cached_property
    def _connection(self) -> tuple[Any, str]:
        options = {"skip_instance_cache": True, "use_listings_cache": False, **self._options}
        fs, root = self._request(fsspec.core.url_to_fs, self._url, **options)
        return fs, root.rstrip("/")

    @functools.cached_property
    def _root(self) -> str:
        """The directory's path. A doubled slash counts as one, unless objects exist under it."""
        given = self._connection[1]
        single = re.sub(r"(?<=[^:/])//+", "/", given)
        return given if given == single or self._list(given) else single

    @property
    def _fs(self) -> Any:
        return self._connection[0]

    @property
    def _has_folders(self) -> bool:
        """False for object stores, whose drivers are asynchronous and would create a bucket."""
        return not self._fs.async_impl

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}" if name else self._root

    def _with_folder(self, name: str) -> str:
        path = self._path(name)
        if self._has_folders:
            self._request(self._fs.makedirs, path.rpartition("/")[0], exist_ok=True)
        return path

    def _request(
        self, method: Callable[..., T], *args: Any, is_long: bool = False, **kwargs: Any
    ) -> T:
        """Call a method of the file system, and give up if it takes longer than the limit.

        A request that `is_long` can legitimately take minutes. It gets many times the limit, as
        long as the store keeps answering other requests in the meantime.
        """
        probed_at = 0.0

        def check(waited: float) -> None:
            nonlocal probed_at
            self._check()
            if waited > self._limit() * (_LONG_REQUEST_LIMITS if is_long else 1):
                raise ConnectionError(
                    f"{self._shown} has not answered for {waited:.0f} s. If it is only slow, raise "
                    "Timeouts(unreachable=...)"
                )
            if is_long and waited - probed_at > self._limit():
                self.names()
                probed_at = waited

        def ask() -> T:
            try:
                return method(*args, **kwargs)
            except Exception as error:
                raise self._explained(self._without_password(error)) from error.__cause__

        self._check()
        return call_abandonably(ask, check)

    def _explained(self, error: Exception) -> Exception:
        """Tell a refused login and an unreachable store from an answer to the request itself."""
        kind = type(error).__name__
        if _is_refusal(error):
            return CheckpointError(
                f"{self._shown} refuses the credentials, or there are none ({kind}: {error})"
            )
        if getattr(error, "errno", None) in _FINAL or isinstance(error, (*_ANSWERS, *_MISUSE)):
            return error
        return ConnectionError(f"{self._shown} cannot be reached ({kind}: {error})")

    def _without_password(self, error: Exception) -> Exception:
        """Hide the URL's password in a driver's error, which may quote all of it or a part."""
        found = PASSWORD.search(self._url)
        parts = [found[2], *re.split(r"[/@?#:]", found[2])] if found else []
        secrets = [re.escape(part) for part in parts if len(part) >= _SHORTEST_SECRET]
        if secrets:
            error.args = tuple(re.sub("|".join(secrets), "***", str(each)) for each in error.args)
            error.__cause__ = None
        return error


def _is_refusal(error: Exception) -> bool:
    """Whether the store has rejected the credentials. gcsfs has no exception class for that."""
    is_of_gcs = str(error).startswith("Forbidden:") or getattr(error, "code", None) == 401
    return is_of_gcs or isinstance(error, PermissionError) or "Credential" in type(error).__name__


class _Upload(io.RawIOBase):
    """A file that passes what is written to `send` in pieces, and takes its fingerprint."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self._send = send
        self.size = self.checksum = 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        piece = bytes(data[:PIECE])  # an abandoned request must not read freed memory
        self._send(piece)
        self.size, self.checksum = self.size + len(piece), zlib.crc32(piece, self.checksum)
        return len(piece)
