"""Storage on S3.

S3 has a subclass of its own, because s3fs uploads the parts of a file one at a time, and its
listings drop a leading slash.
"""

from __future__ import annotations

import contextlib
import errno
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import attrs

from distctx._internal.threads import in_parallel
from distctx.checkpoint.remote import RemoteStorage
from distctx.checkpoint.storage import PIECE

_PARTS_AT_ONCE = 4
# An object may have 10,000 parts, and its size is not known beforehand. Some stores want equal
# parts, so they grow only towards the end: by then to 4 GiB, for an object of 2 TiB.
_EQUAL_PARTS, _PARTS_OF_EACH_LARGER_SIZE = 8000, 250


def part_size(index: int) -> int:
    """The size in bytes of an object's part number `index`, counted from 0."""
    doublings = (index - _EQUAL_PARTS) // _PARTS_OF_EACH_LARGER_SIZE + 1
    return PIECE << max(doublings, 0)


class S3Storage(RemoteStorage):
    """The directory at an s3:// URL. Requests go through s3fs, and so have the user's options."""

    def _list(self, path: str) -> list[str]:
        bucket, _, key = path.partition("/")
        prefix, names = f"{key}/" if key else "", []
        query = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/", **self._fs.req_kw}
        while True:
            try:
                page = self._request(self._fs.call_s3, "list_objects_v2", **query)
            except FileNotFoundError:
                raise self._no_bucket() from None
            keys = [each["Key"] for each in page.get("Contents", ())]
            keys += [each["Prefix"] for each in page.get("CommonPrefixes", ())]
            names += [each.removeprefix(prefix).rstrip("/") for each in keys]
            if not page.get("IsTruncated"):
                return list(filter(None, names))
            query["ContinuationToken"] = page["NextContinuationToken"]

    def _put_new(self, path: str, data: bytes) -> None:
        """If the store has no conditional PUT, check first. Two jobs could then both succeed."""
        try:
            super()._put_new(path, data)
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            with contextlib.suppress(FileNotFoundError):
                self._request(self._fs.cat_file, path)
                raise FileExistsError(path) from None
            self._request(self._fs.pipe_file, path, data)

    @contextlib.contextmanager
    def _uploading(self, path: str) -> Iterator[Callable[[bytes], object]]:
        bucket, _, key = path.partition("/")

        def call(method: str, **arguments: Any) -> Any:
            is_long = method == "complete_multipart_upload" or "PartNumber" in arguments
            return self._request(
                self._fs.call_s3, method, is_long=is_long, Bucket=bucket, Key=key, **arguments
            )

        upload = _MultipartUpload(call)
        try:
            yield upload.send
            upload.complete()
        except BaseException as error:
            if upload.id and not isinstance(error, ConnectionError):
                with contextlib.suppress(Exception):
                    call("abort_multipart_upload", UploadId=upload.id)
            raise


@attrs.define
class _MultipartUpload:
    """The upload of one S3 object, with several parts in flight. A small object takes one request.

    Args:
        call: Makes a request about the object, given the method's name and further arguments.

    Attributes:
        id: The store's name for the upload, once the first part has been sent.
    """

    _call: Callable[..., Any]
    _unsent: bytearray = attrs.Factory(bytearray)
    _parts: list[Future[Any]] = attrs.Factory(list)
    id: str | None = None

    def send(self, data: bytes) -> None:
        """Add bytes to the object. This blocks while too many parts are in flight."""
        self._unsent += data
        while len(self._unsent) > (size := part_size(len(self._parts))):
            self._send_part(size)

    def complete(self) -> None:
        """Send the remaining bytes, and make the object appear."""
        if self.id is None:
            self._call("put_object", Body=bytes(self._unsent))
            return
        self._send_part(len(self._unsent))
        parts = [
            {"PartNumber": number, "ETag": part.result()["ETag"]}
            for number, part in enumerate(self._parts, 1)
        ]
        self._call("complete_multipart_upload", UploadId=self.id, MultipartUpload={"Parts": parts})

    def _send_part(self, size: int) -> None:
        self.id = self.id or self._call("create_multipart_upload")["UploadId"]
        if len(self._parts) >= _PARTS_AT_ONCE:
            self._parts[-_PARTS_AT_ONCE].result()
        part = {"PartNumber": len(self._parts) + 1, "Body": bytes(memoryview(self._unsent)[:size])}
        del self._unsent[:size]
        self._parts.append(in_parallel(self._call, "upload_part", UploadId=self.id, **part))
