"""Print and log from the watchdog, without letting the user's streams or logging block it.

stderr may be closed, or be a pipe that is broken or full. A log filter may raise on a thread that
it does not know, and a stuck rank may hold a handler's lock. So each message is written by a thread
of its own. The caller waits briefly for that thread and then goes on without it.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable

from distctx._internal.terminal import logger

_STDERR = 2
_WAIT_FOR_A_WARNING = 0.2
_WAIT_BEFORE_EXIT = 2.0


def warn(text: str) -> None:
    """Log a warning, or print it to stderr if logging raises."""
    _on_a_thread(_log, text, _WAIT_FOR_A_WARNING)


def print_before_exit(text: str) -> None:
    """Write straight to stderr and not to a logger, because the process may be about to end."""
    _on_a_thread(_print, text, _WAIT_BEFORE_EXIT)


def _on_a_thread(write: Callable[[str], None], text: str, wait: float) -> None:
    thread = threading.Thread(target=write, args=(text,), name="distctx-output", daemon=True)
    with contextlib.suppress(RuntimeError):  # the process has no thread to spare
        thread.start()
        thread.join(wait)


def _log(text: str) -> None:
    try:
        logger.warning(text)
    except Exception:
        _print(text)


def _print(text: str) -> None:
    try:
        sys.stderr.write(f"{text}\n")
        sys.stderr.flush()
    except Exception:
        with contextlib.suppress(OSError):
            os.write(_STDERR, f"{text}\n".encode(errors="replace"))
