"""The manifest, whose presence commits a checkpoint. docs/format.md describes the format."""

from __future__ import annotations

import json
import os
import re
from pathlib import PurePosixPath

import attrs
from attrs import validators

from distctx.checkpoint.storage import Fingerprint

FORMAT = 1
MANIFEST = "manifest.json"
STATE = "state.pt"
SHARDS = "shards"
#: The run of every checkpoint that was written before manifests named one.
EARLIER_RUN = "earlier"
#: A job's name: its number within its run, and a random part. That of `EARLIER_RUN` is empty.
JOB = re.compile(r"([0-9]{8}-\w+)?")

_NUMBER = validators.instance_of(int)
_TEXT = validators.instance_of(str)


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
        pins: The names that it was given, each with a count. See `Run.pins`.
        nan: A tensor of a model that holds NaN, or a trained one that holds infinity, if any does.
        run: The run that it belongs to.
        job: The job that saved it. Within a run, a later job's name sorts after an earlier one's.
        order: Its place among that job's saves.
        superseded: Whether a later job of the run had committed before it was.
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
    nan: str | None = attrs.field(default=None, validator=validators.optional(_TEXT))
    run: str = attrs.field(default=EARLIER_RUN, validator=_TEXT)
    job: str = attrs.field(default="", validator=validators.matches_re(JOB))
    order: int = attrs.field(default=0, validator=_NUMBER)
    superseded: bool = attrs.field(default=False, validator=validators.instance_of(bool))

    @property
    def shard_files(self) -> list[str]:
        """The names of the files that hold sharded tensors, and of their index."""
        return sorted(name for name in self.files if name.startswith(f"{SHARDS}/"))

    def encode(self) -> bytes:
        """The file's content."""
        return json.dumps({"format": FORMAT, **attrs.asdict(self)}, indent=1).encode()

    @classmethod
    def decode(cls, data: bytes, step: int | None) -> Manifest:
        """The inverse of `encode`. `step` is the one in the folder's name, if that has one."""
        try:
            fields = json.loads(data)
            if fields["format"] > FORMAT:
                raise NewerFormat(fields["format"])
            manifest = cls(
                **{name: fields[name] for name in fields.keys() & attrs.fields_dict(cls)}
            )
            names = manifest.files
            escapes = any(os.path.isabs(n) or ".." in PurePosixPath(n).parts for n in names)
            if step not in (None, manifest.step) or STATE not in names or escapes:
                raise ValueError("it describes another checkpoint")
        except (ValueError, LookupError, TypeError) as error:
            raise Damaged(f"{MANIFEST} cannot be read ({error!s:.200})") from None
        return manifest
