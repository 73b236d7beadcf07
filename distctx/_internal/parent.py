"""A rank's connection to its supervisor, if `distctx run` or `spawn` has started it.

Each message is one line of JSON: a list of the message's name and its fields.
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
_links: list[socket.socket] = []


def connect(link: socket.socket, parents_pid: int) -> None:
    """Talk to the supervisor through `link`, and have this process end when the supervisor does."""
    _links[:] = [link]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parents_pid:
        os._exit(1)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent ends, so that we can wait for it."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def tell(*message: Any) -> None:
    """Send a message to the supervisor. Without a supervisor, this does nothing."""
    for link in _links:
        with contextlib.suppress(OSError):
            link.sendall(json.dumps(message).encode() + b"\n")


def wait_for_permission_to_exit() -> bool:
    """Wait until the supervisor lets this failed rank exit. For a restart, it kills it instead.

    Returns:
        Whether this rank should print its error. Only the rank at fault does.
    """
    for link in _links:
        with contextlib.suppress(OSError):
            return not link.recv(64).startswith(b"[false")
    return True


def is_connected() -> bool:
    """Whether this process is a supervised rank, and not a child of one."""
    return bool(_links)


def _disconnect() -> None:
    while _links:
        os.close(_links.pop().detach())


os.register_at_fork(after_in_child=_disconnect)
