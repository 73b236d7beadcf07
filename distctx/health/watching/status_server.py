"""Answer `distctx status` from inside a rank. This module must not import torch.

The command reaches a rank through a Unix socket in Linux's abstract namespace. That opens no port,
and leaves nothing behind when a process is killed. Such a socket has no permissions, so each end
asks the kernel which user owns the other end. A rank first sends the name of its job, and then
answers one request with a row from every rank of that job.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import secrets
import socket
import struct
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from distctx._internal import forks
from distctx.health.watching.messages import SurveyQuestion, SurveyRow

if TYPE_CHECKING:
    from distctx.health.watching.network import Network

#: The two requests that a rank answers. The second also asks for every rank's stack.
STATUS, STACKS = b"status\n", b"stacks\n"
_CREDENTIALS = struct.Struct("3i")
_CLIENT_TIMEOUT = 1.0


def address_of(pid: int) -> str:
    """The address at which this user's process `pid` listens."""
    return f"\0distctx/{os.getuid()}/{pid}"


def listening_pids() -> list[int]:
    """The process ids of this user's ranks on this host."""
    table = Path("/proc/net/unix").read_text(errors="replace")
    return sorted(set(map(int, re.findall(rf" @distctx/{os.getuid()}/(\d+)$", table, re.M))))


def is_own(link: socket.socket) -> bool:
    """Whether the process at the other end of `link` belongs to this user."""
    raw = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(raw)
    return bool(user == os.getuid())


@contextlib.contextmanager
def serving(job: str, answer: Callable[[bool], Any]) -> Iterator[None]:
    """Answer requests on a thread. If the socket cannot be created, the job runs without it.

    Args:
        job: A name that is the same on all ranks of the job, and that no other job has.
        answer: Returns what to send as JSON. Its argument says whether to include stacks.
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
    """Return False if there are no abstract sockets, as on macOS, or the name is taken."""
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
                link.settimeout(_CLIENT_TIMEOUT)
                link.sendall(f"{job}\n".encode())
                if (request := link.recv(16)) in (STATUS, STACKS):
                    link.sendall(json.dumps(answer(request == STACKS)).encode())


# Collecting a row from every rank of the job, which is called a *survey*.
#
# The answers to a census merge into a few statuses, so every rank can afford to hear all of them.
# These rows do not merge. So only the question goes to all ranks, and each rank sends rows back to
# the neighbour from which it first heard the question. That path avoids a frozen rank, because a
# frozen rank has not passed the question on.


Row = dict[str, Any]
# A survey ends this many seconds after its last row, so that a frozen rank cannot hold it open.
_QUIET = 0.4
_LONGEST_SURVEY = 5.0
_REMEMBERED = 16


@attrs.define
class _Request:
    """The survey that a client of this rank is waiting for. It has no rows until it starts."""

    question: SurveyQuestion
    rows: list[Row] = attrs.Factory(list)
    heard_at: float = 0.0
    done: threading.Event = attrs.Factory(threading.Event)


class Survey:
    """One watchdog's part in surveys.

    The socket's thread calls `ask`, for one client at a time. The watchdog's thread calls the rest.

    Args:
        network: Carries the messages.
        rank: This rank.
        size: The number of ranks in the job.
        own_row: Returns this rank's row. Its argument says whether to include the stack.
    """

    def __init__(self, network: Network, rank: int, size: int, own_row: Callable[[bool], Row]):
        self._network, self._rank, self._size, self._own_row = network, rank, size, own_row
        self._request: _Request | None = None
        self._is_closed = False
        #: For each recent survey, the neighbour that its rows are sent to.
        self._way_back: dict[str, int] = {}

    def ask(self, stacks: bool) -> dict[str, Any]:
        """Have the watchdog run a survey, and wait for its rows."""
        request = self._request = _Request(SurveyQuestion(secrets.token_hex(8), stacks))
        self._network.wake()
        if not self._is_closed:  # read only now, so that `close` cannot miss the request
            request.done.wait(_LONGEST_SURVEY)
        self._request = None
        return {"world_size": self._size, "rows": list(request.rows)}

    def hear(self, sender: int, message: SurveyQuestion | SurveyRow, now: float) -> None:
        """Answer a question and pass it on, or take a row one step closer to the asking rank."""
        request = self._request
        if isinstance(message, SurveyQuestion):
            if message.name not in self._way_back:
                self._pass_on(message, sender)
                row = SurveyRow(message.name, self._own_row(message.stacks))
                self._network.publish(row, {sender})
        elif request and message.name == request.question.name:
            request.rows.append(message.row)
            request.heard_at = now
        elif message.name in self._way_back:
            self._network.publish(message, {self._way_back[message.name]})

    def advance(self, now: float) -> None:
        """Start the survey that a client asked for, or end it if no more rows are coming."""
        request = self._request
        if request and not request.rows:
            request.rows, request.heard_at = [self._own_row(request.question.stacks)], now
            self._pass_on(request.question, self._rank)
        if request and (len(request.rows) == self._size or now - request.heard_at > _QUIET):
            request.done.set()

    def close(self) -> None:
        """Let the waiting client go with the rows so far, and keep later clients from waiting."""
        self._is_closed = True
        if request := self._request:
            request.done.set()

    def _pass_on(self, question: SurveyQuestion, back_to: int) -> None:
        self._way_back[question.name] = back_to
        for old in list(self._way_back)[:-_REMEMBERED]:
            del self._way_back[old]
        self._network.publish(question, droppable=True)
