"""The manifest, whose presence commits a checkpoint. docs/format.md describes the format."""

from __future__ import annotations

import json
import os
from pathlib import PurePosixPath

import attrs
from attrs import validators

from distctx.checkpoint.storage import Fingerprint

FORMAT = 1
MANIFEST = "manifest.json"
STATE = "state.pt"
SHARDS = "shards"

_NUMBER = validators.instance_of(int)


class Damaged(Exception):
    """A checkpoint is not as its manifest says, or has none."""


class NewerFormat(Exception):
    """A later distctx wrote the checkpoint. The argument is the number of its format."""


@attrs.frozen
class Manifest:
    """What one checkpoint consists of.

    Attributes:
        step: Its step.
        world_size: The number of ranks that saved it.
        pinned: Whether it is never pruned.
        files: The fingerprint of each of its other files.
        pins: The names that it took when it was saved. Each has a count, and belongs to the
            checkpoint with the highest, so that moving a name is part of the commit.
        nan: A parameter that holds NaN, if any does.
    """

    step: int = attrs.field(validator=_NUMBER)
    world_size: int = attrs.field(validator=_NUMBER)
    pinned: bool = attrs.field(validator=validators.instance_of(bool))
    files: dict[str, Fingerprint] = attrs.field(
        validator=validators.deep_mapping(
            validators.instance_of(str),
            validators.deep_iterable(_NUMBER, validators.min_len(2)),
            validators.instance_of(dict),
        )
    )
    pins: dict[str, int] = attrs.field(
        factory=dict,
        validator=validators.deep_mapping(
            validators.instance_of(str), _NUMBER, validators.instance_of(dict)
        ),
    )
    nan: str | None = None

    @property
    def shard_files(self) -> list[str]:
        """The names of the files that hold sharded tensors, and of their index."""
        return sorted(name for name in self.files if name.startswith(f"{SHARDS}/"))

    def encode(self) -> bytes:
        """The file's content."""
        return json.dumps({"format": FORMAT, **attrs.asdict(self)}, indent=1).encode()

    @classmethod
    def decode(cls, data: bytes, step: int) -> Manifest:
        """The inverse of `encode`, for the folder of `step`."""
        try:
            fields = json.loads(data)
            if fields["format"] > FORMAT:
                raise NewerFormat(fields["format"])
            manifest = cls(
                **{name: fields[name] for name in fields.keys() & attrs.fields_dict(cls)}
            )
            names = manifest.files
            escapes = any(os.path.isabs(n) or ".." in PurePosixPath(n).parts for n in names)
            if manifest.step != step or STATE not in names or escapes:
                raise ValueError("it describes another checkpoint")
        except (ValueError, LookupError, TypeError) as error:
            raise Damaged(f"{MANIFEST} cannot be read ({error!s:.200})") from None
        return manifest
