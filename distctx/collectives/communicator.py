"""What all groups with the same members have in common."""

import hashlib
import weakref
from collections.abc import Sequence

from distctx.collectives.claims import PendingClaims
from distctx.collectives.lane_table import LaneTable
from distctx.collectives.passes import PassLog
from distctx.collectives.stragglers import StragglerDetector
from distctx.health.rank.progress import Progress
from distctx.transport.links import Links


def channel_name(members: Sequence[int]) -> str:
    """The name, equal on every rank, of the channel of these ranks' collective calls."""
    return hashlib.sha256(repr(list(members)).encode()).hexdigest()[:10]


class Communicator:
    """One set of ranks, with its connections and its one sequence of calls.

    On a single node, `ctx` and `ctx.node` are two groups over one communicator. That is how a
    call on one that meets a call on the other is found to be a mismatch, and not a hang.

    Attributes:
        members: Their ranks in the whole job, in order.
        channel: The channel on which their calls are counted.
        links: Their connections, or None once the block has ended.
        lanes: Which of their models syncs in which lane.
        claims: What the next exchange will compare.
        pace: How fast each of them is.
        passes: This rank's passes over loaders that may be uneven.
    """

    def __init__(self, members: Sequence[int], links: Links, progress: Progress) -> None:
        self.members = members
        self.channel = channel_name(members)
        self.links: Links | None = links
        self.lanes = LaneTable(self.channel, members, progress)
        self.claims = PendingClaims()
        self.pace = StragglerDetector()
        self.passes = PassLog()
        self._users: weakref.WeakSet[object] = weakref.WeakSet()
        self._pinned = False
        self._pairs_of_lines: set[frozenset[str]] = set()
        progress.open_channel(self.channel, members)

    @property
    def is_dropped(self) -> bool:
        """Whether nothing on this rank can use these connections any more."""
        return not (self._pinned or self._users)

    def keep_for(self, user: object) -> None:
        """Stay connected for as long as `user` lives."""
        self._users.add(user)

    def pin(self) -> None:
        """Stay connected until the block ends, for a user that cannot be followed."""
        self._pinned = True

    def is_new_pair_of_lines(self, one: str, other: str) -> bool:
        """Whether calls from these two lines meet for the first time, which earns a warning."""
        pair = frozenset((one, other))
        is_new = pair not in self._pairs_of_lines
        self._pairs_of_lines.add(pair)
        return is_new

    def close(self) -> None:
        """Let the connections go, even though models and loaders still refer to this object."""
        self.links = None
