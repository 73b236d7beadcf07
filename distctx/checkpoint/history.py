"""The manifests in a directory of checkpoints, and the history of runs that they describe."""

from __future__ import annotations

import collections
import json
import math
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import attrs
from attrs import validators

from distctx.checkpoint.storage import Fingerprint
from distctx.errors import CheckpointError

# The manifest, whose presence commits a checkpoint. docs/format.md describes the format.


FORMAT = 2
MANIFEST = "manifest.json"
STATE = "state.pt"
SHARDS = "shards"
#: The run of every checkpoint that was written before manifests named one.
EARLIER_RUN = "earlier"
#: A job's name: its number within its run, and a random part. That of `EARLIER_RUN` is empty.
JOB = re.compile(r"([0-9]{8}-\w+)?")

_NUMBER = validators.instance_of(int)
_TEXT = validators.instance_of(str)
_COUNTS = validators.deep_mapping(_TEXT, _NUMBER, validators.instance_of(dict))
_NUMBERS = validators.deep_iterable(validators.instance_of((int, float)))


class Damaged(Exception):
    """A checkpoint's files do not match its manifest, or it has no readable manifest."""


class NewerFormat(CheckpointError):
    """A later release of distctx wrote the checkpoint, in a format that this one cannot read."""


@attrs.frozen
class Manifest:
    """The description of one checkpoint.

    Attributes:
        step: The step that was saved.
        world_size: The number of ranks that saved it.
        pinned: Whether it is never pruned.
        files: The size and checksum of each of its other files.
        pins: The names that it was pinned under, each with a count. See `Run.pins`.
        nan: The name of a model's tensor that holds NaN, or of a trained one that holds infinity,
            if there is any.
        run: The run that it belongs to.
        job: The job that saved it. Within a run, a later job's name sorts after an earlier job's.
        order: Its position among that job's saves.
        superseded: Whether a later job of the run had already committed when this was committed.
        line: Its ancestry: for each job whose work it continues, the `order` of that job's last
            such commit. It is None in format 1, where every job with a lower name counts.
        rivals: The same for commits that were in the directory, but are not its ancestors. See
            `Run`.
        beside: The jobs that had an unfinished save in the directory when this was committed. Those
            jobs used this very copy of the directory, so their names say which of them came later.
        seal: A text that is also written into its files, to tell them from another checkpoint's.
        pace: What `Checkpoints.due` has measured so far. See `SaveInterval.state`.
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
    pins: dict[str, int] = attrs.field(factory=dict, validator=_COUNTS)
    nan: str | None = attrs.field(default=None, validator=validators.optional(_TEXT))
    run: str = attrs.field(default=EARLIER_RUN, validator=_TEXT)
    job: str = attrs.field(default="", validator=validators.matches_re(JOB))
    order: int = attrs.field(default=0, validator=_NUMBER)
    superseded: bool = attrs.field(default=False, validator=validators.instance_of(bool))
    line: dict[str, int] | None = attrs.field(default=None, validator=validators.optional(_COUNTS))
    rivals: dict[str, int] = attrs.field(factory=dict, validator=_COUNTS)
    beside: list[str] = attrs.field(factory=list, validator=validators.deep_iterable(_TEXT))
    seal: str = attrs.field(default="", validator=_TEXT)
    pace: list[float] = attrs.field(factory=list, validator=_NUMBERS)

    def follows(self, other: Manifest) -> bool:
        """Whether this checkpoint is `other`, or continues from it."""
        have_met = self.job in (other.job, *other.beside) or other.job in self.beside
        if self.line is None or (have_met and self.job >= other.job):
            return (other.job, other.order) <= (self.job, self.order)
        return other.order <= self.line.get(other.job, -1)

    def knows(self, other: Manifest) -> bool:
        """Whether `other` had been in the directory by the time that this was committed."""
        return self.follows(other) or other.order <= self.rivals.get(other.job, -1)

    @property
    def shard_files(self) -> list[str]:
        """The names of the files that hold sharded tensors, and of their indexes."""
        return sorted(name for name in self.files if name.startswith(f"{SHARDS}/"))

    def encode(self) -> bytes:
        """The content of the manifest's file."""
        return json.dumps({"format": FORMAT, **attrs.asdict(self)}, indent=1).encode()

    @classmethod
    def decode(cls, data: bytes, step: int | None) -> Manifest:
        """The inverse of `encode`. `step` is the one in the folder's name, if that has one."""
        try:
            fields = json.loads(data)
            if fields["format"] > FORMAT:
                raise NewerFormat(
                    f"the checkpoint of step {fields.get('step', step)} has format "
                    f"{fields['format']}, and this distctx reads up to {FORMAT}. Upgrade distctx"
                )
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


