"""`ctx.timings`: how each rank has spent its time."""

from __future__ import annotations

import operator

import attrs

from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group


@attrs.frozen
class RankTimings:
    """How one rank has spent its time. The three durations add up to the time that has passed.

    Attributes:
        rank: The rank's number in the context whose `timings` was called.
        host: The name of the rank's host.
        compute: Seconds in which the rank neither loaded data nor waited for other ranks.
        data: Seconds in which it waited for the next batch of a `DataLoader`.
        waiting: Seconds that it spent in collective calls and gradient syncs, including their
            transfers.
    """

    rank: int
    host: str
    compute: float
    data: float
    waiting: float


@collective
def timings(group: Group) -> list[RankTimings]:
    """Every rank's timings since the last call, or else since the `with` block began."""
    now = group.state.progress.stopwatch.read()
    own = (group.state.host, *now.since(group.communicator.last_timings))
    group.communicator.last_timings = now
    with Call(group, "timings()") as call:
        every = call.exchange([own], operator.add)
    return [RankTimings(rank, *each) for rank, each in enumerate(every)]
