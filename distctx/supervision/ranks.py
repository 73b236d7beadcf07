"""The processes of one task's ranks, during one attempt."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping

from distctx._internal import parent
from distctx._internal.terminal import flush_output
from distctx.health.watching.messages import FailureReport
from distctx.supervision import faults, signals
from distctx.supervision.channel import Channel
from distctx.supervision.faults import Fault


class Forked(BaseException):
    """Raised in a newly forked rank, to unwind the supervisor's code before the script runs."""


#: Starts a rank's process, and returns its pid. It takes the rank's environment variables, and the
#: rank's end of the connection to the supervisor. The process must lead its own POSIX session.
Start = Callable[[Mapping[str, str], socket.socket], int]


def fork(variables: Mapping[str, str], link: socket.socket) -> int:
    """Start a rank for `distctx run` by forking. This raises `Forked` in the child."""
    parents_pid = os.getpid()
    flush_output()
    with signals.blocked():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of threads, and NumPy's BLAS has some
            pid = os.fork()
        if pid == 0:
            os.setsid()  # it can still read the terminal
            parent.connect(link.dup(), parents_pid)
            os.environ.update(variables)
            raise Forked
    return pid


class RankProcess:
    """The supervisor's handle on one rank's process. Creating it starts the process.

    Attributes:
        is_in_a_block: Whether the rank has an open context, so that it would learn of a failure and
            leave by itself.
        has_updated: Whether the rank is known to have made an optimizer update.
        entered: How many `with` blocks it has begun to enter.
        completed: How many of those it has left without a failure.
        fault: How it has failed, if it has.
        code: Its return code, once it has ended.
    """

    def __init__(self, rank: int, variables: Mapping[str, str], start: Start) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.pid = start(variables, theirs)
            self.rank, self.channel = rank, Channel(ours.dup())
        self.is_in_a_block = self.has_updated = False
        self.entered = self.completed = 0
        self.fault: Fault | None = None
        self.code: int | None = None

    def poll(self) -> Iterator[str]:
        """Read the rank's messages, and yield the events that the judge needs to know of.

        They are "entering" at the start of each `with` block, "returned" after the last line of the
        script, and "ended" when the rank has failed or exited.
        """
        has_just_ended = self.code is None and self._reap()
        for name, *fields in self.channel.receive():
            if name == "entered":
                self.is_in_a_block = True
            elif name == "left":
                self.is_in_a_block, self.has_updated = False, self.has_updated or bool(fields[0])
                self.completed = self.entered if fields[1] else 0
            elif name in ("entering", "returned"):
                self.entered += name == "entering"
                yield name
            elif not self.has_failed:
                self.fault = Fault(*fields) if name == "failed" else _fault_of_stuck(*fields)
                yield "ended"
        if has_just_ended and not self.has_failed:
            self.fault = faults.death(self.code) if self.code else None
            yield "ended"

    @property
    def has_failed(self) -> bool:
        """Whether the rank has died or reported a fault, and so has no more work to do."""
        return self.fault is not None

    @property
    def is_past_its_block(self) -> bool:
        """Whether the rank has left its latest `with` block without a failure."""
        return 0 < self.entered == self.completed

    @property
    def is_leaving(self) -> bool:
        """Whether the rank is still inside its `with` block, where it may be finishing a save."""
        return self.code is None and self.is_in_a_block and not self.has_failed

    def send_signal(self, number: int) -> None:
        """Signal the rank. A signal that a terminal would send goes to its whole process group."""
        if self.code is None and number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            os.kill(self.pid, number)
        elif self.code is None:
            signals.signal_group(self.pid, number)

    def kill(self) -> None:
        """Kill the rank and its process group. `is_gone` tells when they have ended."""
        signals.signal_group(self.pid, signal.SIGKILL)
        if self.code is None:
            os.kill(self.pid, signal.SIGKILL)  # it may not have its own group yet
        self.channel.close()

    def is_gone(self) -> bool:
        """Return whether the rank has ended, along with the orphans that we adopted from it.

        A loader's workers have the GPU open, so its memory is free only once they are gone.
        """
        if self.code is None and not self._reap():
            return False
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-self.pid, os.WNOHANG)[0]:
                pass
            return False
        return True

    def _reap(self) -> bool:
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:  # SIGCHLD is ignored, so the kernel has kept no status
            pid, status = self.pid, 0
        if pid:
            self.code = os.waitstatus_to_exitcode(status)
        return bool(pid)


def reap_orphans(ranks: Iterable[RankProcess]) -> None:
    """Reap the adopted processes that have ended, which would otherwise stay as zombies."""
    awaited = {rank.pid for rank in ranks if rank.code is None}
    if sys.platform != "linux":  # where nothing is adopted
        return
    with contextlib.suppress(ChildProcessError):
        while child := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if child.si_pid in awaited:
                return
            os.waitpid(child.si_pid, 0)


def _fault_of_stuck(failure: list[str] | None) -> Fault:
    """Return the fault of a rank that could not leave its block in time after `failure`."""
    if failure is None:
        return Fault("cause", False, 1, "it could not destroy its process groups")
    return faults.classify(FailureReport(*failure).to_error())  # type: ignore[arg-type]
