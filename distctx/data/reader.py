"""Reading a stream or a sampler so that every rank sees the same, and a run can resume.

Ranks share a stream out by each reading all of it and keeping every n-th item. That needs the same
order everywhere, also when the stream shuffles with `random`, NumPy or torch. So items are read in
*rounds*, one batch for each reader, and every round runs under a seed that all readers derive
alike. The same seeds let a resumed run read past the rounds that it has had. A source that has
`state_dict` and `load_state_dict`, on itself or on its iterator, is told its place instead.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from distctx._internal import random_state

#: A reader's place, as plain data: its "rounds", the source's "state" after them if that is
#: enough to go on from, its "initial" state, and whether it is "exhausted". It is "final"
#: if the pass was cut short there.
Mark = dict[str, Any]


class Share(NamedTuple):
    """One reader's part of a round: item `offset` of every `readers`, `size` times.

    Attributes:
        seed: What the source's random draws derive from, or None to leave the generators alone.
    """

    size: int
    offset: int = 0
    readers: int = 1
    seed: int | None = None


def is_stateful(value: Any) -> bool:
    """Whether `value` follows torch's protocol for saving its state."""
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def ending_at(mark: Mark | None) -> Mark | None:
    """The `Reader.ending` of a pass that is cut short at `mark`."""
    return {**mark, "final": True} if mark and mark["initial"] else None


class Reader:
    """One pass over `source`.

    Args:
        source: The stream or sampler.
        keeper: What may hold its state: itself, or the sampler inside a batch sampler.
        first_seed: What its start runs under, which is where most streams shuffle.
        share: Says how to share it out. It is asked once the first item has been read, since only
            then is it known whether the stream splits itself.
        mark: Where to go on from.
        starts_afresh: Whether every pass begins alike, whatever state the last one left.

    Attributes:
        first: The first item that was read, in a list.
        exhausted: Whether the source has run out.
    """

    def __init__(
        self,
        source: Iterable[Any],
        keeper: Any,
        first_seed: int | None,
        share: Callable[[], Share],
        mark: Mark | None = None,
        starts_afresh: bool = False,
    ) -> None:
        self.first: list[Any] = []
        self.exhausted = bool(mark and mark.get("exhausted"))
        self._source, self._keeper = source, keeper
        self._first_seed, self._ask_share = first_seed, share
        self._share: Share | None = None
        self._items: Iterator[Any] = iter(())
        self._state_suffices = keeper is not None
        self._saved = mark["state"] if mark else None
        self._rounds = mark["rounds"] if mark and self._saved else 0
        self._to_skip = mark["rounds"] if mark and not self._saved else 0
        self._initial = mark["initial"] if mark else None
        if is_stateful(keeper):
            if start := (self._saved or self._initial):
                keeper.load_state_dict(copy.deepcopy(start["source"]))
            if not (mark or starts_afresh):
                self._initial = {"source": copy.deepcopy(keeper.state_dict())}
        self.mark: Mark = mark or {"rounds": 0, "state": None, "initial": self._initial}
        self._mark_before = self.mark
        self._final: Mark | None = None

    def __iter__(self) -> Iterator[list[Any]]:
        """This reader's items of each round. `mark` is the place after the latest."""
        while not self.exhausted:
            items = self._read_round()
            if self._to_skip:
                self._to_skip -= 1
            elif items:
                yield items

    @property
    def ending(self) -> Mark | None:
        """How to leave the source as it is now, if it has state that outlasts a pass."""
        return (self._final or self._mark_before) if self._initial else None

    def repeat_ending(self) -> None:
        """From the mark of `ending`, leave the source as the pass that was saved left it.

        A pass that ran out has its last round read again. Its last state alone would not do: a
        source may take that for a place to resume from.
        """
        self._final = self.mark if self.mark.get("final") else None
        if self.exhausted:
            return
        for _ in range(self._to_skip if self._final else self._to_skip + 1):
            self._read_round()

    def _read_round(self) -> list[Any]:
        with contextlib.ExitStack() as stack:
            if self._first_seed is not None:
                stack.enter_context(random_state.preserved())
            head = [] if self._share else self._begin()
            share = self._share
            assert share
            if share.seed is not None:
                random_state.seed_host(random_state.derive_seed(share.seed, self._rounds))
            watches = share.seed is not None and self._rounds and self.has_state()
            before = random_state.fingerprint() if watches else None
            wanted, count, own = share.size * share.readers, 0, []
            items = itertools.islice(itertools.chain(head, self._items), wanted)
            for count, item in enumerate(items, 1):
                if (count - 1) % share.readers == share.offset:
                    own.append(item)
            if watches and random_state.fingerprint() != before:
                self._state_suffices = False  # its draws so far are in no state of its own
        self.exhausted = count < wanted
        self._rounds += 1
        self._mark_before = self.mark
        self.mark = {
            "rounds": self._rounds,
            "state": self._state(),
            "initial": self._initial,
            "exhausted": self.exhausted,  # its state may then say that it is back at the start
        }
        return own

    def _begin(self) -> list[Any]:
        if self._first_seed is not None:
            random_state.seed_host(self._first_seed)
        self._items = iter(self._source)
        if self._saved and "iterator" in self._saved:
            self._items.load_state_dict(copy.deepcopy(self._saved["iterator"]))  # type: ignore[attr-defined]
        self.first = list(itertools.islice(self._items, 1))
        self._share = self._ask_share()
        return self.first

    def rewind(self) -> None:
        """Leave a source that has state as it was before this pass."""
        if self._initial:
            self._keeper.load_state_dict(copy.deepcopy(self._initial["source"]))

    def has_state(self) -> bool:
        """Whether the source can be told its place, with no need to read up to it."""
        return self._state_suffices and (is_stateful(self._keeper) or is_stateful(self._items))

    def _state(self) -> dict[str, Any] | None:
        # One round is quick to read again, and too few to tell whether the source draws at random.
        if (self._rounds < 2 and not self.exhausted) or not self.has_state():
            return None
        holders = {"source": self._keeper, "iterator": self._items}
        return {
            name: copy.deepcopy(each.state_dict())
            for name, each in holders.items()
            if is_stateful(each)
        }