# Interpreting a directory's checkpoints: which is a run's latest, which holds a pin, and which may
# be pruned. Nothing here reads or writes.
#
# A *job* is whatever saves between one `restore` and the next. A *run* is one job together with
# those that resume from it. Steps cannot order a run, because a rollback goes back to a lower step.
# Clocks cannot either, because hosts disagree. So each job takes a number above those of the run's
# earlier jobs, and counts its own saves. Those numbers cannot be compared between two copies of a
# directory that were both trained on and then merged. So each commit also records which other
# commits it continues from.


_FOLDER = re.compile(r"step-([0-9]{8,})(?:\.([0-9]+))?")


@attrs.frozen(order=True)
class Entry:
    """Identifies one checkpoint's folder within a directory."""

    step: int
    #: Each save has a folder of its own, so saving a step again takes a higher version.
    version: int = 0

    @classmethod
    def named(cls, name: str) -> Entry | None:
        """The entry for a folder's name, or None if that is not the name of a checkpoint."""
        found = _FOLDER.fullmatch(name)
        entry = cls(int(found[1]), int(found[2] or 0)) if found else None
        return entry if entry and entry.name == name else None

    @property
    def name(self) -> str:
        """The folder's name, which is empty for `ITSELF`."""
        if self == ITSELF:
            return ""
        return f"step-{self.step:08d}" + (f".{self.version}" if self.version else "")

    def file(self, name: str) -> str:
        """The path of one of the checkpoint's files, relative to the directory."""
        return f"{self.name}/{name}".removeprefix("/")


#: The entry of a directory that is itself one checkpoint's folder.
ITSELF = Entry(-1)


class Owner(NamedTuple):
    """The job that is writing or removing a folder, and its run."""

    run: str
    job: str


class Run:
    """One run's checkpoints.

    Attributes:
        commits: Their manifests, the latest commit first. Whatever a job committed after it was
            superseded comes near the end, and the rivals come last.
        rivals: The checkpoints that the latest commit does not continue from, because they were
            made in another copy of the directory. When a run has branched in that way, the branch
            that has reached the highest step counts as the run. The others are never pruned.
    """

    def __init__(self, commits: Mapping[Entry, Manifest]) -> None:
        def recency(entry: Entry) -> tuple[object, ...]:
            manifest = commits[entry]
            return not manifest.superseded, manifest.job, manifest.order, entry

        ordered = sorted(commits, key=recency, reverse=True)
        standing = [entry for entry in ordered if not commits[entry].superseded]
        last = _last_of([commits[entry] for entry in standing])
        self.rivals = {entry for entry in standing if last and not last.follows(commits[entry])}
        self.commits = {e: commits[e] for e in sorted(ordered, key=self.rivals.__contains__)}

    def continued_by(self, previous: Manifest | None) -> tuple[dict[str, int], dict[str, int]]:
        """The `line` and the `rivals` of a job's next commit, given its previous commit, if any."""
        line: dict[str, int] = {}
        rivals: dict[str, int] = {}
        standing = [(m, e not in self.rivals) for e, m in self.commits.items() if not m.superseded]
        if previous:
            standing = [(previous, True), *((m, previous.follows(m)) for m, _ in standing)]
        for manifest, is_on_line in standing:
            own = {**(manifest.line or {}), manifest.job: manifest.order}
            _raise_to(line if is_on_line else rivals, own)
            _raise_to(rivals, manifest.rivals)
        return line, {job: order for job, order in rivals.items() if order > line.get(job, -1)}

    def best_first(self) -> list[Entry]:
        """The order in which a restore tries the checkpoints, and in which pruning keeps them.

        It is the order of `commits`, except that steps which a rollback has undone come last. The
        callers deal with checkpoints that have NaN.
        """
        current: list[Entry] = []
        undone: list[Entry] = []
        lowest = math.inf
        for entry, manifest in self.commits.items():
            is_current = manifest.step <= lowest and not (
                manifest.superseded or entry in self.rivals
            )
            (current if is_current else undone).append(entry)
            lowest = min(lowest, manifest.step)
        return current + undone

    def pins(self) -> dict[str, Entry]:
        """The checkpoint that each pin name belongs to: the last one given it, preferring finite.

        Moving a name therefore takes nothing but a commit. The count in `Manifest.pins` orders old
        checkpoints, which do not record a job.
        """
        claims = [
            (
                (
                    not m.nan,
                    entry not in self.rivals,
                    not m.superseded,
                    m.job,
                    m.order,
                    count,
                    entry,
                ),
                name,
            )
            for entry, m in self.commits.items()
            for name, count in m.pins.items()
        ]
        return {name: claim[-1] for claim, name in sorted(claims)}

    def prunable(self, newest: Entry, keep: int | None, damaged: Collection[Entry]) -> list[Entry]:
        """The checkpoints that may be removed, now that `newest` is committed.

        Args:
            newest: The commit that was just made.
            keep: How many stay besides the pinned ones, or None to keep one of each step.
            damaged: The checkpoints that are known to be damaged, which do not count towards
                `keep`.
        """
        own, entries = self.commits[newest], [e for e in self.best_first() if e not in self.rivals]
        if own.superseded:  # the later job may rely on any of the other checkpoints
            entries = [e for e in entries if self.commits[e].superseded]
            entries = [e for e in entries if self.commits[e].job == own.job]
        good = [entry for entry in entries if not self.commits[entry].nan]
        with_nan = [entry for entry in entries if self.commits[entry].nan]
        if own.nan:  # a checkpoint with NaN never causes a finite one to be removed
            return list(self._surplus(with_nan, 1 if good else keep, damaged))
        replaced = [entry for entry in with_nan if self.commits[entry].step == own.step]
        others = [entry for entry in with_nan if entry not in replaced]
        return [
            *self._surplus(good, keep, damaged),
            *self._surplus(replaced, 0, ()),
            *self._surplus(others, 1, ()),
        ]

    def settled(self) -> list[Entry]:
        """The checkpoints that a later save of another step can ignore under `keep=None`."""
        counts = collections.Counter(manifest.step for manifest in self.commits.values())
        finite = [entry for entry, manifest in self.commits.items() if not manifest.nan]
        lasts = {self.commits[entry].job: entry for entry in reversed(finite)}
        needed = {*lasts.values(), *self.pins().values()}
        return [entry for entry in finite if entry not in needed and counts[entry.step] == 1]

    def _surplus(
        self, entries: list[Entry], keep: int | None, damaged: Collection[Entry]
    ) -> Iterator[Entry]:
        """The unpinned `entries` that repeat an earlier one's step, or come after `keep` others."""
        named, steps, kept = set(self.pins().values()), set(), 0
        for entry in entries:
            manifest = self.commits[entry]
            is_pinned = manifest.pinned or entry in named
            if not is_pinned and manifest.step in steps:
                yield entry
            elif not is_pinned and entry not in damaged:
                kept += 1
                if keep is not None and kept > keep:
                    yield entry
            if entry not in damaged:
                steps.add(manifest.step)


