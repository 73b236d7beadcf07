"""The supervisor's loop: start the ranks, wait for them to end, and restart them or exit."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Callable, Iterable
from multiprocessing.connection import wait
from typing import Any

from distctx._internal import parent, terminal
from distctx._internal.clock import Clock, polls
from distctx.supervision.faults import STOP_SIGNALS, Backoff, Fault, Judge, Verdict
from distctx.supervision.local import SHORT_GRACE, reserved_port
from distctx.supervision.ranks import RankProcess, Start, reap_orphans
from distctx.supervision.signals import Guardian, SignalCatcher
from distctx.supervision.tasks import Task
from distctx.timeouts import Timeouts

_TICK = 0.25
LOST_A_TASK = Verdict(False, 1, "another task of the job, or its node, has gone")
_UNKILLABLE = Verdict(
    False, 1, "a process of the last attempt does not end, so it may still hold a GPU on this node"
)


class Supervisor:
    """Starts and watches the ranks of one task.

    The supervisor of the first task collects what happens to every rank of the job, and announces a
    `Verdict`, which all supervisors follow.

    Args:
        task: This task's place in the job.
        start: Starts one rank's process.
        caught: The signals to forward to the ranks. SIGCHLD is not forwarded, and only wakes the
            loop.
        guardian: Kills the ranks' process groups if this process is killed. It is None if this is
            the user's own process, whose other children must then be left alone.
        max_restarts: How often the job may restart. Only the first task's value counts.
        timeouts: The timeouts that the ranks are assumed to have.

    Attributes:
        stop_signal: The last signal that asked the job to stop, if any.
    """

    def __init__(
        self,
        task: Task,
        start: Start,
        caught: Iterable[int],
        guardian: Guardian | None,
        max_restarts: int,
        timeouts: Timeouts,
    ) -> None:
        self._task, self._start_rank, self._guardian = task, start, guardian
        self._max_restarts, self._timeouts = max_restarts, timeouts
        #: Seconds for a rank to leave a failed block, and for its report to arrive.
        self._patience = timeouts.grace + SHORT_GRACE
        self._clock, self._signals = Clock(), SignalCatcher(caught)
        self._ranks: list[RankProcess] = []
        if guardian:
            parent.adopt_orphans()
        self._restarts, self._has_announced_late_failure = 0, False
        self.stop_signal: int | None = None
        #: Decides the verdict on the current attempt. Only the first task has one.
        self._judge: Judge | None = None
        #: What the first task has announced for this attempt: its rendezvous port, and its verdict.
        self._port: int | None = None
        self._verdict: Verdict | None = None

    def run(self) -> Verdict:
        """Run attempts until one ends the job, and return its verdict."""
        backoff = Backoff()
        with contextlib.closing(self._signals):
            while True:
                began = self._clock.now()
                verdict = self._attempt()
                if not verdict.restarts:
                    return verdict
                self._restarts += 1
                has_updated = any(rank.has_updated for rank in self._ranks)
                pause = backoff.after(self._clock.now() - began, has_updated)
                self._ranks, self._port, self._verdict = [], None, None
                if self._task.is_first:
                    later = f" in {pause:g} s" if pause else ""
                    print_status(
                        f"restart {self._restarts} of {self._max_restarts}{later}: {verdict.text}"
                    )
                    self._wait_until(lambda: self.stop_signal is not None, pause)

    def _attempt(self) -> Verdict:
        pid = os.getpid()
        with contextlib.ExitStack() as stack:
            if self._verdict:  # a task has gone during the pause
                return self._verdict
            if self._task.is_first and self.stop_signal:
                self._announce("verdict", *Verdict(False, 128 + self.stop_signal))
            elif self._task.is_first:
                # Use a new port each time, so that no rank can connect to the previous rank 0.
                self._announce("start", stack.enter_context(reserved_port()))
            self._wait_until(lambda: bool(self._port or self._verdict), self._timeouts.startup)
            try:
                if self._port:
                    self._start(self._port)
                    self._wait_for_verdict()
                # If the first task is frozen, its connections stay open but no verdict comes.
                self._verdict = self._verdict or LOST_A_TASK
                self._let_ranks_end(self._verdict)
            finally:
                for rank in self._ranks:
                    rank.kill() if os.getpid() == pid else rank.channel.close()
                is_clear = os.getpid() == pid and self._wait_until_gone()
        return self._verdict if is_clear or not self._verdict.restarts else _UNKILLABLE

    def _wait_until_gone(self) -> bool:
        """Return whether all killed processes end in time. One stuck in a driver never does."""
        for waited in polls():
            if (are_gone := all(map(RankProcess.is_gone, self._ranks))) or waited > self._patience:
                break
        if self._guardian:
            self._guardian.watch([])
        return are_gone

    @property
    def advice(self) -> str:
        """What this task's ranks have reported about another rank's death, if anything."""
        return next((r.fault.advice for r in self._ranks if r.fault and r.fault.advice), "")

    def _start(self, port: int) -> None:
        for rank, variables in self._task.ranks(port, self._restarts):
            self._ranks.append(RankProcess(rank, variables, self._start_rank))
            if self._guardian:
                self._guardian.watch([each.pid for each in self._ranks])

    def _wait_for_verdict(self) -> None:
        """Wait for the verdict. Once a rank here has failed in its block, the wait is limited."""

        def has_one_failed() -> bool:
            return any(rank.has_failed and not rank.is_past_its_block for rank in self._ranks)

        self._wait_until(lambda: bool(self._verdict) or has_one_failed())
        self._wait_until(lambda: bool(self._verdict), 2 * self._patience)

    def _let_ranks_end(self, verdict: Verdict) -> None:
        """Wait for the ranks that will end by themselves. The caller kills what is left."""
        ranks = [rank for rank in self._ranks if rank.rank != verdict.frozen]
        first_here = next((rank.rank for rank in ranks if rank.has_failed), None)
        speaker = first_here if verdict.rank is None else verdict.rank
        for rank in () if verdict.restarts else ranks:
            # Let a failed rank exit, and tell it whether it is the one that prints its error.
            rank.channel.send(rank.rank == speaker)

        def have_ended() -> bool:
            return all(rank.code is not None for rank in ranks)

        self._wait_until(lambda: not any(r.is_leaving for r in ranks), self._patience)
        if not verdict.restarts:
            self._wait_until(have_ended, SHORT_GRACE)
            # A failed rank may still be running exit handlers, such as one that uploads a log.
            for rank in (rank for rank in ranks if not rank.has_failed):
                rank.send_signal(signal.SIGTERM)
            self._wait_until(have_ended, self._timeouts.grace)

    def _wait_until(self, condition: Callable[[], bool], limit: float = float("inf")) -> None:
        deadline = self._clock.now() + limit
        self._poll()
        while not condition() and (left := deadline - self._clock.now()) > 0:
            channels = [rank.channel for rank in self._ranks]
            channels += [] if self._verdict else self._task.others
            waited_for: list[Any] = [self._signals, *(each for each in channels if each.is_open)]
            wait(waited_for, min(left, _TICK))
            self._poll()

    def _poll(self) -> None:
        """Handle all pending signals and messages. The first task also gives any due verdict."""
        arrived = self._signals.take()
        for number, at in arrived:
            if number not in (signal.SIGTSTP, signal.SIGCONT):
                self._pass_on(number, at)
        if {signal.SIGTSTP, signal.SIGCONT}.intersection(dict(arrived)) == {signal.SIGTSTP}:
            self._suspend()
        for rank in self._ranks:
            for name in rank.poll():
                blocks = rank.entered if name == "entering" else rank.completed
                self._tell_first(name, self._restarts, rank.rank, rank.fault, blocks)
                if rank.has_failed and rank.is_past_its_block:
                    # The verdict may take long. Let this rank exit, since another may wait for it.
                    rank.channel.send(sum(each.has_failed for each in self._ranks) == 1)
        if self._guardian:
            reap_orphans(self._ranks)
        for channel in self._task.others:
            # What follows a verdict is about the next attempt, and waits until that begins.
            while not self._verdict and (messages := channel.receive(most=1)):
                self._handle(*messages[0])
            if not (channel.is_open or self._verdict):
                self._announce("verdict", *LOST_A_TASK)
        if (
            self._judge
            and not self._verdict
            and (verdict := self._judge.verdict(self._clock.now()))
        ):
            self._announce("verdict", *verdict)

    def _pass_on(self, number: int, at: float) -> None:
        if number in STOP_SIGNALS:
            self._tell_first("stop", number)
        if not (self._guardian and self._guardian.has_received(number, at)):
            for rank in self._ranks:
                rank.send_signal(number)

    def _suspend(self) -> None:
        """Handle Ctrl-Z, which does not reach the ranks, since they have their own sessions."""
        for rank in self._ranks:
            rank.send_signal(signal.SIGSTOP)
        self._signals.stop_unless_continued()
        for rank in self._ranks:
            rank.send_signal(signal.SIGCONT)

    def _tell_first(self, *message: Any) -> None:
        if self._task.is_first:
            self._handle(*message)
        else:
            self._task.others[0].send(*message)

    def _announce(self, *message: Any) -> None:
        """Handle a message here. The first task also sends it to all other tasks."""
        for channel in self._task.others if self._task.is_first else ():
            channel.send(*message)
        self._handle(*message)

    def _handle(self, name: str, *fields: Any) -> None:
        match name, fields:
            case "start", (port,):
                self._port = port
                if self._task.is_first:
                    may_restart = self._restarts < self._max_restarts
                    self._judge = Judge(self._task.world_size, may_restart, self._patience)
            case "verdict", _:
                self._verdict, self._judge = Verdict(*fields), None
            case "stop", (number,):
                self.stop_signal = number
                if self._judge:
                    self._judge.rule_out_restart()
            case "returned", (restarts, *_) if self._judge and restarts == self._restarts:
                self._judge.rule_out_restart()  # even if it crashes as Python exits
            case "entering", (restarts, *_, blocks) if self._judge and restarts == self._restarts:
                self._judge.note_entering(blocks)
            case "ended", (restarts, rank, how, blocks) if (
                self._judge and restarts == self._restarts
            ):
                fault, now = how and Fault(*how), self._clock.now()
                self._judge.note_end(rank, fault, now, blocks)
                may_go_on = fault and self._guardian and self._judge.lets_others_finish
                if (
                    may_go_on
                    and not self._has_announced_late_failure
                    and not self._judge.verdict(now)
                ):
                    print_status(
                        f"rank {rank} failed after its `with` block, so the others may finish: "
                        f"{fault.text}"
                    )
                    self._has_announced_late_failure = True


def print_status(text: str) -> None:
    """Print a message from `distctx run` itself."""
    terminal.write_to_stderr(f"distctx run: {text}\n")
