"""`ctx.timings`."""

from __future__ import annotations

import operator

import attrs

from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group


@attrs.frozen
class RankTimings:
    """Where one rank's time has gone. The three add up to the time that has passed.

    Attributes:
        rank: Its rank in the context that was asked.
        host: The name of its host.
        compute: Seconds in which it neither loaded data nor waited for other ranks.
        data: Seconds in which it waited for a `DataLoader`'s next batch.
        waiting: Seconds in collective calls and gradient syncs, their transfers included.
    """

    rank: int
    host: str
    compute: float
    data: float
    waiting: float


@collective
def timings(group: Group) -> list[RankTimings]:
    """Every rank's, since the last call or else since the block began."""
    now = group.state.progress.stopwatch.read()
    own = (group.state.host, *now.since(group.communicator.last_timings))
    group.communicator.last_timings = now
    with Call(group, "timings()") as call:
        every = call.exchange([own], operator.add)
    return [RankTimings(rank, *each) for rank, each in enumerate(every)]
