"""Keeping a scheduler's warning away from a loader's workers.

A scheduler sends SIGTERM to every process of the job, but the rank needs its workers to finish the
step. Blocking or ignoring the signal would be inherited by any program that a worker starts, so
each worker gets a handler that does nothing. The rank then ends its workers with another signal.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Collection, Iterator
from types import FrameType

#: None where there are no real-time signals. Workers there obey SIGTERM as ever.
END = signal.SIGRTMIN if sys.platform == "linux" else None


@contextlib.contextmanager
def blocked(signals: Collection[int]) -> Iterator[None]:
    """Workers that start in here begin with the signals blocked, so none is hit too early."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [*signals, END] if END and signals else [])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore(signals: Collection[int]) -> None:
    """In a worker: ignore `signals`, and exit only when the rank dies or sends `END`."""
    if END is None:
        return
    worker = os.getpid()

    def handle(number: int, frame: FrameType | None) -> None:
        if os.getpid() != worker:  # a child that the dataset has forked
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    for number in signals:
        signal.signal(number, handle)
        signal.siginterrupt(number, False)
    signal.pthread_sigmask(signal.SIG_BLOCK, [END])
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals)
    threading.Thread(target=_end_with_the_rank, args=(END,), daemon=True).start()


def _end_with_the_rank(end: int) -> None:
    parent = os.getppid()
    while os.getppid() == parent and not signal.sigtimedwait([end], 0.25):
        pass
    os._exit(0)
