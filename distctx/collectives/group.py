"""A set of ranks, as one of them sees it."""

from __future__ import annotations

import contextlib
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from distctx._internal.ranks import name_ranks
from distctx.errors import UsageError
from distctx.health.state import Guard, RankState
from distctx.transport.exchange import Wire

# A program that wraps more models than this uses the lanes again, in turn.
_LANES = 4


def channel_name(members: Sequence[int]) -> str:
    return hashlib.sha256(repr(list(members)).encode()).hexdigest()[:10]


@attrs.define(eq=False)
class Links:
    """The connections among one set of ranks. Groups with the same members share them."""

    wire: Wire
    process_group: Any
    #: Makes a group for CPU tensors, where the process group takes none. All ranks call it.
    cpu_group: Callable[[], Any] | None = None
    #: Gives the process group of a further lane, where lanes have their own. All ranks call it.
    lane_group: Callable[[int], Any] | None = None


class Group:
    def __init__(
        self,
        label: str,
        members: Sequence[int],
        links: Links,
        state: RankState,
        device: torch.device,
    ) -> None:
        #: How a report tells this group's calls from the whole job's: "", "node." or "split.".
        self.label = label
        self.members = members
        self.rank = members.index(state.rank)
        self.size = len(members)
        self.state = state
        self.device = device
        self.links: Links | None = links
        self.calls = channel_name(members)
        state.open_channel(self.calls, members)
        self._models = 0
        #: A digest of which lanes have synced gradients, in order. Every exchange compares it.
        self.history = 0
        #: What samplers want compared across ranks by the next exchange.
        self.facts: dict[str, tuple[str, str]] = {}
        #: How many samplers each place in the program has made.
        self.made: dict[str, int] = {}
        self.updates = 0
        #: Run on all ranks together at a clean exit, while the group still works.
        self.finishers: list[Callable[[], None]] = []
        #: Unwound at any exit.
        self.cleanup = contextlib.ExitStack()

    def new_lane(self) -> int:
        """Each model syncs in a lane, so that one's gradients are never taken for another's."""
        lane, self._models = self._models % _LANES, self._models + 1
        self.state.open_channel(self.sync_channel(lane), self.members)
        return lane

    def sync_channel(self, lane: int) -> str:
        return f"{self.calls}/{lane}"

    def describe_syncs(self) -> str:
        lanes = range(min(self._models, _LANES))
        counts = "+".join(str(self.state.counts[self.sync_channel(lane)]) for lane in lanes)
        return f"{counts or 0} gradient syncs (order {self.history % 0x10000:04x})"

    def speaks_for(self, rank: int) -> bool:
        """Whether this process supplies `rank`'s part of a collective."""
        return self.rank == rank

    def open_links(self, what: str) -> Links:
        self.state.check()
        if self.state.forked:
            raise UsageError(
                f"{what} was called in a forked child, such as a loader worker. Only the process "
                "that opened the block is a rank; make the call there."
            )
        if self.links is None:
            raise outside_block(what)
        return self.links

    def transport(self, on_device: bool) -> Any:
        assert self.links
        if on_device or self.links.cpu_group is None:
            return self.links.process_group
        return self.links.cpu_group()

    def blocking_guard(self) -> Guard | None:
        for guard in self.state.guards:
            if guard.group is self or any(map(guard.excludes, self.members)):
                return guard
        return None

    def refuse_in_guard(self, what: str) -> None:
        if guard := self.blocking_guard():
            others = list(filter(guard.excludes, self.members))
            who = name_ranks(others) if others else "the other ranks of a larger job"
            raise UsageError(
                f"{what} was called inside {guard.name}, where {who} would never join it. Move "
                "it out of the guard."
            )

    @contextlib.contextmanager
    def guarding(self, name: str) -> Iterator[None]:
        """The leader runs without the rest, or the rest without the leader. Neither is late."""
        leader, members = self.members[0], self.members

        def excludes(rank: int) -> bool:
            return (rank != leader and rank in members) if self.rank == 0 else rank == leader

        # A guard on a background thread, such as a logger's, keeps no rank from a collective.
        guards = self.state.guards if threading.get_ident() == self.state.thread else []
        guards.append(Guard(name, self, excludes))
        try:
            yield
        finally:
            guards.pop()

    def check_rank(self, name: str, rank: int) -> int:
        if not hasattr(rank, "__index__") or not 0 <= rank < self.size:
            raise UsageError(
                f"{name}={rank!r} is not a rank of this context, which has {self.size}. Give a "
                f"number from 0 to {self.size - 1}."
            )
        return int(rank)


def outside_block(what: str) -> UsageError:
    return UsageError(
        f"{what} needs an open context. Use it inside `with DistributedContext.auto() as ctx:`, "
        "or after ctx.open(), in the process that opened it."
    )
