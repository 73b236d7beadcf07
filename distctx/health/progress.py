"""How far a rank has come, and where it is waiting."""

from __future__ import annotations

from collections.abc import Sequence


class Wait:
    """An operation that a rank has begun, and cannot finish without other ranks.

    Attributes:
        channel: The sequence of operations that it belongs to.
        what: The call, as a report shows it.
        line: The user's line that made the call.
        number: Its place in the channel, counted from 1. `Progress.begin` sets it.
        patient: Whether it waits for a live rank with no deadline.
        limit: Seconds that replace `Timeouts.collective`.
        handling: The exception that the rank was handling when it began.
    """

    number = 0
    patient = False
    limit: float | None = None
    handling: BaseException | None = None

    def __init__(self, channel: str, what: str, line: str) -> None:
        self.channel = channel
        self.what = what
        self.line = line


class Progress:
    """Counts a rank's operations. The rank's thread writes this, and its watchdog reads it.

    A *channel* is one sequence of operations that a set of ranks must go through alike: the
    collective calls of a group, or the gradient syncs of one model.

    Attributes:
        members: The ranks of each channel.
        counts: How many operations this rank has begun on each channel.
        wait: The operation that it is in now, if any.
    """

    def __init__(self) -> None:
        self.members: dict[str, Sequence[int]] = {}
        self.counts: dict[str, int] = {}
        self.wait: Wait | None = None

    def open_channel(self, channel: str, members: Sequence[int]) -> None:
        """Start counting on `channel`. Opening it again keeps its count."""
        self.members[channel] = members
        self.counts.setdefault(channel, 0)

    def begin(self, wait: Wait) -> None:
        """Say "I am waiting here", until `end`."""
        wait.number = self.counts[wait.channel] = self.counts[wait.channel] + 1
        self.wait = wait

    def end(self) -> None:
        """Say that the wait is over."""
        self.wait = None

    def total(self) -> int:
        """How many operations this rank has begun, on all channels together."""
        return sum(self.counts.values())
