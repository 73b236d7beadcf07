"""Loops in which ranks have different numbers of items."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.data import read_ahead
from distctx.data.read_ahead import END

T = TypeVar("T")


def lockstep(group: Group, iterable: Iterable[T]) -> Iterator[T]:
    """`ctx.lockstep`. A loader hears that it has run out as soon as any rank's has."""
    items = iter(iterable)
    while True:
        ahead = read_ahead.read(items)
        if not objects.vote(group, "lockstep()", ahead.item is not END, every=True):
            ahead.give_up()
            return
        yield ahead.hand_out()


def padded(group: Group, batches: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """`ctx.padded`. A loader hears that it has run out only when every rank's has."""
    items, latest = iter(batches), END
    ahead = read_ahead.read(items)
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
            ahead = read_ahead.read(items)


@collective
def _who_has_a_batch(group: Group, real: bool, had_one: bool) -> Any:
    """The lowest rank with a new batch, or the size if none; and whether any has never had one."""
    own = (group.rank if real else group.size, not (real or had_one))
    with Call(group, "padded()") as call:
        return call.exchange(own, lambda low, high: (min(low[0], high[0]), low[1] or high[1]))
