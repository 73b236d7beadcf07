"""A set of ranks, and the state that all groups with the same members share."""

from __future__ import annotations

import gc
import hashlib
import weakref
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager

from distctx._internal.ranks import name_ranks
from distctx.collectives.claims import IterationLog, PendingClaims
from distctx.collectives.stragglers import StragglerDetector
from distctx.errors import UsageError
from distctx.health.rank.state import Guard, Progress, RankState
from distctx.health.rank.stopwatch import Seconds
from distctx.transport.exchange import Links

# Once this many lanes are in use, a garbage collection is run to try to free one.
_LANES_BEFORE_COLLECTING = 4


class LaneTable:
    """Records which model of a set of ranks syncs its gradients in which lane. See `lane`.

    Attributes:
        order: A digest of the order in which the lanes have synced. Every exchange compares it.
    """

    def __init__(self, channel: str, members: Sequence[int], progress: Progress) -> None:
        self.order = 0
        self._channel, self._members, self._progress = channel, members, progress
        self._holders: list[weakref.ref[object]] = []
        self._last_step: Hashable = None
        self._next_step: dict[Hashable, Hashable] = {}

    def channel(self, lane: int) -> str:
        """The channel on which the lane's syncs are counted."""
        return f"{self._channel}/{lane}"

    def free(self) -> set[int]:
        """The lanes that a new model could take: those of dropped models, and one new lane."""
        if len(self._holders) >= _LANES_BEFORE_COLLECTING and all(
            holder() for holder in self._holders
        ):
            gc.collect()  # a dropped model is usually part of a reference cycle
        let_go = {lane for lane, holder in enumerate(self._holders) if holder() is None}
        return let_go | {len(self._holders)}

    def assign(self, lane: int, holder: object) -> None:
        """Give one of the `free` lanes to `holder`, for as long as that object lives."""
        self._holders[lane : lane + 1] = [weakref.ref(holder)]
        self._progress.open_channel(self.channel(lane), self._members)

    def note_sync(self, lane: int) -> None:
        """Add a sync to `order`."""
        self.order = (self.order * 31 + lane + 1) % (2**61 - 1)

    def was_expected(self, step: Hashable) -> bool:
        """Record a step, and say whether it also followed the previous step last time."""
        expected, self._next_step[self._last_step] = self._next_step.get(self._last_step), step
        self._last_step = step
        return step == expected

    def describe(self) -> str:
        """The syncs so far, for a report."""
        counts = self._progress.counts
        each = "+".join(str(counts[self.channel(lane)]) for lane in range(len(self._holders)))
        return f"{each or 0} gradient syncs (order {self.order % 0x10000:04x})"


def channel_name(members: Sequence[int]) -> str:
    """The name of the channel of these ranks' collective calls. It is the same on every rank."""
    return hashlib.sha256(repr(list(members)).encode()).hexdigest()[:10]


class Communicator:
    """One set of ranks, with its connections and its single sequence of collective calls.

    On a single node, `ctx` and `ctx.node` are two groups over the same communicator. So if one rank
    calls `ctx` while another calls `ctx.node`, they get a mismatch error instead of hanging.

    Attributes:
        members: The ranks, numbered as in the whole job, in order.
        channel: The channel on which their calls are counted.
        links: Their connections, or None once the `with` block has ended.
        lanes: Which of their models syncs in which lane.
        claims: What the next exchange will compare.
        pace: Compares their speeds, to find a straggler.
        passes: This rank's iterations over loaders whose length may differ from rank to rank.
        last_timings: This rank's stopwatch at the last `ctx.timings()`.
        warned_of_lines: The pairs of lines for which a `DivergenceWarning` has been given.
        users: The objects that need the connections. They stay open while any of these lives.
    """

    def __init__(self, members: Sequence[int], links: Links, progress: Progress) -> None:
        self.members = members
        self.channel = channel_name(members)
        self.links: Links | None = links
        self.lanes = LaneTable(self.channel, members, progress)
        self.claims = PendingClaims()
        self.pace = StragglerDetector()
        self.passes = IterationLog()
        self.last_timings = Seconds()
        self.warned_of_lines: set[frozenset[str]] = set()
        self.users: weakref.WeakSet[object] = weakref.WeakSet()
        progress.open_channel(self.channel, members)

    @property
    def is_dropped(self) -> bool:
        """Whether nothing on this rank can use these connections any more."""
        return not self.users

    def pin(self) -> None:
        """Stay connected until the `with` block ends, for a user whose lifetime is unknown."""
        self.users.add(self)

    def close(self) -> None:
        """Drop the connections, even though models and loaders still refer to this object."""
        self.links = None


