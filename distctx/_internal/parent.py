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
from collections.abc import Callable, Iterator
from typing import Any

from distctx._internal import forks

_PR_SET_PDEATHSIG = 1
_lines: list[socket.socket] = []


def connect(line: socket.socket, parents_pid: int) -> None:
    """Make `line` this process's, and have the process end when its parent does."""
    _lines[:] = [line]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parents_pid:
        os._exit(1)


def tell(*message: Any) -> None:
    """Send the parent a message. Without a parent this does nothing."""
    for line in _lines:
        with contextlib.suppress(OSError):
            line.sendall(json.dumps(message).encode() + b"\n")


def wait_for_leave() -> None:
    """Wait until the parent lets this rank go on to its exit. It may end the rank instead."""
    for line in _lines:
        with contextlib.suppress(OSError):
            line.recv(1)


def is_connected() -> bool:
    """Whether this process is a supervised rank, and not a child of one."""
    return bool(_lines)


@contextlib.contextmanager
def in_a_block(updates: Callable[[], int]) -> Iterator[None]:
    """Tell the parent for how long this rank would hear of a failure, and then leave by itself."""
    tell("entered")
    try:
        yield
    finally:
        tell("left", updates())


@forks.in_every_child
def _disconnect() -> None:
    while _lines:
        os.close(_lines.pop().detach())
