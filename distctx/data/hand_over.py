"""Ending a training stream on all ranks at once, without losing what some still have.

Ranks that train must make equally many steps, but their parts of a stream may differ by whole
files. Stopping with the first would leave the same rows out in every epoch. So a rank that has run
out is handed batches by those that have not, and only the last step may need a repeated one.

Who hands over what depends only on how many batches each rank has left, so a resumed run does
the same.
"""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Iterator

from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.data.workers import Delivery

_WHAT = "the next batch of a stream"


def until_all_run_out(group: Group, deliveries: Iterator[Delivery]) -> Iterator[Delivery]:
    """Yield a batch on every rank for as long as any has one. Collective at each batch."""
    waiting: collections.deque[Delivery] = collections.deque()

    def count_up_to(wanted: int) -> int:
        waiting.extend(itertools.islice(deliveries, max(wanted - len(waiting), 0)))
        return min(len(waiting), wanted)

    while True:
        needy = _ranks_without_a_batch(group, bool(count_up_to(1)))
        if not needy:
            yield waiting.popleft()
            continue
        if len(needy) == group.size:
            return
        wanted = -(-group.size // (group.size - len(needy)))
        counts = objects.gather_objects(Call(group, _WHAT), count_up_to(wanted))
        while sum(counts) < group.size and wanted in counts:  # some may have more
            wanted += group.size - sum(counts)
            counts = objects.gather_objects(Call(group, _WHAT), count_up_to(wanted))
        yield _hand_over(group, waiting, plan(counts))


def plan(counts: list[int]) -> dict[int, tuple[int, int]]:
    """For each rank that has no batch, the rank that gives it one, and which of that rank's.

    Args:
        counts: How many batches each rank has ready. Batch 0 is the one that it trains on itself,
            which is given away as a copy when there are no others.
    """
    givers = [rank for rank, count in enumerate(counts) if count]
    spare = [(rank, n) for n in range(1, max(counts)) for rank in givers if n < counts[rank]]
    offers = itertools.chain(spare, itertools.cycle((rank, 0) for rank in givers))
    needy = (rank for rank, count in enumerate(counts) if not count)
    return dict(zip(needy, offers, strict=False))


def _hand_over(
    group: Group, waiting: collections.deque[Delivery], gifts: dict[int, tuple[int, int]]
) -> Delivery:
    """Carry out a plan, and return this rank's batch, with its place after all that it used."""
    given = {taker: number for taker, (giver, number) in gifts.items() if giver == group.rank}
    used = [waiting.popleft() for _ in range(max(given.values(), default=0) + 1) if waiting]
    batch = used[0].batch if used else None
    for giver in sorted({giver for giver, _ in gifts.values()}):
        values = [used[given[rank]].batch if rank in given else None for rank in range(group.size)]
        got = objects.scatter_objects(Call(group, _WHAT), values, giver)
        if group.rank in gifts and gifts[group.rank][0] == giver:
            batch = got
    return Delivery(batch, {key: value for each in used for key, value in each.sources.items()})


@collective
def _ranks_without_a_batch(group: Group, has_one: bool) -> list[int]:
    with Call(group, _WHAT) as call:
        return list(call.exchange([] if has_one else [group.rank], operator.add))
