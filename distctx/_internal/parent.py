"""A rank's line to the process of `distctx run` or `spawn` that has started it, if any.

Each message is one line of JSON: a list of its name and its fields.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import socket
import sys
from typing import Any

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_lines: list[socket.socket] = []


def connect(line: socket.socket, parents_pid: int) -> None:
    """Make `line` this process's, and have the process end when its parent does."""
    _lines[:] = [line]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parents_pid:
        os._exit(1)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent ends, and so able to wait for it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def tell(*message: Any) -> None:
    """Send the parent a message. Without a parent this does nothing."""
    for line in _lines:
        with contextlib.suppress(OSError):
            line.sendall(json.dumps(message).encode() + b"\n")


def wait_for_leave() -> bool:
    """Wait until the parent lets this rank go on to its exit. It may end the rank instead.

    Returns:
        Whether the rank should print its error, which only the one at fault does.
    """
    for line in _lines:
        with contextlib.suppress(OSError):
            return not line.recv(64).startswith(b"[false")
    return True


def is_connected() -> bool:
    """Whether this process is a supervised rank, and not a child of one."""
    return bool(_lines)


def _disconnect() -> None:
    while _lines:
        os.close(_lines.pop().detach())


os.register_at_fork(after_in_child=_disconnect)
