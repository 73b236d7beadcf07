"""Divide a rank's time into computing, loading data, and waiting for other ranks.

The rank marks the start and the end of each load and each wait, and all other time counts as
computing. On a GPU, the host does not wait in a gradient sync; the device waits, some time later.
So there a pair of events is recorded around each sync. The pair is read only once the device has
passed both events, so measuring never blocks the host.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

import torch

COMPUTE, DATA, WAITING = range(3)


class Seconds(NamedTuple):
    """The seconds that a rank has spent on each activity."""

    compute: float = 0.0
    data: float = 0.0
    waiting: float = 0.0

    def since(self, earlier: Seconds) -> Seconds:
        """The time that was added to each activity after the reading `earlier`."""
        return Seconds(*(max(now - then, 0.0) for now, then in zip(self, earlier, strict=True)))


class Stopwatch:
    """Times one rank. Its own thread and autograd's write this, and any thread may read it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._device: Any = None
        self._begun: Any = None
        self._event_pairs: collections.deque[tuple[Any, Any]] = collections.deque()
        self._activity = COMPUTE
        self._totals, self._since = [0.0, 0.0, 0.0], perf_counter()
        self._is_started = False

    def start(self, device: torch.device) -> None:
        """Count from zero, for a rank that computes on `device`."""
        self._totals, self._since = [0.0, 0.0, 0.0], perf_counter()
        self._device = None if device.type == "cpu" else torch.get_device_module(device)
        self._is_started = True

    def switch(self, activity: int) -> int:
        """Count the time from now on as `activity`, and return the previous activity."""
        now, before = perf_counter(), self._activity
        self._totals[before] += now - self._since
        self._since, self._activity = now, activity
        return before

    def read(self) -> Seconds:
        """The totals up to now. They are zero until `start`, so that connecting does not count."""
        if not self._is_started:
            return Seconds()
        totals = list(self._totals)
        totals[self._activity] += max(perf_counter() - self._since, 0.0)
        return Seconds(*totals)

    def begin_transfer(self) -> int:
        """Start timing a tensor transfer, on the device if there is one. See `end_transfer`."""
        device = self._device
        if device is None:
            return self.switch(WAITING)
        if not getattr(device, "is_current_stream_capturing", bool)():
            self._begun = self._mark()
        return self._activity

    def end_transfer(self, before: int) -> None:
        """Stop timing a wait. `before` is what `begin_transfer` or `switch` returned."""
        self.switch(before)
        if self._begun is None:
            return
        pairs = self._event_pairs
        pairs.append((self._begun, self._mark()))
        self._begun = None
        while pairs and pairs[0][1].query():
            begun, ended = pairs.popleft()
            waited = begun.elapsed_time(ended) / 1000
            self._totals[WAITING] += waited
            self._totals[COMPUTE] -= waited

    @contextlib.contextmanager
    def transferring(self) -> Iterator[None]:
        """Time the body of the `with` statement as a tensor transfer."""
        before = self.begin_transfer()
        try:
            yield
        finally:
            self.end_transfer(before)

    def load(self, fetch: Any, *args: Any) -> Any:
        """Return `fetch(*args)`. On the rank's own thread, the time counts as loading data."""
        if threading.get_ident() != self._thread:
            return fetch(*args)
        before = self.switch(DATA)
        try:
            return fetch(*args)
        finally:
            self.switch(before)

    def _mark(self) -> Any:
        event = self._device.Event(enable_timing=True)
        event.record()
        return event
