"""Dividing a rank's time into computing, loading data, and waiting for other ranks.

The rank says when it begins and ends to load or to wait, and all the rest counts as computing. On a
GPU the host does not wait in a gradient sync: the device does, later. There a pair of events around
each sync measures it, and is read once the device has passed both, so that nothing waits for that.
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
    """How long a rank has spent on each."""

    compute: float = 0.0
    data: float = 0.0
    waiting: float = 0.0

    def since(self, earlier: Seconds) -> Seconds:
        """What was added after `earlier`."""
        return Seconds(*(max(now - then, 0.0) for now, then in zip(self, earlier, strict=True)))


class Stopwatch:
    """One rank's. Its own thread and autograd's write it, and any thread may read it."""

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
        """Count from now on as `activity`, and return the one before."""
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
        """Begin to wait for tensors, on the host or else on the device. See `end_transfer`."""
        device = self._device
        if device is None:
            return self.switch(WAITING)
        if not getattr(device, "is_current_stream_capturing", bool)():
            self._begun = self._mark()
        return self._activity

    def end_transfer(self, before: int) -> None:
        """End the wait, given what `begin_transfer` returned."""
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
        """Count the body as a wait for tensors."""
        before = self.begin_transfer()
        try:
            yield
        finally:
            self.end_transfer(before)

    def load(self, fetch: Any, *args: Any) -> Any:
        """Return `fetch(*args)`, counted as data unless some other thread calls it."""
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
