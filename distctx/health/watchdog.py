"""The thread that watches a rank's neighbours, and ends its waits when the job has failed."""

from __future__ import annotations

import collections
import logging
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from distctx._internal import frames
from distctx._internal.abandonable import aside
from distctx._internal.clock import Clock, polls
from distctx.health import activity, interrupt, reports
from distctx.health.census import Census, Question
from distctx.health.lateness import Lateness
from distctx.health.network import Mesh, neighbours
from distctx.health.proof import disputed_channel
from distctx.health.reports import Side
from distctx.health.state import RankState
from distctx.rendezvous.meeting import Meeting, Peer

logger = logging.getLogger("distctx")

TICK = 0.25
SILENCE_WARNING = 10.0
_FAILED_TICK = 0.02
_LINGER = 0.5
_DISPUTES = 4


@attrs.define
class _Neighbour:
    peer: Peer
    heard_at: float
    #: Its latest heartbeat.
    beat: dict[str, Any] = attrs.Factory(dict)
    #: When a dial that nobody answered becomes a death.
    refused_at: float = math.inf
    host_gone: bool = False

    @property
    def line(self) -> str:
        return str(self.beat.get("line", ""))


class Watchdog:
    def __init__(
        self, state: RankState, meeting: Meeting, world: str, release: Callable[[], None]
    ) -> None:
        self._state, self._meeting, self._release = state, meeting, release
        self.mesh = Mesh(meeting.listener, meeting.token, state.rank, state.timeouts.unreachable)
        self.on_gpu = False
        self._census = Census(self.mesh, state.members, self._answer)
        self._lateness = Lateness(state, self._census, world)
        self._clock = Clock()
        self._to_dial: collections.deque[Peer] = collections.deque()
        self._wanted: set[int] = set()
        self._neighbours: dict[int, _Neighbour] = {}
        #: Who has had a heartbeat, and so will take a closed connection for a death at once.
        self._greeted: set[int | None] = set()
        self._gone: set[int] = set()
        self._silent: set[tuple[int, float]] = set()
        self._raw: activity.RawWait | None = None
        self._guard: object = None
        # News that a rank is busy fades by one at each hop, so this must span the mesh.
        self._reach = 2 * len(state.members[world]).bit_length()
        self._stopping = False
        self._disputes, self._next_dispute = 0, 0.0
        self._ctrl_c_at = math.inf
        self._thread = threading.Thread(target=self._run, name="distctx-watchdog", daemon=True)
        state.on_failure = lambda failure: self.mesh.wake()

    def start(self) -> None:
        self._thread.start()

    def watch(self, members: Sequence[int]) -> None:
        """Connect to this rank's neighbours in a group, and wait until they listen to us too."""
        wanted = neighbours(members, self._state.rank)
        if new := wanted - self._wanted:
            peers = aside(lambda: list(map(self._meeting.peer, new)), self._state.pause)
            self._to_dial.extend(peers)
        self._wanted |= wanted
        self.mesh.wake()
        for _ in polls():
            self._state.check()
            if wanted <= self._greeted:
                return

    def stop(self) -> None:
        """Returns once the last word is out, and any blocked call has been freed."""
        self._stopping = True
        self.mesh.wake()
        self._thread.join()

    def _run(self) -> None:
        state = self._state
        try:
            next_tick = 0.0
            while state.failure is None and not self._stopping:
                self._listen(max(next_tick - self._clock.now(), 0))
                now = self._clock.now()
                if now >= next_tick or self.mesh.audience != self._greeted:
                    self._tick(now)
                    next_tick = now + TICK
                self._census.advance(now)
        except Exception as error:  # a job must not run on unwatched
            state.fail(reports.raised(state.rank, state.host, error))
        if state.failure is None:
            self.mesh.publish({"bye": True})
        else:
            self._wind_down()

    def _listen(self, timeout: float) -> None:
        while self._to_dial:
            peer = self._to_dial.popleft()
            self._neighbours[peer.rank] = _Neighbour(peer, self._clock.now())
            self.mesh.dial(peer)
        for rank, message in self.mesh.poll(timeout, self._note_signal):
            if neighbour := self._neighbours.get(rank):
                self._hear(neighbour, message, self._clock.now())

    def _hear(self, neighbour: _Neighbour, message: dict[str, Any], now: float) -> None:
        peer = neighbour.peer
        neighbour.heard_at = now
        if "counts" in message:
            neighbour.beat = message
            self._compare_counts(message["counts"], now)
        elif "census" in message:
            self._census.hear(message, now)
        elif "silent" in message:
            self._warn_of_silence(message)
        elif "error" in message:
            self._gone.add(peer.rank)
            self._state.fail(reports.decode(message))
        elif "bye" in message:
            del self._neighbours[peer.rank]
        elif neighbour.beat:
            self._gone.add(peer.rank)
            self._state.fail(reports.died(peer.rank, peer.host, neighbour.line, message["lost"]))
        else:
            # It may have left because of another rank, whose name is still on its way.
            self._gone.add(peer.rank)
            neighbour.refused_at, neighbour.host_gone = now + _LINGER, message["lost"]

    def _tick(self, now: float) -> None:
        state, frame = self._state, activity.frame_of(self._state)
        operations = activity.default_operations()
        beats = [each.beat for each in self._neighbours.values() if each.beat]
        ahead = any(beat["operations"] < operations for beat in beats)
        if self.on_gpu:  # NCCL returns at once, and the host waits later, wherever it reads a value
            mine = dict(state.counts)
            ahead |= any(n < mine.get(c, 0) for beat in beats for c, n in beat["counts"].items())
        wait = state.wait
        self._raw = None if wait else activity.raw_wait(frame, ahead, self.on_gpu)

        guard, self._guard = self._guard, next(iter(state.guards), None)
        at_work = guard is not None and guard is self._guard and not (wait or self._raw)
        busy = max((beat["busy"] - 1 for beat in beats), default=0)
        busy = self._reach if at_work or activity.in_debugger(frame) else max(busy, 0)

        line = frames.user_line(frame) if frame else ""
        beat = {"counts": dict(state.counts), "operations": operations, "busy": busy, "line": line}
        self.mesh.publish(beat, spare=True)
        self._greeted = self.mesh.audience
        self._lateness.observe(wait or self._raw, now, excused=busy > 0)
        for neighbour in self._neighbours.values():
            self._check_pulse(neighbour, now)
        self._check_ctrl_c(now)

    def _check_pulse(self, neighbour: _Neighbour, now: float) -> None:
        peer, silence = neighbour.peer, now - neighbour.heard_at
        limit = self._state.timeouts.unresponsive
        if now >= neighbour.refused_at:
            self._state.fail(reports.died(peer.rank, peer.host, "", neighbour.host_gone))
        elif silence >= max(limit, 3 * TICK):
            self._state.fail(reports.unresponsive(peer.rank, peer.host, neighbour.line, silence))
        elif silence >= min(SILENCE_WARNING - TICK, max(limit / 2, 2 * TICK)):
            text = reports.silent(peer.rank, peer.host, neighbour.line, silence)
            since = neighbour.beat.get("counts", {})
            self._warn_of_silence({"silent": [peer.rank, sum(since.values())], "text": text})

    def _warn_of_silence(self, message: dict[str, Any]) -> None:
        rank, spell = message["silent"]
        if (rank, spell) not in self._silent and rank != self._state.rank:
            self._silent.add((rank, spell))
            self.mesh.publish(message)
            logger.warning(message["text"])

    def _compare_counts(self, theirs: dict[str, int], now: float) -> None:
        channel = disputed_channel(dict(self._state.counts), theirs)
        if channel is None or now < self._next_dispute:
            return
        self._next_dispute, self._disputes = math.inf, self._disputes + 1

        def conclude(sides: list[Side]) -> None:
            # The proof stands, but a rank still on its way makes a poorer report: ask again.
            if self._disputes < _DISPUTES and not all(side.arrived for side in sides):
                self._next_dispute = now + TICK
            else:
                self._state.fail(reports.different_paths(sides))

        self._census.ask((channel, -self._disputes, "mismatch"), now, conclude)

    def _answer(self, question: Question) -> Side:
        channel, number, _ = question
        raw = self._raw is not None
        arrived = raw if number == 0 else self._state.counts[channel] >= number
        if number < 0:
            arrived = self._state.wait is not None
        return activity.own_side(self._state, arrived, activity.RAW_CALL if raw else None)

    def _note_signal(self, number: int) -> None:
        if number == signal.SIGINT and signal.getsignal(number) is signal.default_int_handler:
            self._ctrl_c_at = self._clock.now()

    def _check_ctrl_c(self, now: float) -> None:
        """Python cannot raise KeyboardInterrupt in a blocked rank until its call is freed."""
        since = now - self._ctrl_c_at
        if since >= 2 * TICK:
            self._ctrl_c_at = math.inf
            if self._lateness.waited(now) >= since - TICK:
                self._state.blame_self(KeyboardInterrupt())

    def _wind_down(self) -> None:
        state = self._state
        assert state.failure is not None
        report, told = reports.encode(state.failure), set[int | None]()
        began, released = self._clock.now(), False
        while True:
            if untold := self.mesh.audience - told:
                self.mesh.publish(report, untold)
                told |= untold
            if not released:
                # The interrupt goes first: an aborted NCCL call returns, with a wrong value.
                interrupt.send(state)
                try:
                    self._release()
                except Exception:  # `grace` must still be kept
                    logger.exception("could not free this rank's blocked calls")
                released = True
            since = self._clock.now() - began
            if self._stopping and (self._wanted - self._gone <= told or since > _LINGER):
                return
            if since > state.timeouts.grace and not self._stopping:
                self._end_process()
            self._listen(_FAILED_TICK)
            interrupt.send(state)

    def _end_process(self) -> None:
        state, frame = self._state, activity.frame_of(self._state)
        if activity.in_debugger(frame):
            return
        sys.stderr.write(
            f"{type(state.failure).__name__}: {state.failure}\n"
            f"Rank {state.rank} is still inside the block after "
            f"{state.timeouts.grace:g} s, so distctx ends its process. It was at:\n"
            f"{frames.user_stack(frame)}\n"
        )
        sys.stderr.flush()
        os._exit(1)
