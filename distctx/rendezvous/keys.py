"""The key by which the ranks of a job know each other. This module must not load torch.

Anyone who reaches the store can read and write it, and what ranks later send each other is
unpickled. So every value that a rank acts on carries an HMAC, and the key never enters the store.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import secrets
import stat
from collections.abc import Mapping
from pathlib import Path

import attrs

from distctx.errors import LaunchError
from distctx.launch.resolver import clean

SECRET = "DISTCTX_SECRET"
_TAG = 32


@attrs.frozen
class Key:
    """Signs and verifies values. With an empty secret anybody can do both."""

    secret: bytes = attrs.field(repr=False)

    def derive(self, purpose: str) -> Key:
        """A key for one purpose, such as one meeting, from which this one cannot be worked out."""
        return Key(hmac.digest(self.secret, f"key {purpose}".encode(), "sha256"))

    def sign(self, name: str, value: bytes) -> bytes:
        """`value`, followed by a tag that holds only under this `name`."""
        return value + hmac.digest(self.secret, b"value %r %s" % (name, value), "sha256")

    def verified(self, name: str, signed: bytes) -> bytes | None:
        """The value that `sign` was given, or None if it did not make `signed`."""
        value = signed[:-_TAG]
        return value if hmac.compare_digest(self.sign(name, value), signed) else None


def key_for(environ: Mapping[str, str], is_one_machine: bool) -> Key:
    """The job's key. Several machines have none unless the user gives it."""
    if given := clean(environ.get(SECRET, "")):
        return Key(os.fsencode(given))
    return _key_of_this_user() if is_one_machine else Key(b"")


def _key_of_this_user() -> Key:
    """A key in a file that only this user can read, which the first rank to need it makes."""
    # Not TMPDIR, which launchers set for each task. Another user may have taken the first place.
    folders = (Path(f"/tmp/distctx-{os.getuid()}"), Path(os.path.expanduser("~/.cache/distctx")))
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            found = folder.lstat()
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid():
                folder.chmod(0o700)
                return Key(_read_or_make(folder / "key"))
    raise LaunchError(
        f"the ranks need a key, and neither {folders[0]} nor {folders[1]} is a private folder that "
        f"this user can write to. Set {SECRET} to the same random text on every rank."
    )


def _read_or_make(path: Path) -> bytes:
    if not path.exists():
        draft = path.with_name(f"key.{secrets.token_hex(8)}")
        try:
            draft.touch(0o600)
            draft.write_bytes(secrets.token_bytes(32))
            with contextlib.suppress(FileExistsError):  # another rank was quicker
                os.link(draft, path)
        finally:
            draft.unlink(missing_ok=True)
    if path.stat().st_uid != os.getuid():
        raise PermissionError(path)
    return path.read_bytes()
