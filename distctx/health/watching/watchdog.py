"""The thread that watches a rank's neighbours, and ends the rank's waits when the job has failed.

A rank that is blocked in Gloo or NCCL cannot notice anything, so each rank has a second thread with
connections of its own. Four times a second, this watchdog looks at its rank and at the heartbeats
of a few neighbours. It detects five kinds of failure:

- A connection that closes without a goodbye means that a rank has died.
- No heartbeat for `Timeouts.unresponsive` means that a rank is frozen.
- Counts which prove that two ranks made different calls are a mismatch (see `census`).
- A wait of this rank that lasts longer than `Timeouts.collective` is a timeout (see `census`). That
  includes the wait of its GPU in a collective (see `activity`).
- A NCCL group that torch has marked with an error means that the network is broken, or that the
  group's own timeout has run out.

It also warns about ranks that are late, silent or stuck, and collects the rows for `distctx status`
(see `status_server`).

After a failure on any rank, the watchdog passes the report on, interrupts its own rank (see
`interrupt`), and aborts the groups that the rank may be blocked in (see `ending`).
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import math
import secrets
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from distctx._internal import forks
from distctx._internal.clock import Clock, polls
from distctx._internal.threads import call_abandonably
from distctx.health import output, reports
from distctx.health.rank.state import RankState
from distctx.health.recovery import ending, interrupt
from distctx.health.recovery.ending import release_in_background
from distctx.health.reports import RankStatus
from distctx.health.watching import activity, status_server
from distctx.health.watching.activity import DeviceProbe, Observer
from distctx.health.watching.census import Census, Deadlines, disputed_channel
from distctx.health.watching.messages import (
    ANY_OPERATION,
    NOT_STUCK,
    CensusAnswers,
    ConnectionLost,
    FailureReport,
    Goodbye,
    Heartbeat,
    Message,
    Question,
    SilenceWarning,
    SurveyQuestion,
    SurveyRow,
)
from distctx.health.watching.network import NO_HEARTBEAT, Neighbour, Network, neighbours
from distctx.health.watching.status_server import Survey
from distctx.rendezvous.protocol import Peer, Rendezvous

TICK = 0.25
_SILENCE_WARNING = 10.0
_FAST_TICK = 0.02
_IDLE_BEAT = 0.9
# Seconds to wait for a message that is probably on its way.
_LINGER = 0.5
# How many censuses may be taken of a proven mismatch, to get a report that shows all ranks waiting.
_MOST_DISPUTES = 4


class Watchdog:
    """One rank's watchdog. It does nothing until `running` is entered.

    Args:
        state: The rank to watch.
        rendezvous: Says where the other ranks' watchdogs listen. It is None in a job of one rank,
            whose watchdog only warns and answers `distctx status`.
        world: The channel of the whole job's collective calls.
    """

    def __init__(self, state: RankState, rendezvous: Rendezvous | None, world: str) -> None:
        self._state, self._rendezvous, self._world = state, rendezvous, world
        size = len(state.progress.members[world])
        listener, token = (
            (rendezvous.listener, rendezvous.token) if rendezvous else (None, secrets.token_hex())
        )
        self.network = Network(listener, token, state.rank, state.timeouts.unreachable)
        self._job = hashlib.sha256(token.encode()).hexdigest()[:12]
        self._observer = Observer(state, diameter=2 * size.bit_length())
        self._census = Census(self.network, state.progress.members, self._observer.answer)
        self._survey = Survey(self.network, state.rank, size, self._own_row)
        self._deadlines = Deadlines(state, self._census, world)
        self._clock = Clock()
        self._stopping = False

        #: The ranks to watch, those of them that are not yet dialled, and those that are.
        self._wanted: set[int] = set()
        self._to_dial: collections.deque[Peer] = collections.deque()
        self._neighbours: dict[int, Neighbour] = {}
        #: The ranks that have had a heartbeat from here, and so take a closed connection for a
        #: death at once.
        self._greeted: set[int] = set()
        #: The ranks that need no failure report, because they have sent one or have died.
        self._gone: set[int] = set()
        self._warned_of: set[tuple[int, int]] = set()

        #: The last heartbeat that was sent, and when.
        self._sent: tuple[Heartbeat | None, float] = (None, 0.0)
        self._disputes = 0
        self._next_dispute = 0.0
        self._ctrl_c_at = self._group_marked_at = math.inf
        state.failure.subscribe(lambda error: self.network.wake())

    @contextlib.contextmanager
    def running(self, release: Callable[[], None], supervised: bool) -> Iterator[None]:
        """Run the thread. Leaving waits until it has sent its last message and freed the rank.

        Args:
            release: Makes the rank's blocked calls return. It is called once, after a failure.
            supervised: Whether the launcher sends SIGTERM to the other ranks when one rank dies.
        """
        thread = threading.Thread(
            target=self._run, args=(release,), name="distctx-watchdog", daemon=True
        )
        with contextlib.ExitStack() as stack:
            stack.callback(self.network.close)
            stack.enter_context(forks.in_children_meanwhile(self._close_in_child))
            if self._rendezvous:
                wake = self.network.wake_descriptor
                stack.enter_context(interrupt.receiving(self._state, wake, supervised))
            stack.enter_context(status_server.serving(self._job, self._survey.ask))
            thread.start()
            try:
                yield
            finally:
                self._stopping = True
                self.network.wake()
                thread.join()

    def watch(self, members: Sequence[int]) -> None:
        """Connect to this rank's neighbours in a group, and wait until they connect back."""
        state, rendezvous = self._state, self._rendezvous
        if rendezvous is None:
            return
        wanted = neighbours(members, state.rank)
        if new := wanted - self._wanted:
            peers = call_abandonably(
                lambda: [rendezvous.peer(rank) for rank in new], state.check_while_waiting
            )
            self._to_dial.extend(peers)
        self._wanted |= wanted
        self.network.wake()
        for _ in polls():
            state.failure.check()
            if wanted <= self._greeted:
                return

    def watching_device(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        """Return a context manager inside which the waits of the GPU `device` are timed too."""
        self._observer.probe = DeviceProbe(device)
        return self._observer.probe.running()

    def _close_in_child(self) -> None:
        """Close the sockets in a forked child. Left open, they would hide the parent's death."""
        if self._rendezvous:
            with contextlib.suppress(ValueError):
                signal.set_wakeup_fd(-1)
        self.network.close()

    def _run(self, release: Callable[[], None]) -> None:
        state = self._state
        try:
            next_tick = 0.0
            while state.failure.error is None and not self._stopping:
                self._listen(max(next_tick - self._clock.now(), 0))
                now = self._clock.now()
                if now >= next_tick or self.network.audience != self._greeted:
                    self._tick(now)
                    next_tick = now + TICK
                self._census.advance(now)
                self._survey.advance(now)
        except Exception as error:  # a job must not run on unwatched
            state.failure.record(reports.raised(state.rank, state.host, error))
        self._survey.close()
        if state.failure.error is None or self._rendezvous is None:
            self.network.publish(Goodbye())
        else:
            self._wind_down(FailureReport.of(state.failure.error), release)

    # Listening

    def _listen(self, timeout: float) -> None:
        while self._to_dial:
            peer = self._to_dial.popleft()
            self._neighbours[peer.rank] = Neighbour(peer, self._clock.now())
            self.network.dial(peer)
        for rank, message in self.network.poll(timeout, self._note_signal):
            if neighbour := self._neighbours.get(rank):
                self._hear(neighbour, message, self._clock.now())

    def _hear(self, neighbour: Neighbour, message: Message | ConnectionLost, now: float) -> None:
        neighbour.heard_at = now
        match message:
            case Heartbeat():
                neighbour.heartbeat = message
                self._compare_counts(message, now)
            case CensusAnswers():
                self._census.hear(message, now)
            case SurveyQuestion() | SurveyRow():
                self._survey.hear(neighbour.peer.rank, message, now)
            case SilenceWarning():
                self._warn_of_silence(message)
            case FailureReport():
                self._gone.add(neighbour.peer.rank)
                self._state.failure.record(message.to_error())
            case Goodbye():
                del self._neighbours[neighbour.peer.rank]
            case ConnectionLost():
                self._lose(neighbour, message.host_gone, now)

    def _lose(self, neighbour: Neighbour, host_gone: bool, now: float) -> None:
        peer = neighbour.peer
        self._gone.add(peer.rank)
        if neighbour.heartbeat is not NO_HEARTBEAT:
            self._state.failure.record(
                reports.died(peer.rank, peer.host, neighbour.heartbeat.line, host_gone)
            )
        else:
            # The neighbour may have left because another rank failed. Give that report time to
            # arrive.
            neighbour.dead_at, neighbour.host_gone = now + _LINGER, host_gone

    def _note_signal(self, number: int) -> None:
        if number == signal.SIGINT and signal.getsignal(number) is signal.default_int_handler:
            self._ctrl_c_at = self._clock.now()

    # Checking at each tick

    def _tick(self, now: float) -> None:
        observer = self._observer
        heartbeats = [each.heartbeat for each in self._neighbours.values()]
        own = observer.look(now, heartbeats)
        self._beat(own, now)
        if self._rendezvous:
            self._deadlines.observe(observer.wait, now, excused=own.busy > 0)
        if observer.is_newly_stuck:
            self._census.ask(Question(self._world, "stuck", NOT_STUCK), now, self._warn_of_stuck)
        for heartbeat in heartbeats if observer.wait else ():
            self._compare_counts(heartbeat, now)
        for neighbour in self._neighbours.values():
            self._check_alive(neighbour, now)
        self._check_device_groups(now)
        self._check_ctrl_c(now)

    def _beat(self, heartbeat: Heartbeat, now: float) -> None:
        """Send the heartbeat. An unchanged one is sent less often, as each wakes the neighbours."""
        (last, sent_at), audience = self._sent, self.network.audience
        interval = min(_IDLE_BEAT, self._state.timeouts.unresponsive / 16)
        if heartbeat != last or now - sent_at >= interval or audience != self._greeted:
            self.network.publish(heartbeat, droppable=True)
            self._sent, self._greeted = (heartbeat, now), audience

    def _own_row(self, stacks: bool) -> dict[str, Any]:
        """This rank's row for `distctx status`, with its neighbours in case one is frozen."""
        known = [
            (each.peer.rank, each.peer.host, each.peer.pid, each.heartbeat.line)
            for each in self._neighbours.values()
        ]
        waited = self._deadlines.waited(self._clock.now())
        return {**self._observer.row(stacks, waited), "neighbours": known}

    def _check_alive(self, neighbour: Neighbour, now: float) -> None:
        peer, last, silence = neighbour.peer, neighbour.heartbeat, now - neighbour.heard_at
        failure, limit = self._state.failure, self._state.timeouts.unresponsive
        if now >= neighbour.dead_at:
            failure.record(reports.died(peer.rank, peer.host, "", neighbour.host_gone))
        elif silence >= max(limit, 3 * TICK):
            failure.record(reports.unresponsive(peer.rank, peer.host, last.line, silence))
        elif silence >= min(_SILENCE_WARNING - TICK, max(limit / 2, 2 * TICK)):
            text = reports.silent(peer.rank, peer.host, last.line, silence)
            self._warn_of_silence(SilenceWarning(peer.rank, sum(last.counts.values()), text))

    def _warn_of_silence(self, warning: SilenceWarning) -> None:
        spell = (warning.rank, warning.progress)
        if spell not in self._warned_of and warning.rank != self._state.rank:
            self._warned_of.add(spell)
            self.network.publish(warning)
            output.warn(warning.text)

    def _warn_of_stuck(self, statuses: list[RankStatus]) -> None:
        """Log the warning, if this is the lowest of the ranks that are stuck at its line."""
        if any(not each.arrived and each.lowest_rank == self._state.rank for each in statuses):
            output.warn(reports.stuck(self._observer.still_for, statuses))

    def _compare_counts(self, heartbeat: Heartbeat, now: float) -> None:
        """Fail the job if a neighbour's counts prove that it has made different calls."""
        mine, theirs = dict(self._state.progress.counts), heartbeat.counts
        channel = disputed_channel(mine, theirs)
        # A model that was never given to `prepare` has no channel, but its group's count will do.
        raw = self._observer.raw_wait
        if channel is None and raw and raw.fsdp_group and self._deadlines.waited(now) > 2 * _LINGER:
            mine[raw.fsdp_group] = activity.count_operations().get(raw.fsdp_group, 0)
            if disputed_channel(mine, {**theirs, **heartbeat.operations}):
                channel = self._world
        if channel is None or now < self._next_dispute:
            return
        self._next_dispute = math.inf
        self._disputes += 1

        def conclude(statuses: list[RankStatus]) -> None:
            # The mismatch is certain, but the report is clearer once every rank is waiting, so ask
            # again.
            if self._disputes < _MOST_DISPUTES and not all(each.arrived for each in statuses):
                self._next_dispute = now + TICK
            else:
                self._state.failure.record(reports.different_paths(statuses))

        question = Question(channel, f"mismatch {self._disputes}", ANY_OPERATION)
        self._census.ask(question, now, conclude)

    def _check_device_groups(self, now: float) -> None:
        """Fail the job if NCCL has marked a group with an error.

        A rank that dies also breaks NCCL's connections. So this waits a moment first, to let the
        more useful report of that death arrive.
        """
        probe, state = self._observer.probe, self._state
        if marked := probe and probe.marked_group():
            self._group_marked_at = min(self._group_marked_at, now)
            if now - self._group_marked_at >= 2 * _LINGER:
                state.failure.record(reports.broken_group(state.rank, state.host, *marked))

    def _check_ctrl_c(self, now: float) -> None:
        """Fail the job after Ctrl-C if the rank is blocked, where Python cannot raise in it."""
        since = now - self._ctrl_c_at
        if since >= 2 * TICK:
            self._ctrl_c_at = math.inf
            if self._deadlines.waited(now) >= since - TICK:
                self._state.failure.blame_self(KeyboardInterrupt())

    # After a failure

    def _wind_down(self, report: FailureReport, release: Callable[[], None]) -> None:
        """Send the report, free the rank, and end the process if that takes beyond `grace`."""
        state, began = self._state, self._clock.now()
        told = self.network.audience
        self.network.publish(report)
        if self._observer.probe:  # torch's NCCL watchdog may end the process as the groups break
            output.print_before_exit(f"Rank {state.rank} is stopping. {report.kind}: {report.text}")
        # Interrupt before aborting, because an aborted NCCL call returns a wrong value without an
        # error.
        interrupt.send(state)
        releasing = release_in_background(release, self.network.wake)
        while True:
            if newcomers := self.network.audience - told:
                self.network.publish(report, newcomers)
                told |= newcomers
            since = self._clock.now() - began
            if self._stopping and releasing.is_set():
                if self._wanted - self._gone <= told or since > _LINGER:
                    return
            elif since > state.timeouts.grace:
                doing = (
                    "is still aborting its groups"
                    if self._stopping
                    else "is still inside the block"
                )
                ending.end_process(state, doing)
            self._listen(_FAST_TICK)
            interrupt.send(state)