def _last_of(manifests: Sequence[Manifest]) -> Manifest | None:
    """The commit with the highest step, among those that no other commit knew of.

    `manifests` must be ordered with the most recent first.
    """
    of_jobs = list({each.job: each for each in reversed(manifests)}.values())[::-1]
    tips = [m for m in of_jobs if not any(other.knows(m) for other in of_jobs if other is not m)]
    return max(tips or of_jobs, key=lambda manifest: manifest.step, default=None)


def _raise_to(orders: dict[str, int], least: Mapping[str, int]) -> None:
    """Raise each job's number in `orders` to at least its number in `least`."""
    orders.update({job: order for job, order in least.items() if order > orders.get(job, -1)})


@attrs.frozen
class History:
    """What one reading of a directory has found.

    Attributes:
        commits: The manifest of each checkpoint.
        unreadable: For each checkpoint that was committed but whose manifest cannot be read, the
            reason.
        emptied: Folders that hold none of a checkpoint's files. Pruning leaves such a folder if the
            user has put a file into it, and always in a bucket that has real folders.
        unfinished: Folders that are being written or removed, or were when their job ended, each
            with its owner. The owner is None if the mark does not name one.
        abandoned: Unfinished folders that another job has given up on, and whose files may be
            removed.
        taken: All entries that a new save must not use.
    """

    commits: dict[Entry, Manifest] = attrs.Factory(dict)
    unreadable: dict[Entry, Exception] = attrs.Factory(dict)
    emptied: set[Entry] = attrs.Factory(set)
    unfinished: dict[Entry, Owner | None] = attrs.Factory(dict)
    abandoned: set[Entry] = attrs.Factory(set)
    taken: set[Entry] = attrs.Factory(set)

    def run(self, name: str | None) -> Run:
        """The run of that name, which may have no commit yet."""
        return Run({entry: m for entry, m in self.commits.items() if m.run == name})

    def runs(self) -> dict[str, Run]:
        """Each run that has a commit, by name."""
        return {name: self.run(name) for name in sorted({m.run for m in self.commits.values()})}
