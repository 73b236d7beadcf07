"""Letting the watchdog hear of a signal while the main thread is blocked in C++.

Python runs a signal's handler only once the main thread is back in Python code. But it writes the
signal's number at once to the *wake-up descriptor*, of which a process has just one. An event loop
takes that for itself, and asyncio then leaves -1 behind, not what it found. Only the main thread
can set it again, and that may go straight into a blocking call. So for the length of the block
`signal.set_wakeup_fd` is wrapped: others get the descriptor whenever they ask, and when they give
it up it returns to the watchdog.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

_NONE = -1


@contextlib.contextmanager
def whenever_free(ours: int) -> Iterator[None]:
    """Have signal numbers written to `ours` while nobody else wants them. Main thread only."""
    plain, owner = signal.set_wakeup_fd, os.getpid()

    def set_wakeup_fd(descriptor: int, /, **options: Any) -> int:
        if descriptor == _NONE and owner == os.getpid():
            previous = plain(ours, warn_on_full_buffer=False)
        else:
            previous = plain(descriptor, **options)
        return _NONE if previous == ours else previous

    set_wakeup_fd(set_wakeup_fd(_NONE))
    signal.set_wakeup_fd = set_wakeup_fd
    try:
        yield
    finally:
        owner = 0
        if signal.set_wakeup_fd is set_wakeup_fd:
            signal.set_wakeup_fd = plain
        if threading.current_thread() is threading.main_thread():
            plain(set_wakeup_fd(_NONE))
        ours = _NONE  # a module that was imported meanwhile may keep the wrapper
