"""After `ctx.open()`, the end of the program is the exit of the block."""

from __future__ import annotations

import atexit
import os
import sys
import traceback
from collections.abc import Callable
from types import TracebackType


class ProgramEnd:
    """Calls `leave` when the program ends, with its uncaught exception if it has one."""

    def __init__(self, leave: Callable[[BaseException | None], None]) -> None:
        self._leave = leave
        self._pid: int | None = os.getpid()
        self._previous = sys.excepthook
        sys.excepthook = self._uncaught
        atexit.register(self._finished)

    def close(self) -> None:
        """Take the hooks out again."""
        atexit.unregister(self._finished)
        if sys.excepthook == self._uncaught:
            sys.excepthook = self._previous
        self._pid = None

    def _uncaught(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        interactive = hasattr(sys, "ps1") or sys.flags.interactive
        if self._pid == os.getpid() and not interactive:
            try:
                self._leave(error)
            except Exception as cause:
                cause.__context__ = None if cause is error else error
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
