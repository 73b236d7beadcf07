"""At the end of the program, printing its error and closing contexts that are still open."""

from __future__ import annotations

import atexit
import contextlib
import io
import os
import sys
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any

from distctx._internal import frames, terminal
from distctx.errors import DistctxError

_TURN, _MOST_TURNS = 0.15, 16
#: The hooks of the contexts that `open()` has entered in this process, oldest first.
_open: list[ProgramEnd] = []


def report(error: BaseException, hook: Callable[..., Any], is_shown: bool = True) -> None:
    """Call an excepthook, and write its output in one piece, without distctx's own frames.

    Python writes a traceback line by line, so the tracebacks of several ranks would interleave.
    distctx's frames are kept if it has raised an error that it did not mean to, which may be a bug.
    If `is_shown` is false, the hook still runs, but its output is dropped.
    """
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        hook(type(error), error, error.__traceback__)
    files = [frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_meant = isinstance(error, (DistctxError, FloatingPointError, KeyboardInterrupt))
    is_a_bug = any(map(frames.is_ours, files[-1:])) and not is_meant
    if is_shown:
        text = printed.getvalue()
        terminal.write_to_stderr(text if is_a_bug else frames.without_ours(text))


def _report_uncaught(kind: object, error: BaseException, trace: object) -> None:
    _wait_for_own_turn()
    report(error, sys.__excepthook__)


def _wait_for_own_turn() -> None:
    """Under `srun`, wait until the wall clock gives this task its turn to write.

    Slurm forwards output in pieces of 1 KiB, so even a single write can be cut by another task's.
    The job has failed, so the clock is the only thing that the tasks can still coordinate by.
    """
    with contextlib.suppress(KeyError, ValueError):
        turns = min(int(os.environ["SLURM_STEP_NUM_TASKS"]), _MOST_TURNS)
        start = int(os.environ["SLURM_PROCID"]) % turns * _TURN
        time.sleep((start - time.time()) % (turns * _TURN) if turns > 1 else 0)


def install_report_hook() -> None:
    """After a `with` block has failed, have `report` print the error if nothing catches it."""
    if sys.excepthook is sys.__excepthook__:  # leave the user's own hook, which may be interactive
        sys.excepthook = _report_uncaught


def remove_report_hook() -> None:
    """Undo `install_report_hook`."""
    if sys.excepthook is _report_uncaught:
        sys.excepthook = sys.__excepthook__


def leave_open_blocks(error: BaseException) -> BaseException:
    """Close every context from `open()`, as `with` would, and return the error to report."""
    for end in reversed(_open.copy()):
        error = end.leave_with(error)
    return error


class ProgramEnd:
    """Calls `leave` when the program ends, and passes it the uncaught exception if there is one."""

    def __init__(self, leave: Callable[[BaseException | None], None]) -> None:
        self._leave = leave
        self._pid: int | None = os.getpid()
        self._previous = sys.excepthook
        sys.excepthook = self._uncaught
        atexit.register(self._finished)
        _open.append(self)

    def close(self) -> None:
        """Remove the hooks."""
        atexit.unregister(self._finished)
        if sys.excepthook == self._uncaught:
            sys.excepthook = self._previous
        self._pid = None
        _open.remove(self)

    def leave_with(self, error: BaseException) -> BaseException:
        """Close the context. Return `error`, or the first cause if `error` is only a symptom."""
        try:
            if self._pid == os.getpid():
                self._leave(error)
        except BaseException as cause:  # which may be `error` itself, such as a SystemExit
            cause.__context__ = cause.__context__ if cause is error else error
            return cause
        return error

    def _uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        interactive = hasattr(sys, "ps1") or sys.flags.interactive
        if not interactive and (cause := self.leave_with(error)) is not error:
            kind, error, trace = type(cause), cause, cause.__traceback__
        is_pythons = self._previous is sys.__excepthook__
        (_report_uncaught if is_pythons else self._previous)(kind, error, trace)

    def _finished(self) -> None:
        try:
            if self._pid == os.getpid():
                self._leave(None)
        except BaseException:
            # An exception out of an atexit function would leave the exit status at 0.
            traceback.print_exc()
            terminal.flush_output()
            os._exit(1)
