"""Passing each signal to the ranks once, and ending them if the parent is killed.

A terminal and torchrun signal the parent's process group, `kill` only the parent, and Slurm every
process of the job. Each rank has a session of its own, which keeps it out of the first. To tell the
other two apart there is a *guardian*: a small process, in its own session too. If it has had the
signal, so have the ranks. It also ends all that they have started once the parent has gone, which
the parent cannot do after a SIGKILL.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Iterable, Iterator
from multiprocessing.connection import wait
from typing import Any, NoReturn

from distctx.supervision.channel import Channel
from distctx.supervision.faults import STOP_SIGNALS

PASSED_ON = (*STOP_SIGNALS, signal.SIGUSR2, signal.SIGTSTP)
#: Seconds within which a sender that signals every process has reached the guardian too.
_SAME_MOMENT = 0.2


def not_ignored() -> list[int]:
    """The signals to pass on. One that is ignored, as SIGHUP is under nohup, stays so for ranks."""
    return [number for number in PASSED_ON if signal.getsignal(number) is not signal.SIG_IGN]


class Guardian:
    """The parent's side of the guardian. Make it before torch is imported, to keep it small."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with blocked():
            if (pid := os.fork()) == 0:
                ours.close()
                _guard(Channel(theirs))
        theirs.close()
        self._pid, self._parent, self._channel = pid, os.getpid(), Channel(ours)
        #: When it has last had each signal, on the machine's monotonic clock.
        self._signalled: dict[int, float] = {}

    def watch(self, groups: list[int]) -> None:
        """Say which process groups it should end."""
        self._channel.send(*groups)

    def has_had(self, number: int, about: float) -> bool:
        """Whether it has had this signal at `about` the same time. That may take a moment."""
        while True:
            self._signalled.update(map(tuple, self._channel.receive()))
            if self._signalled.pop(number, -_SAME_MOMENT) >= about - _SAME_MOMENT:
                return True
            left = about + _SAME_MOMENT - time.monotonic()
            if left <= 0 or not self._channel.is_open:
                return False
            wait([self._channel], left)  # type: ignore[list-item]

    def close(self) -> None:
        """Let it go, and in the parent wait until it has."""
        self._channel.close()
        if os.getpid() == self._parent:
            with contextlib.suppress(ChildProcessError):  # it was killed, and has been reaped
                os.waitpid(self._pid, 0)


class Signals:
    """Catches signals for the parent's loop, which waits for this as for a socket.

    Args:
        numbers: The signals to catch. On any thread but the main one there must be none.
    """

    def __init__(self, numbers: Iterable[int]) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._arrived: list[tuple[int, float]] = []
        if signal.SIGTSTP in (numbers := list(numbers)):
            numbers.append(signal.SIGCONT)
        self._before = {number: signal.signal(number, self._note) for number in numbers}
        if self._before:
            self._wakeup = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)

    def fileno(self) -> int:
        """A descriptor that is readable after a signal, also that of a child's end."""
        return self._reader.fileno()

    def take(self) -> list[tuple[int, float]]:
        """Each signal that has arrived since the last call, with its time."""
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(1 << 16)
        arrived, self._arrived = self._arrived, []
        return arrived

    def stop_unless_continued(self) -> None:
        """Stop this process for a SIGTSTP that it has caught, unless SIGCONT has come since.

        A scheduler sends SIGTSTP, SIGSTOP and later SIGCONT, and all three may come before this
        acts on the first. Stopping then would be for good. Looking and then stopping leaves a gap,
        so the signal is first raised again while blocked: the kernel discards it at a SIGCONT.
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.pthread_kill(threading.get_ident(), signal.SIGTSTP)
        if signal.SIGCONT in dict(self._arrived):
            signal.signal(signal.SIGTSTP, signal.SIG_IGN)  # which discards it too
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTSTP])
        signal.signal(signal.SIGTSTP, self._note)
        # The SIGCONT that has ended this stop must not cancel the next one.
        self._arrived = [each for each in self._arrived if each[0] != signal.SIGCONT]

    def close(self) -> None:
        """Put the handlers back as they were, and let through any signal that was held up."""
        if self._before:
            signal.set_wakeup_fd(self._wakeup)
        for number, handler in self._before.items():
            signal.signal(number, handler)
        self._reader.close()
        self._writer.close()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)

    def _note(self, number: int, frame: object) -> None:
        if number != signal.SIGCHLD:
            self._arrived.append((number, time.monotonic()))


@contextlib.contextmanager
def blocked() -> Iterator[None]:
    """Hold signals up over a fork, until the child has its own handlers and unblocks them."""
    pid = os.getpid()
    signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    try:
        yield
    finally:
        if os.getpid() == pid:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)


def signal_group(pid: int, number: int) -> None:
    """Signal a rank, and all that it has started."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def _guard(channel: Channel) -> NoReturn:
    groups: list[Any] = []
    try:
        os.setsid()
        os.closerange(0, channel.fileno())  # or a launcher would wait for its output
        for number in PASSED_ON:
            signal.signal(number, lambda number, _: channel.send(number, time.monotonic()))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)
        while channel.is_open:
            wait([channel])  # type: ignore[list-item]
            *_, groups = [groups, *channel.receive()]
        for group in groups:
            signal_group(group, signal.SIGKILL)
    finally:
        os._exit(0)
