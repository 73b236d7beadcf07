"""After `ctx.open()`, the end of the program is the exit of the block."""

from __future__ import annotations

import atexit
import os
import sys
import traceback
from collections.abc import Callable
from types import TracebackType

#: Those of this process, oldest first.
_open: list[ProgramEnd] = []


def leave_open_blocks(error: BaseException) -> BaseException:
    """Leave what `open()` has entered as `with` would, and return the error that then stands."""
    for end in reversed(_open.copy()):
        error = end.leave_with(error)
    return error


class ProgramEnd:
    """Calls `leave` when the program ends, with its uncaught exception if it has one."""

    def __init__(self, leave: Callable[[BaseException | None], None]) -> None:
        self._leave = leave
        self._pid: int | None = os.getpid()
        self._previous = sys.excepthook
        sys.excepthook = self._uncaught
        atexit.register(self._finished)
        _open.append(self)

    def close(self) -> None:
        """Take the hooks out again."""
        atexit.unregister(self._finished)
        if sys.excepthook == self._uncaught:
            sys.excepthook = self._previous
        self._pid = None
        _open.remove(self)

    def leave_with(self, error: BaseException) -> BaseException:
        """Leave the block, and return `error`, or the first cause if it is only a symptom."""
        try:
            if self._pid == os.getpid():
                self._leave(error)
        except Exception as cause:
            cause.__context__ = None if cause is error else error
            return cause
        return error

    def _uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        interactive = hasattr(sys, "ps1") or sys.flags.interactive
        if not interactive and (cause := self.leave_with(error)) is not error:
            kind, error, trace = type(cause), cause, cause.__traceback__
        self._previous(kind, error, trace)

    def _finished(self) -> None:
        try:
            if self._pid == os.getpid():
                self._leave(None)
        except BaseException:
            # An exception out of an atexit function would leave the exit status at 0.
            traceback.print_exc()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(1)
