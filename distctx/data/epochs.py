"""Counting passes over the data, so that each has a new order and all ranks the same one."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable

import attrs

from distctx._internal import frames
from distctx.collectives.claims import Claim
from distctx.collectives.group import Group
from distctx.errors import UsageError


@attrs.define(eq=False)
class Pass:
    """One iteration over a sampler or loader."""

    epoch: int
    #: The rank's count of collectives and gradient syncs when it began.
    traffic: int
    #: Made inside a leader guard, so not by every rank.
    guarded: bool
    #: More than a peek: the user has come back for a second item.
    continued: bool = False


@attrs.frozen
class _OpenPass:
    """Not a `contextmanager`: on Python 3.10, that leaves a generator closed inside it in a cycle.

    The cycle would hold a dropped loader, and so keep its workers alive.
    """

    this: Pass
    end: Callable[[], None]

    def __enter__(self) -> Pass:
        return self.this

    def __exit__(self, *exception: object) -> None:
        self.end()


class Epochs:
    """The epoch of one sampler. A pass moves it on, unless it was a peek or was inside a guard.

    Args:
        group: The ranks that share the data.
        sharded: Whether each of them gets only a part.
        describe: Gives, for an epoch, the claim that all ranks must make alike.

    Attributes:
        next: The epoch of the running pass, or else of the next.
        site: Names the place in the program that made the sampler, alike on all ranks.
        is_held: While true, no pass moves the epoch on, as inside `loader.epochs`.
    """

    is_held = False

    def __init__(self, group: Group, sharded: bool, describe: Callable[[int], str] | None) -> None:
        self.next = 0
        self._group: Group | None = group
        self._sharded, self._describe = sharded, describe
        self._open: Pass | None = None
        self._line = frames.user_line()
        # Named by where it was made, so that one which only some ranks make shifts no other.
        stack = repr([frames.user_line(frame) for frame in frames.user_frames(sys._getframe())][:8])
        self.site = hashlib.sha256(stack.encode()).hexdigest()[:8]
        self._key = group.communicator.claims.new_key(self.site)
        if not group.blocking_guard():
            self._announce(self.next)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_group": None, "_describe": None}

    def set(self, epoch: int) -> None:
        """Choose the epoch of the next pass."""
        if not hasattr(epoch, "__index__") or epoch < 0:
            raise UsageError(f"epoch={epoch!r} is not an epoch. Give a whole number from 0.")
        self.next, self._open = int(epoch), None

    def counts(self, this: Pass) -> bool:
        """Whether a pass moves the epoch on: it went past one item, or that item was trained on."""
        return not this.guarded and (this.continued or self._traffic() != this.traffic)

    def passing(self, epoch: int | None = None) -> _OpenPass:
        """Begin a pass, for a `with` to end. This ends any earlier one that was left unfinished."""
        self._end(self._open)
        group = self._group
        guarded = group is not None and group.blocking_guard() is not None
        this = self._open = Pass(self.next if epoch is None else epoch, self._traffic(), guarded)
        before = group.communicator.claims.get(self._key) if group else None
        if not guarded:
            self._announce(this.epoch)

        def end() -> None:
            if group and not self.counts(this):
                group.communicator.claims.withdraw(self._key, before)
            self._end(this)

        return _OpenPass(this, end)

    def ignore_traffic_so_far(self, this: Pass) -> None:
        """Collective calls that were made to get the first item are no sign of training on it."""
        this.traffic = self._traffic()

    def go_on(self, this: Pass) -> None:
        """The user wants more than the first item."""
        this.continued = True
        if this.guarded and self._sharded:
            frames.warn(
                "this runs through one rank's shard inside a guard, so it sees only part of the "
                "data. Use ctx.loader(..., shard=False), or run it on every rank.",
            )

    def _end(self, this: Pass | None) -> None:
        if this is not None and this is self._open:
            self._open = None
            if not self.is_held:
                self.next = this.epoch + 1 if self.counts(this) else this.epoch

    def _traffic(self) -> int:
        return self._group.state.progress.total() if self._group else 0

    def _announce(self, epoch: int) -> None:
        if self._group and self._describe:
            claim = Claim(self._describe(epoch), self._line)
            self._group.communicator.claims.put(self._key, claim)
