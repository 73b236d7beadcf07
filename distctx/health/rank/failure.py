"""The first failure of the job that a rank has heard of."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from typing import NoReturn

from distctx.errors import DistctxError, RankFailure
from distctx.health import reports
from distctx.health.rank.progress import Progress

# How long a broken connection may wait for the report that explains it.
_EXPLANATION_WAIT = 2.0


class FirstFailure:
    """Keeps the cause of a failure, so that the symptoms which follow never replace it.

    One rank's error soon breaks connections on all the others. Whichever report arrives first is
    the closest to the cause, and later ones are dropped. Any thread may record one.

    Attributes:
        error: The failure, or None while the job is healthy.
        delivered: Whether the user's code has been given it, as an error or as an interrupt.
        is_passing: Says whether an exception of this rank's is worth a restart.
    """

    def __init__(self, rank: int, host: str, progress: Progress) -> None:
        self.error: DistctxError | None = None
        self.delivered = False
        self.is_passing: Callable[[BaseException], bool] = lambda exception: False
        self._rank, self._host, self._progress = rank, host, progress
        self._own_exception: BaseException | None = None
        self._listeners: list[Callable[[DistctxError], None]] = []
        self._recorded = threading.Event()
        self._lock = threading.RLock()

    def subscribe(self, listener: Callable[[DistctxError], None]) -> None:
        """Have `listener` called with the failure, on the thread that records it."""
        self._listeners.append(listener)

    def record(self, error: DistctxError) -> None:
        """Keep `error`, unless there is a failure already."""
        with self._lock:
            if self.error is not None:
                return
            wait = self._progress.wait
            if isinstance(error, RankFailure) and error.rank == self._rank and wait:
                # This rank made a collective call while it handled an exception, as `finally`
                # does. It should see that exception again, and not a report about itself.
                self._own_exception = wait.handling
            self.error = error
        self._recorded.set()
        for listener in self._listeners:
            listener(error)

    def blame_self(self, exception: BaseException) -> None:
        """Record that this rank raised `exception`, which its own code has therefore seen."""
        self.mark_delivered()
        self.record(reports.raised(self._rank, self._host, exception, self.is_passing(exception)))

    def mark_delivered(self) -> None:
        """Note that the user's code needs no interrupt any more."""
        self.delivered = True

    def check(self) -> None:
        """Raise the failure, if there is one."""
        if self.error is not None:
            self.throw()

    def throw(self) -> NoReturn:
        """Raise the failure. Each caller gets a copy, with a traceback of its own."""
        assert self.error is not None
        self.mark_delivered()
        raise self._own_exception or copy.copy(self.error)

    def explains(self, exception: BaseException) -> bool:
        """Whether `exception` is only what a failure elsewhere looks like from here."""
        return reports.is_symptom(exception) and self._recorded.wait(_EXPLANATION_WAIT)
