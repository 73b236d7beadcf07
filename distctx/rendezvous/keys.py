"""The key with which the ranks of a job authenticate each other. This must not import torch.

Anyone who can reach the store can read and write it, and the ranks unpickle what they later send
each other. So every value that a rank acts on carries an HMAC, and the key never enters the store.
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
        """Derive a key for one purpose, such as one rendezvous. It does not reveal this key."""
        return Key(hmac.digest(self.secret, f"key {purpose}".encode(), "sha256"))

    def sign(self, name: str, value: bytes) -> bytes:
        """Return `value` followed by a tag, which is valid only under this `name`."""
        return value + hmac.digest(self.secret, b"value %r %s" % (name, value), "sha256")

    @staticmethod
    def unverified(signed: bytes) -> bytes:
        """Strip the tag without checking it. Use the result only to decide whom to refuse."""
        return signed[:-_TAG]

    def verified(self, name: str, signed: bytes) -> bytes | None:
        """Return the value in `signed`, or None if its tag is not valid for this key and `name`."""
        value = self.unverified(signed)
        return value if hmac.compare_digest(self.sign(name, value), signed) else None


def key_for(environ: Mapping[str, str], is_one_machine: bool) -> Key:
    """Return the job's key: DISTCTX_SECRET, or else a file that only this user can read.

    The first rank that needs the file creates it. A job on several machines uses the file in the
    home directory, which the nodes of a cluster usually share.
    """
    if given := given_secret(environ):
        return Key(os.fsencode(given))
    # TMPDIR will not do, since launchers set it for each task. If another user owns the folder in
    # /tmp, the home directory is used.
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
        "the ranks need a key to authenticate each other, but this user cannot keep a private key "
        f"file in {' or '.join(map(str, folders))}. Set {SECRET} to the same random text on every "
        "rank."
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
