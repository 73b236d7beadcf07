"""A set of ranks, as one of them sees it."""

from __future__ import annotations

from contextlib import AbstractContextManager

from distctx._internal.ranks import name_ranks
from distctx.collectives.communicator import Communicator
from distctx.errors import UsageError
from distctx.health.rank.guard_stack import Guard
from distctx.health.rank.state import RankState
from distctx.transport.links import Links


class Group:
    """The ranks behind one context: the whole job, a node or a split. It never changes.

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
        communicator.keep_for(self)

    @property
    def is_open(self) -> bool:
        """Whether the block is still open, and this process is the one that opened it."""
        return self.communicator.links is not None and not self.state.forked

    @property
    def links(self) -> Links:
        """The connections, for code that knows the group to be open."""
        links = self.communicator.links
        assert links is not None
        return links

    def check_open(self, what: str) -> None:
        """Raise the job's failure if there is one, or else refuse `what` outside the block."""
        self.state.failure.check()
        if self.state.forked:
            raise UsageError(
                f"{what} was called in a forked child, such as a loader worker. Only the process "
                "that opened the block is a rank; make the call there."
            )
        if not self.is_open:
            raise outside_block(what)

    def check_rank(self, name: str, rank: int) -> int:
        """`rank` as an int, if it is one of this group's. `name` is the argument that gave it."""
        if not hasattr(rank, "__index__") or not 0 <= rank < self.size:
            raise UsageError(
                f"{name}={rank!r} is not a rank of this context, which has {self.size}. Give a "
                f"number from 0 to {self.size - 1}."
            )
        return int(rank)

    def guarding(
        self, name: str, alone: int = 0, is_exclusive: bool = False
    ) -> AbstractContextManager[None]:
        """Mark code that rank `alone` runs without the rest, or the rest without it.

        Neither side is late while it lasts, and a collective call that needs both is refused.
        `is_exclusive` says that the other side does not run the same code at another time.
        """
        members, lone_member = self.members, self.members[alone]

        def excludes(rank: int) -> bool:
            if self.rank == alone:
                return rank != lone_member and rank in members
            return rank == lone_member

        return self.state.guards.inside(Guard(name, self, excludes, is_exclusive))

    def blocking_guard(self) -> Guard | None:
        """A guard that this rank is inside, and that keeps a member of this group out."""
        return self.state.guards.blocking(self, self.members)

    def is_alone(self) -> bool:
        """Whether this rank is in code that other members of this group never run."""
        return self.state.guards.keeps_out_for_good(self.members)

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
    """The error for `what` being used while no block is open."""
    return UsageError(
        f"{what} needs an open context. Use it inside `with DistributedContext.auto() as ctx:`, "
        "or after ctx.open(), in the process that opened it."
    )