class Group:
    """The ranks behind one context, as one of them sees them: the whole job, a node or a split.

    Attributes:
        label: How a report tells this group's calls from the whole job's: "", "node." or "split.".
        communicator: Its connections, shared with any other group of the same members.
        state: This rank's state.
        members: The members' ranks in the whole job, in order.
        rank: This rank's index in `members`.
        size: The number of members.
        device: This rank's device.
    """

    def __init__(self, label: str, communicator: Communicator, state: RankState) -> None:
        self.label = label
        self.communicator = communicator
        self.state = state
        self.members = communicator.members
        self.rank = self.links.rank
        self.size = self.links.size
        self.device = self.links.device
        communicator.users.add(self)

    @property
    def is_open(self) -> bool:
        """Whether the `with` block is still open, and this process is the one that opened it."""
        return self.communicator.links is not None and not self.state.forked

    @property
    def links(self) -> Links:
        """The connections, for code that knows the group to be open."""
        links = self.communicator.links
        assert links is not None
        return links

    def check_open(self, what: str) -> None:
        """Raise the job's failure if there is one, or a `UsageError` if the group is not open."""
        self.state.failure.check()
        if self.state.forked:
            raise UsageError(
                f"{what} was called in a forked child, such as a loader worker. Only the process "
                "that opened the context is a rank, so make the call there."
            )
        if not self.is_open:
            raise outside_block(what)

    def check_rank(self, name: str, rank: int) -> int:
        """Return `rank` as an int, if it is in this group. `name` is the argument's name."""
        if not hasattr(rank, "__index__") or not 0 <= rank < self.size:
            raise UsageError(
                f"{name}={rank!r} is not a rank of this context, which has {self.size}. Give a "
                f"number from 0 to {self.size - 1}."
            )
        return int(rank)

    def guarding(
        self, name: str, alone: int = 0, is_exclusive: bool = False
    ) -> AbstractContextManager[None]:
        """Mark code that rank `alone` runs without the others, or the others without that rank.

        While a rank is inside, the ranks that wait for it have no deadline, and a collective call
        that needs both sides raises an error. `is_exclusive` says that the other side never runs
        the same code, not even at another time.
        """
        members, lone_member = self.members, self.members[alone]

        def excludes(rank: int) -> bool:
            if self.rank == alone:
                return rank != lone_member and rank in members
            return rank == lone_member

        return self.state.inside_guard(Guard(name, self, excludes, is_exclusive))

    def blocking_guard(self) -> Guard | None:
        """A guard that this rank is inside, and that makes a collective on this group impossible.

        The group's own guard counts even if the group has only one rank, so that a single process
        refuses the same calls that several would.
        """
        for guard in self.state.guards:
            if guard.owner is self or any(map(guard.excludes, self.members)):
                return guard
        return None

    def is_alone(self) -> bool:
        """Whether this rank is in code that other members of this group never run."""
        exclusive = [guard for guard in self.state.guards if guard.is_exclusive]
        return any(guard.excludes(rank) for guard in exclusive for rank in self.members)

    def refuse_in_guard(self, what: str) -> None:
        """Raise `UsageError` if `what`, which needs every member, could only hang here."""
        if guard := self.blocking_guard():
            others = list(filter(guard.excludes, self.members))
            who = name_ranks(others) if others else "the other ranks of a larger job"
            raise UsageError(
                f"{what} was called inside {guard.name}, where {who} would never join it. Move "
                "it out of the guard."
            )


def outside_block(what: str) -> UsageError:
    """The error for using `what` while no context is open."""
    return UsageError(
        f"{what} needs an open context. Use it inside `with DistributedContext.auto() as ctx:`, "
        "or after ctx.open(), in the process that opened it."
    )
