"""What a watchdog remembers about one rank that it follows."""

from __future__ import annotations

import math

import attrs

from distctx.health.watching.messages import Heartbeat
from distctx.rendezvous.meeting import Peer


@attrs.define
class Neighbour:
    """A rank whose heartbeats this rank listens to.

    Attributes:
        peer: Who it is, and where it listens.
        heard_at: When it last said anything.
        heartbeat: Its latest, or None before the first.
        dead_at: When a dial that it never answered comes to count as its death.
        host_gone: Whether that dial failed because its host did not answer.
    """

    peer: Peer
    heard_at: float
    heartbeat: Heartbeat | None = None
    dead_at: float = math.inf
    host_gone: bool = False

    @property
    def line(self) -> str:
        """The user's line at which it was last seen."""
        return self.heartbeat.line if self.heartbeat else ""

    @property
    def progress(self) -> int:
        """How many operations it had begun when it was last seen."""
        return sum(self.heartbeat.counts.values()) if self.heartbeat else 0
