"""Ranks as threads that take turns, in an order that is the same on every run.

One rank runs at a time, with its own random state. It gives up its turn where it would wait for
others. Once all that it waits for have come, they communicate together, and queue for turns
again. When no rank can run, that is a deadlock, and is known at once.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from distctx._internal import random_state
from distctx.errors import DistctxError
from distctx.health import reports
from distctx.health.rank.state import RankState
from distctx.health.watching import activity

_CPU = torch.device("cpu")


class Turns:
    """Decides which of `size` ranks runs.

    Attributes:
        failure: The job's first failure, which every rank is given.
    """

    def __init__(self, size: int) -> None:
        self._states: dict[int, RankState] = {}
        self._lock = threading.RLock()
        self._gates = [threading.Semaphore(0) for _ in range(size)]
        self._random: dict[int, Any] = {}
        self._running: int | None = None
        self._ready = set(range(size))
        self._communicating: set[int] = set()
        self._waiting: dict[int, tuple[Hashable, str]] = {}
        self._arrived: dict[Hashable, int] = {}
        self.failure: DistctxError | None = None

    def start(self) -> None:
        """Let rank 0 begin."""
        with self._lock:
            self._pass_on()

    @contextlib.contextmanager
    def lifetime(self, state: RankState) -> Iterator[None]:
        """Wait for a rank's first turn, and pass the turn on when the rank ends."""
        self._gates[state.rank].acquire()
        with self._lock:
            self._states[state.rank] = state
            state.failure.subscribe(self.fail)
            if self.failure is not None:
                state.failure.record(self.failure)
        random_state.seed_host(state.rank)  # unseeded ranks differ, as processes do, yet repeat
        try:
            yield
        finally:
            with self._lock:
                self._running = None
                self._pass_on()

    @contextlib.contextmanager
    def together(
        self, rank: int, members: Sequence[int], key: Hashable, what: str
    ) -> Iterator[None]:
        """Run the body on all of `members` at once, when each has come with an equal `key`."""
        state = self._states[rank]
        state.failure.check()
        if len(members) == 1:
            yield
            return
        self._random[rank] = random_state.capture(_CPU)
        with self._lock:
            self._running, self._waiting[rank] = None, (key, what)
            self._arrived[key] = self._arrived.get(key, 0) + 1
            if self._arrived[key] == len(members):
                del self._arrived[key]
                self._communicating.update(members)
                for member in members:
                    del self._waiting[member]
                    self._gates[member].release()
            self._pass_on()
        self._gates[rank].acquire()
        try:
            if rank not in self._communicating:
                state.failure.throw()
            yield
        finally:
            self._queue(rank)
            random_state.restore(self._random.pop(rank), _CPU)

    def fail(self, failure: DistctxError) -> None:
        """Fail the job, and wake the ranks that wait. This is the watchdog's part."""
        with self._lock:
            if self.failure is None:
                self.failure = failure
                for state in self._states.values():
                    state.failure.record(failure)
                self._ready.update(self._waiting)
                self._waiting.clear()

    def _queue(self, rank: int) -> None:
        with self._lock:
            if rank not in self._communicating:
                return  # woken by a failure, with the turn in hand
            self._communicating.remove(rank)
            self._ready.add(rank)
            self._pass_on()
        self._gates[rank].acquire()

    def _pass_on(self) -> None:
        if self._running is not None or self._communicating:
            return
        if self._waiting and not self._ready:
            self.fail(self._deadlock())
        if self._ready:
            self._running = min(self._ready)
            self._ready.remove(self._running)
            self._gates[self._running].release()

    def _deadlock(self) -> DistctxError:
        statuses = [
            activity.own_status(self._states[rank], True, what)
            for rank, (_, what) in self._waiting.items()
        ]
        return reports.different_paths(reports.merge_statuses(statuses))
