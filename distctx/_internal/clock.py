"""A clock that does not advance while the process is suspended."""

import time
from collections.abc import Iterator

_LONGEST_STEP = 1.0


class Clock:
    """Counts at most a second between readings, so a suspended job misses none of its deadlines."""

    def __init__(self) -> None:
        self._last = time.monotonic()
        self._now = 0.0

    def now(self) -> float:
        """Seconds since the clock was made. Read it at least once a second."""
        last, self._last = self._last, time.monotonic()
        self._now += min(self._last - last, _LONGEST_STEP)
        return self._now


def polls() -> Iterator[float]:
    """Yield the seconds waited so far, forever, sleeping longer the longer it has been."""
    clock = Clock()
    while True:
        waited = clock.now()
        yield waited
        time.sleep(min(0.0005 + waited / 10, 0.1))
