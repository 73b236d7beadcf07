"""Counting passes over the data, so that each has a new order and all ranks the same one."""

from __future__ import annotations

import contextlib
import hashlib
import sys
import warnings
from collections.abc import Callable, Iterator

import attrs

from distctx._internal import frames
from distctx.collectives.group import Group
from distctx.errors import UsageError


@attrs.define(eq=False)
class Pass:
    epoch: int
    #: The rank's count of collectives and gradient syncs when it began.
    traffic: int
    guarded: bool
    #: More than a peek: the user has come back for a second item.
    continued: bool = False


class Epochs:
    """A pass moves the epoch on, unless it was only a peek or was made inside a guard."""

    def __init__(self, group: Group, sharded: bool, describe: Callable[[int], str] | None) -> None:
        self.next = 0
        self._group: Group | None = group
        self._sharded, self._describe = sharded, describe
        self._open: Pass | None = None
        self._line = frames.user_line()
        # Named by where it was made, so that one which only some ranks make shifts no other.
        stack = repr([frames.user_line(frame) for frame in frames.user_frames(sys._getframe())][:8])
        self._key = hashlib.sha256(stack.encode()).hexdigest()[:8]
        self._key += str(group.made.setdefault(self._key, 0))
        group.made[self._key[:8]] += 1
        if not group.blocking_guard():
            self._announce()

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_group": None, "_describe": None}

    def set(self, epoch: int) -> None:
        if not hasattr(epoch, "__index__") or epoch < 0:
            raise UsageError(f"epoch={epoch!r} is not an epoch. Give a whole number from 0.")
        self.next, self._open = int(epoch), None

    def counts(self, this: Pass) -> bool:
        return not this.guarded and (this.continued or self._traffic() != this.traffic)

    @contextlib.contextmanager
    def passing(self) -> Iterator[Pass]:
        self._end(self._open)
        group = self._group
        guarded = group is not None and group.blocking_guard() is not None
        this = self._open = Pass(self.next, self._traffic(), guarded)
        before = group.facts.get(self._key) if group else None
        if not guarded:
            self._announce()
        try:
            yield this
        finally:
            if group and not self.counts(this) and group.facts.pop(self._key, None) and before:
                group.facts[self._key] = before
            self._end(this)

    def go_on(self, this: Pass) -> None:
        """The user wants more than the first item."""
        this.continued = True
        if this.guarded and self._sharded:
            warnings.warn(
                "this runs through one rank's shard inside a guard, so it sees only part of the "
                "data. Use ctx.loader(..., shard=False), or run it on every rank.",
                stacklevel=frames.user_depth(),
            )

    def _end(self, this: Pass | None) -> None:
        if this is not None and this is self._open:
            self._open = None
            self.next = this.epoch + self.counts(this)

    def _traffic(self) -> int:
        return sum(self._group.state.counts.values()) if self._group else 0

    def _announce(self) -> None:
        if self._group and self._describe:
            self._group.facts[self._key] = (self._describe(self.next), self._line)
