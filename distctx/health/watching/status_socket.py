"""The socket through which `distctx status` reaches a rank. This module must not load torch.

It is a Unix socket in Linux's abstract namespace, so it opens no port, and nothing is left of it
when a process is killed. Such a socket has no permissions, so both ends ask the kernel whose the
other is. A rank first says which job it belongs to, and then answers one request.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from distctx._internal import forks

#: The two requests that there are, with whether each asks for stacks.
REQUESTS = {b"status\n": False, b"stacks\n": True}
_CREDENTIALS = struct.Struct("3i")
_PATIENCE = 1.0


def address_of(pid: int) -> str:
    """Where this user's process `pid` listens."""
    return f"\0distctx/{os.getuid()}/{pid}"


def listening_pids() -> list[int]:
    """This user's processes on this host that are ranks."""
    table = Path("/proc/net/unix").read_text(errors="replace")
    return sorted(set(map(int, re.findall(rf" @distctx/{os.getuid()}/(\d+)$", table, re.M))))


def is_own(link: socket.socket) -> bool:
    """Whether the other end belongs to this user."""
    raw = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(raw)
    return bool(user == os.getuid())


@contextlib.contextmanager
def serving(job: str, answer: Callable[[bool], Any]) -> Iterator[None]:
    """Answer requests on a thread. Where the socket cannot be made, the job runs without it.

    Args:
        job: Equal on all ranks of the job, and on no other.
        answer: Is told whether stacks are wanted, and returns what to send as JSON.
    """
    with socket.socket(socket.AF_UNIX) as listener:
        if not _start_listening(listener):
            yield
            return
        links: list[socket.socket] = []
        thread = threading.Thread(
            target=_serve, args=(listener, links, job, answer), name="distctx-status", daemon=True
        )
        thread.start()
        try:
            with forks.in_children_meanwhile(listener.close):
                yield
        finally:
            for each in (listener, *links):
                with contextlib.suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)  # which ends `accept` and `recv`
            thread.join()


def _start_listening(listener: socket.socket) -> bool:
    """False where there are no abstract sockets, as on macOS, or the name is taken."""
    try:
        listener.bind(address_of(os.getpid()))
        listener.listen()
    except OSError:
        return False
    return True


def _serve(
    listener: socket.socket, links: list[socket.socket], job: str, answer: Callable[[bool], Any]
) -> None:
    while True:
        try:
            link, _ = listener.accept()
        except OSError:
            return
        links[:] = [link]
        with link, contextlib.suppress(OSError):
            if is_own(link):
                link.settimeout(_PATIENCE)
                link.sendall(f"{job}\n".encode())
                if (request := link.recv(16)) in REQUESTS:
                    link.sendall(json.dumps(answer(REQUESTS[request])).encode())
