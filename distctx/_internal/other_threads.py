"""Reading the stack of a thread that is running.

Python makes the object for a frame only when it is asked for, and in 3.11 making one can start the
garbage collector. A finalizer may then let the other thread run and return from that very frame,
and the interpreter crashes on the freed memory. So the collector is paused while we read, and the
whole stack is read at once. Do not follow `f_back` from a frame that came from here.
"""

import contextlib
import gc
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

#: A thread's frames, innermost first. Empty if it runs no Python code.
Stack = list[FrameType]

_pause = threading.RLock()
# A child that was forked during a pause, such as a loader's worker, would never collect again.
os.register_at_fork(
    before=_pause.acquire, after_in_parent=_pause.release, after_in_child=_pause.release
)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    with _pause:
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_enabled:
                gc.enable()


def stack_of(thread: int) -> Stack:
    """The frames that the thread with this identifier is running now."""
    stack = []
    with _collector_paused():
        frame = sys._current_frames().get(thread)
        while frame is not None:
            stack.append(frame)
            frame = frame.f_back
    return stack


def locals_of(frame: FrameType) -> dict[str, Any]:
    """The variables of a frame from `stack_of`."""
    with _collector_paused():
        return dict(frame.f_locals)
