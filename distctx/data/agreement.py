"""Checking that ranks agree about their data, and loops over data of uneven length."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from distctx._internal import frames
from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.collectives.claims import Claim, Requirement, Rule
from distctx.collectives.group import Group
from distctx.data import cursor
from distctx.data.cursor import END

# What ranks compare about their data, and the error that they get if the comparison fails.


SAME_ORDER = Rule(
    Requirement.AGREE,
    "ranks disagree on how the data is divided",
    "Every rank must give a sampler or loader the same dataset, seed and epoch, because it does\n"
    "the sharding itself. If only some ranks iterate over it, call set_epoch on all ranks before\n"
    "the next iteration.",
    is_mismatch=True,
)
ALL_READ = Rule(
    Requirement.BE_SHARED,
    "some ranks have read their part of the data to its end, and others have not begun theirs",
    "The result therefore covers only a part of the data. To read all of it on one rank, use\n"
    "ctx.from_leader or ctx.loader(..., shard=False). If the ranks take turns, first call\n"
    "list(loader) on all of them.",
    is_mismatch=True,
)
SAME_ITEMS = Rule(
    Requirement.AGREE,
    "the stream differs from rank to rank, so slicing it would lose or repeat items",
    "If it splits itself among ranks, pass shard=False and tail='pad'. If all ranks read the same "
    "samples in the same order, with private noise or timestamps, pass shard='items'. If it "
    "shuffles with its own generator, give that generator the same seed on all ranks.",
)
SAME_SHUFFLE = Rule(
    Requirement.AGREE,
    "each rank shuffles the Hugging Face stream differently, so rows would be lost or repeated",
    "Give its shuffle() the same seed= on all ranks. If each rank has its own data, pass "
    "shard=False.",
)
SAME_INDICES = Rule(
    Requirement.AGREE,
    "the sampler's indices differ by rank, so shard='sampler' would lose or repeat samples",
    "Give its generator the same seed on all ranks. If the sampler already yields only this "
    "rank's part, leave shard= out.",
)
OWN_INDICES = Rule(
    Requirement.DIFFER,
    "the sampler yields the same indices on every rank, so all ranks would use the same samples",
    "To divide them among the ranks, pass shard='sampler'. If this is intended, or if each rank "
    "has its own dataset, pass shard=False.",
)


class Agreement:
    """Makes the claims of one loader or sampler about its data.

    Making a claim communicates nothing. The ranks compare their claims during their next
    collective call, as `collectives/claims.py` explains.
    """

    def __init__(self, group: Group) -> None:
        self._group, self._line = group, frames.user_line()
        self._owner = object()

    def claim(self, rule: Rule, text: str, *, is_binding: bool = False) -> Callable[[], None]:
        """Claim `text` under `rule`, unless this rank is in a guard that keeps other ranks out.

        Returns:
            A function that withdraws the claim.
        """
        group = self._group
        if group.size == 1 or group.blocking_guard():
            return lambda: None
        # Only the order of the latest iteration is compared, so it replaces any earlier one.
        owner = self._owner if rule is SAME_ORDER else None
        return group.communicator.claims.put(rule, Claim(text, is_binding), self._line, owner)

    def begin_reading(self, data: str) -> Callable[[], None]:
        """Claim that this rank has begun to read its part of `data`.

        Returns:
            A function to call if the rank reads its part to the end.
        """
        self.claim(ALL_READ, data)
        before = self._group.state.progress.total()

        def note_end() -> None:
            # A collective call during the iteration shows that the other ranks have taken part.
            if self._group.state.progress.total() == before:
                self.claim(ALL_READ, data, is_binding=True)

        return note_end


# Loops in which ranks have different numbers of items.


T = TypeVar("T")


def lockstep(group: Group, iterable: Iterable[T]) -> Iterator[T]:
    """Implement `ctx.lockstep`. A loader counts as exhausted as soon as any rank's loader is."""
    items = iter(iterable)
    while True:
        ahead = cursor.read_ahead(items)
        if not objects.vote(group, "lockstep()", ahead.item is not END, every=True):
            ahead.give_up()
            return
        yield ahead.hand_out()


def padded(group: Group, batches: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """Implement `ctx.padded`. A loader counts as exhausted only when every rank's loader is."""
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
    """Find a rank that can lend a batch, and whether any rank needs to borrow one.

    Returns:
        The lowest rank that has a new batch, or the group's size if none has. Then, whether any
        rank has never had a batch, and so has nothing to repeat.
    """
    own = (group.rank if real else group.size, not (real or had_one))
    with Call(group, "padded()") as call:
        return call.exchange(own, lambda low, high: (min(low[0], high[0]), low[1] or high[1]))
