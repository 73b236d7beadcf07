"""Forwarding each signal to the ranks exactly once, and ending them if the supervisor is killed.

Signals arrive in three ways. A terminal and torchrun signal the supervisor's process group, `kill`
signals only the supervisor, and Slurm signals every process of the job. Each rank has its own POSIX
session, so it does not get the first kind directly.

To tell the other two kinds apart, there is a *guardian*: a small process that has its own session
too. If the guardian got the signal, so did the ranks, and it must not be forwarded. The guardian
also kills the ranks' process groups once the supervisor has gone, which the supervisor cannot do
itself after a SIGKILL.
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
    """Return the signals to forward. An ignored one, as SIGHUP is under nohup, stays ignored."""
    return [number for number in PASSED_ON if signal.getsignal(number) is not signal.SIG_IGN]


class Guardian:
    """Forks the guardian, and talks to it. Create it before importing torch, to keep it small."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        with blocked():
            if (pid := os.fork()) == 0:
                ours.close()
                _guard(Channel(theirs))
        theirs.close()
        self._pid, self._parent, self._channel = pid, os.getpid(), Channel(ours)
        #: When the guardian last got each signal, on the machine's monotonic clock.
        self._signalled: dict[int, float] = {}

    def watch(self, groups: list[int]) -> None:
        """Tell the guardian which process groups to kill if the supervisor dies."""
        self._channel.send(*groups)

    def has_received(self, number: int, about: float) -> bool:
        """Return whether the guardian also got this signal at `about` that time. Waits briefly."""
        while True:
            self._signalled.update(map(tuple, self._channel.receive()))
            if self._signalled.pop(number, -_SAME_MOMENT) >= about - _SAME_MOMENT:
                return True
            left = about + _SAME_MOMENT - time.monotonic()
            if left <= 0 or not self._channel.is_open:
                return False
            wait([self._channel], left)  # type: ignore[list-item]

    def close(self) -> None:
        """Close the connection, which ends the guardian. In the supervisor, also wait for that."""
        self._channel.close()
        if os.getpid() == self._parent:
            with contextlib.suppress(ChildProcessError):  # it was killed, and has been reaped
                os.waitpid(self._pid, 0)


class SignalCatcher:
    """Catches signals, and lets the supervisor's loop wait for them as it does for a socket.

    Args:
        numbers: The signals to catch. It must be empty on any thread but the main one.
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
        """Return a descriptor that becomes readable after any caught signal, including SIGCHLD."""
        return self._reader.fileno()

    def take(self) -> list[tuple[int, float]]:
        """Each signal that has arrived since the last call, with its time."""
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(1 << 16)
        arrived, self._arrived = self._arrived, []
        return arrived

    def stop_unless_continued(self) -> None:
        """Stop this process after a caught SIGTSTP, unless a SIGCONT has arrived since.

        A scheduler sends SIGTSTP, SIGSTOP and later SIGCONT, and all three may arrive before we act
        on the first. If we stopped then, nothing would ever wake us. Checking first and then
        stopping would leave a race. So SIGTSTP is raised again while it is blocked, since the
        kernel discards a pending stop signal when SIGCONT arrives.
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
        """Restore the previous handlers, and unblock the signals."""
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
    """Block signals during a fork. The child unblocks them once it has its own handlers."""
    pid = os.getpid()
    signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    try:
        yield
    finally:
        if os.getpid() == pid:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)


def signal_group(pid: int, number: int) -> None:
    """Send a signal to a rank's process group, if that still exists."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, number)


def _guard(channel: Channel) -> NoReturn:
    """Run the guardian: report each signal, and kill the watched groups when `channel` closes."""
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
