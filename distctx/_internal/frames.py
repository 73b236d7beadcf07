"""Reading the stacks of threads, and finding the user's own lines in them."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import os
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from distctx._internal import terminal

# Reading the stack of a thread that is running.
#
# Python makes the object for a frame only when it is asked for, and in 3.11 making one can start
# the garbage collector. A finalizer may then let the other thread run and return from that very
# frame, and the interpreter crashes on the freed memory. So the collector is paused while we read,
# and the whole stack is read at once. Do not follow `f_back` from a frame that came from here.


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


# Finding the user's line on a stack.


_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EXAMPLES = _PACKAGE + "examples" + os.sep
_LIBRARIES = tuple(f"{os.sep}{name}{os.sep}" for name in ("torch", "deepspeed"))
_NO_LINE = "the end of the program"


def is_ours(filename: str) -> bool:
    """Whether the file is distctx's own. The examples count as the user's."""
    return filename.startswith(_PACKAGE) and not filename.startswith(_EXAMPLES)


@functools.lru_cache(maxsize=4096)
def _user_file(filename: str) -> str | None:
    """Return the file's base name, or None if it belongs to distctx or a layer that calls it."""
    if is_ours(filename) or filename in (contextlib.__file__, threading.__file__):
        return None
    _, installed, inside = filename.rpartition("-packages")
    if installed and inside.startswith(_LIBRARIES):
        return None
    return os.path.basename(filename)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame`, its caller, and so on. For this thread only: see `stack_of`."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def is_called_by(function: Callable[..., object]) -> bool:
    """Return whether `function` is on this thread's stack."""
    code = inspect.unwrap(function).__code__
    return any(frame.f_code is code for frame in outwards(sys._getframe()))


def user_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Like `outwards`, but without the frames of distctx, torch and DeepSpeed."""
    return filter(is_users, outwards(frame))


def is_users(frame: FrameType) -> bool:
    """Return whether `frame` runs the user's code, as opposed to distctx, torch or DeepSpeed."""
    return _user_file(frame.f_code.co_filename) is not None


def user_line(frame: FrameType | None = None) -> str:
    """Describe the innermost user frame at or above `frame`, as in 'train.py:88 in log_metrics'."""
    frame = frame or sys._getframe(1)
    while frame is not None:
        code = frame.f_code
        if name := _user_file(code.co_filename):
            return f"{name}:{frame.f_lineno} in {code.co_name}"
        frame = frame.f_back
    return _NO_LINE


def user_line_in(stack: Stack) -> str:
    """`user_line` for another thread's stack."""
    return next(map(user_line, filter(is_users, stack)), _NO_LINE)


def user_line_of(thread: int) -> str:
    """Like `user_line`, but fall back to `thread` if this thread has no user frame.

    That is the case on the threads that run a GPU's backward pass.
    """
    line = user_line()
    return user_line_in(stack_of(thread)) if line is _NO_LINE else line


def user_stack(stack: Stack, depth: int = 6) -> str:
    """The innermost `depth` user frames, as a traceback shows them."""
    frames = [(each, each.f_lineno) for each in stack if is_users(each)]
    return "".join(traceback.StackSummary.extract(reversed(frames[:depth])).format()).rstrip()


def is_library(filename: str) -> bool:
    """Whether the file belongs to Python or to an installed package."""
    return "-packages" in filename or filename.startswith(os.path.dirname(os.__file__))


def without_ours(trace: str) -> str:
    """Remove distctx's own frames from a formatted traceback, as they do not help the user."""
    wrappers = f"{re.escape(contextlib.__file__)}|.*eval_frame.py.*in _fn"  # that we call through
    ours = f"(?:{re.escape(_PACKAGE)}(?!examples)|{wrappers})"
    return re.sub(rf'(?m)^(.*)  File "{ours}.*\n(?:\1    .*\n)*', "", trace)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning that points at the user's line, however deep in distctx it arises."""
    frames = enumerate(outwards(sys._getframe()), 1)
    depth = next((depth for depth, frame in frames if is_users(frame)), 2)
    terminal.clear_line()
    warnings.warn(message, category, stacklevel=depth)
