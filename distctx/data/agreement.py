"""Keeping ranks in step over their data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from distctx._internal import frames
from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.collectives.claims import Claim, Must, Rule
from distctx.collectives.group import Group
from distctx.data import cursor
from distctx.data.cursor import END

# What ranks compare about their data, and what they are told if it does not fit.


SAME_ORDER = Rule(
    Must.AGREE,
    "ranks disagree on how the data is shared out",
    "Every rank must give a sampler or loader the same dataset, seed and epoch; it shards them\n"
    "by itself. If some ranks make a pass that others do not, call set_epoch before the next.",
    is_mismatch=True,
)
ALL_READ = Rule(
    Must.BE_SHARED,
    "some ranks have read their share of the data to its end, and others have not begun theirs",
    "So the result is of a part of the data. To read all of it on one rank, use ctx.from_leader\n"
    "or ctx.loader(..., shard=False). For ranks that take turns, take list(loader) on all first.",
    is_mismatch=True,
)
_DIFFERS = "the stream differs from rank to rank, so slicing it would lose or repeat items"
_SPLITS_ITSELF = "If it splits itself among ranks, pass shard=False and tail='pad'."
_NOISE = "If all ranks read the same samples in the same order, with private noise or timestamps"
SAME_ITEMS = Rule(
    Must.AGREE,
    _DIFFERS,
    f"{_SPLITS_ITSELF} {_NOISE}, pass shard='items'. If it shuffles with a generator of its own, "
    "give that one seed on all ranks.",
)
SAME_SHUFFLE = Rule(
    Must.AGREE,
    "the Hugging Face stream has another shuffle on each rank, so rows would be lost or repeated",
    "Give its shuffle() one seed= on all ranks. If each rank has its own data, pass shard=False.",
)
SAME_INDICES = Rule(
    Must.AGREE,
    "the sampler's indices differ by rank, so shard='sampler' would lose or repeat samples",
    "Give its generator one seed on all ranks. If it is this rank's already, leave shard= out.",
)
OWN_INDICES = Rule(
    Must.DIFFER,
    "the sampler yields the same indices on every rank, so each sample would be used once a rank",
    "To share them out, pass shard='sampler'. If this is meant, or each rank has its own dataset, "
    "pass shard=False.",
)


class Agreement:
    """Makes the claims of one loader or sampler, which the ranks' next exchange compares."""

    def __init__(self, group: Group) -> None:
        self._group, self._line = group, frames.user_line()
        self._owner = object()

    def claim(self, rule: Rule, text: str, is_binding: bool = False) -> Callable[[], None]:
        """Say `text` under `rule`, unless this rank is in a guard. Returns what takes it back."""
        return self._put(rule, Claim(text, is_binding), None)

    def claim_order(self, text: str) -> Callable[[], None]:
        """Describe the latest pass's order. Returns what takes that back, as after a peek."""
        return self._put(SAME_ORDER, Claim(text), self._owner)

    def begin_sharded_pass(self, data: str) -> Callable[[], None]:
        """Say that this rank has begun its share of `data`. Returns what to call if it runs out."""
        self.claim(ALL_READ, data)
        before = self._group.state.progress.total()

        def note_end() -> None:
            if (
                self._group.state.progress.total() == before
            ):  # else the other ranks have had a part in it
                self.claim(ALL_READ, data, is_binding=True)

        return note_end

    def _put(self, rule: Rule, claim: Claim, owner: object) -> Callable[[], None]:
        group = self._group
        if group.size == 1 or group.blocking_guard():
            return lambda: None
        return group.communicator.claims.put(rule, claim, self._line, owner)


# Loops in which ranks have different numbers of items.


T = TypeVar("T")


def lockstep(group: Group, iterable: Iterable[T]) -> Iterator[T]:
    """`ctx.lockstep`. A loader hears that it has run out as soon as any rank's has."""
    items = iter(iterable)
    while True:
        ahead = cursor.read_ahead(items)
        if not objects.vote(group, "lockstep()", ahead.item is not END, every=True):
            ahead.give_up()
            return
        yield ahead.hand_out()


def padded(group: Group, batches: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """`ctx.padded`. A loader hears that it has run out only when every rank's has."""
    items, latest = iter(batches), END
    ahead = cursor.read_ahead(items)
    while True:
        real = ahead.item is not END
        lender, anyone_lacks = _who_has_a_batch(group, real, latest is not END)
        if lender == group.size:
            ahead.hand_out()
            return
        if real:
            latest = ahead.hand_out()
        if anyone_lacks:
            lent = objects.broadcast_object(Call(group, "padded()"), latest, lender)
            latest = lent if latest is END else latest
        yield latest, real
        if real:
            ahead = cursor.read_ahead(items)


@collective
def _who_has_a_batch(group: Group, real: bool, had_one: bool) -> Any:
    """The lowest rank with a new batch, or the size if none; and whether any has never had one."""
    own = (group.rank if real else group.size, not (real or had_one))
    with Call(group, "padded()") as call:
        return call.exchange(own, lambda low, high: (min(low[0], high[0]), low[1] or high[1]))
