"""What one rank is doing, shared between its own thread and its watchdog."""

from __future__ import annotations

import copy
import signal
import socket
import sys
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from distctx.errors import DistctxError, RankFailure
from distctx.health import reports
from distctx.timeouts import Timeouts

# How long a broken connection may wait for the report that explains it.
_EXPLANATION_WAIT = 2.0


class Wait:
    """The `number`th operation on a channel, which this rank has begun and not finished."""

    #: Waits for a live rank with no deadline and no warning.
    patient = False
    #: Replaces `Timeouts.collective`.
    limit: float | None = None
    #: The exception that the rank was handling when it began.
    handling: BaseException | None = None

    def __init__(self, channel: str, number: int, what: str, line: str) -> None:
        self.channel = channel
        self.number = number
        self.what = what
        self.line = line


class Guard(NamedTuple):
    """A stretch of code that some ranks of `group` stay out of."""

    name: str
    group: object
    excludes: Callable[[int], bool]


class RankState:
    def __init__(self, rank: int, timeouts: Timeouts) -> None:
        self.rank = rank
        self.timeouts = timeouts
        self.host = socket.gethostname()
        self.thread = threading.get_ident()
        #: A channel is a group's collectives, or its gradient syncs.
        self.members: dict[str, Sequence[int]] = {}
        self.counts: dict[str, int] = {}
        self.wait: Wait | None = None
        self.guards: list[Guard] = []
        self.seed = 0
        self.warned: set[object] = set()
        self.forked = False
        #: False for the simulated and fake ranks of a test.
        self.owns_process = True
        #: What a scheduler may send to the whole job, loader workers included.
        self.warning_signals: set[int] = {signal.SIGTERM, signal.SIGUSR1}
        #: A test has caught the failure on purpose, so the exit need not raise it again.
        self.expected = False
        #: An exception that was already being handled when the block opened.
        self.ambient = sys.exc_info()[1]
        self.failure: DistctxError | None = None
        #: Whether the user's code has been given the failure, as an error or an interrupt.
        self.delivered = False
        self.on_failure: Callable[[DistctxError], None] = lambda failure: None
        self._own_error: BaseException | None = None
        self._failed = threading.Event()
        self._lock = threading.RLock()

    def open_channel(self, channel: str, members: Sequence[int]) -> None:
        self.members[channel] = members
        self.counts.setdefault(channel, 0)

    def fail(self, failure: DistctxError) -> None:
        """Record the first cause. A later symptom never replaces it."""
        with self._lock:
            if self.failure is not None:
                return
            if isinstance(failure, RankFailure) and failure.rank == self.rank and self.wait:
                self._own_error = self.wait.handling
            self.failure = failure
        self._failed.set()
        self.on_failure(failure)

    def blame_self(self, error: BaseException) -> None:
        self.delivered = True
        self.fail(reports.raised(self.rank, self.host, error))

    def check(self) -> None:
        if self.failure is not None:
            self.raise_failure()

    def pause(self, waited: float) -> None:
        """For a wait with no limit of its own, which only the job's failure ends."""
        self.check()

    def raise_failure(self) -> NoReturn:
        assert self.failure is not None
        self.delivered = True
        raise self._own_error or copy.copy(self.failure)

    def explains(self, error: BaseException) -> bool:
        """Whether `error` is only what a failure elsewhere looks like from here."""
        return reports.is_symptom(error) and self._failed.wait(_EXPLANATION_WAIT)
