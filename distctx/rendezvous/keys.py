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
HOME_KEY = "~/.cache/distctx/key"
_TAG = 32


@attrs.frozen
class Key:
    """Signs and verifies values."""

    secret: bytes = attrs.field(repr=False)

    def derive(self, purpose: str) -> Key:
        """A key for one purpose, such as one meeting, from which this one cannot be worked out."""
        return Key(hmac.digest(self.secret, f"key {purpose}".encode(), "sha256"))

    def sign(self, name: str, value: bytes) -> bytes:
        """`value`, followed by a tag that holds only under this `name`."""
        return value + hmac.digest(self.secret, b"value %r %s" % (name, value), "sha256")

    @staticmethod
    def unverified(signed: bytes) -> bytes:
        """The value that somebody has signed. It is fit only to decide whom to refuse."""
        return signed[:-_TAG]

    def verified(self, name: str, signed: bytes) -> bytes | None:
        """The value that `sign` was given, or None if it did not make `signed`."""
        value = self.unverified(signed)
        return value if hmac.compare_digest(self.sign(name, value), signed) else None


def key_for(environ: Mapping[str, str], is_one_machine: bool) -> Key:
    """The job's key: the given one, or else a file that only this user can read.

    The first rank to need that file makes it. Several machines use the one in the home directory,
    which a cluster's nodes usually share.
    """
    if given := given_secret(environ):
        return Key(os.fsencode(given))
    # Not TMPDIR, which launchers set for each task. Another user may have taken the first place.
    folders = [Path(f"/tmp/distctx-{os.getuid()}")] if is_one_machine else []
    folders.append(Path(os.path.expanduser(HOME_KEY)).parent)
    for folder in filter(Path.is_absolute, folders):
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            found = folder.lstat()
            if stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid():
                if found.st_mode & 0o077:  # a home that is mounted read-only may have a key already
                    folder.chmod(0o700)
                if secret := _read_or_make(folder / "key"):
                    return Key(secret)
    raise LaunchError(
        f"the ranks need a key, and this user cannot keep a private one in "
        f"{' or '.join(map(str, folders))}. Set {SECRET} to the same random text on every rank."
    )


def given_secret(environ: Mapping[str, str]) -> str:
    """The user's secret, or an empty string."""
    return clean(environ.get(SECRET, ""))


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
