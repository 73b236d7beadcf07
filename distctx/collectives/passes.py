"""Noticing a collective call in a loop whose length differs from rank to rank.

An evaluation loader gives some ranks one batch more than others. If the loop gathers after each
batch, the last gather of those ranks meets the first of whatever the others do next, and the calls
may well look alike. So an untagged gather or reduction also says which passes the rank is in, and
which it has run out of.
"""

from __future__ import annotations

from typing import NamedTuple

#: The number of collective calls that were made before the pass, which is alike on all ranks.
PassId = int
_REMEMBERED = 4

ADVICE = (
    "Ranks had different numbers of batches, so a call inside the loop has no partner on some.\n"
    "Iterate over ctx.padded(loader), or gather once after the loop. If a rank that has run out\n"
    "goes on calling on purpose, give the calls the same tag=."
)


class Passes(NamedTuple):
    """The passes that some ranks are in, and those that some have run out of."""

    running: tuple[PassId, ...] = ()
    ended: tuple[PassId, ...] = ()

    def merged(self, other: Passes) -> Passes:
        """Those of both sets of ranks."""
        if self == other:
            return self
        return Passes(tuple({*self.running, *other.running}), tuple({*self.ended, *other.ended}))

    @property
    def are_uneven(self) -> bool:
        """Whether one rank has run out of a pass that another is still in."""
        return any(each in self.ended for each in self.running)


class PassLog:
    """One rank's passes over loaders that may be uneven.

    Attributes:
        current: What its next call will say, or None if it has made no such pass.
    """

    def __init__(self) -> None:
        self.current: Passes | None = None
        self._has_ended: dict[PassId, bool] = {}

    def begin(self, identity: PassId, may_be_a_peek: bool) -> None:
        """Note that a pass has begun, or has been asked for its second batch."""
        if may_be_a_peek and identity in self._has_ended:
            return  # one rank's peek must not be taken for the pass that all have just finished
        self._has_ended.pop(identity, None)
        self._has_ended[identity] = False
        for old in list(self._has_ended)[:-_REMEMBERED]:
            del self._has_ended[old]
        self._publish()

    def end(self, identity: PassId, ran_out: bool) -> None:
        """Note its end. One that was left by `break` says nothing about its length."""
        if ran_out:
            self._has_ended[identity] = True
        elif not self._has_ended.get(identity, True):
            del self._has_ended[identity]
        self._publish()

    def _publish(self) -> None:
        running = tuple(each for each, ended in self._has_ended.items() if not ended)
        self.current = Passes(running, tuple(filter(self._has_ended.get, self._has_ended)))
