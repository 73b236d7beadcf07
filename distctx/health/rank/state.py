"""What a rank's own thread and its watchdog both see."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

from distctx.health.rank.failure import FirstFailure
from distctx.health.rank.guard_stack import GuardStack
from distctx.health.rank.progress import Progress
from distctx.timeouts import Timeouts


class RankState:
    """Who a rank is, with the three parts that say how it is doing. Make it on the rank's thread.

    None of this is global, so that the ranks of a test can be threads of one process.

    Attributes:
        rank: Its rank in the whole job.
        host: The name of its host.
        thread: The thread that opened the block.
        failure: The first failure of the job.
        progress: Its counts of operations, and where it waits.
        guards: The leader guards that it is inside.
        timeouts: Those of the innermost block that has any.
        forked: Whether this is the copy in a forked child, such as a loader worker.
    """

    def __init__(self, rank: int, host: str, timeouts: Timeouts) -> None:
        self.rank = rank
        self.host = host
        self.thread = threading.get_ident()
        self.progress = Progress()
        self.failure = FirstFailure(rank, host, self.progress)
        self.guards = GuardStack(self.thread)
        self.timeouts = timeouts
        self.forked = False
        self._handled_before_the_block = sys.exc_info()[1]

    @contextlib.contextmanager
    def using_timeouts(self, timeouts: Timeouts) -> Iterator[None]:
        """Replace the timeouts for the length of a block."""
        before, self.timeouts = self.timeouts, timeouts
        try:
            yield
        finally:
            self.timeouts = before

    def mark_forked(self) -> None:
        """Note that this process is a child of the rank, and so no rank itself."""
        self.forked = True

    def passing_exception(self) -> BaseException | None:
        """The exception being handled now, unless the block was opened while handling it."""
        exception = sys.exc_info()[1]
        return None if exception is self._handled_before_the_block else exception

    def check_while_waiting(self, waited: float) -> None:
        """The `check` for a wait with no limit of its own, which only the job's failure ends."""
        self.failure.check()
