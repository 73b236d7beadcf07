"""Collecting a row from every rank, for `distctx status`.

A census merges its answers, so all ranks can afford to hear them. These rows do not merge. So only
the question is flooded, and each rank sends rows back to the neighbour that it first heard it from.
That path avoids a frozen rank, since such a rank has passed the question to nobody.
"""

from __future__ import annotations

import collections
import itertools
import queue
from collections.abc import Callable
from typing import Any

import attrs

from distctx.health.watching.messages import SurveyQuestion, SurveyRow
from distctx.health.watching.network import Network

Row = dict[str, Any]
# Closed this long after the last row, so that a frozen rank cannot hold it open.
_QUIET = 0.4
_LONGEST = 5.0
_REMEMBERED = 16


@attrs.define
class _Request:
    """A survey that this rank has started, for a client that waits."""

    stacks: bool
    done: queue.SimpleQueue[list[Row]] = attrs.Factory(queue.SimpleQueue)
    rows: list[Row] = attrs.Factory(list)
    heard_at: float = 0.0


class Survey:
    """One watchdog's part in surveys. Only `ask` is for another thread.

    Args:
        network: Carries the messages.
        rank: This rank.
        size: The number of ranks in the job.
        own_row: Is told whether stacks are wanted, and returns this rank's row.
    """

    def __init__(self, network: Network, rank: int, size: int, own_row: Callable[[bool], Row]):
        self._network, self._rank, self._size, self._own_row = network, rank, size, own_row
        self._numbers = itertools.count()
        self._new: collections.deque[_Request] = collections.deque()
        self._open: dict[str, _Request] = {}
        #: For each recent survey, the neighbour that its rows go to.
        self._way_back: dict[str, int] = {}

    @property
    def is_open(self) -> bool:
        """Whether a client is waiting, so that `advance` should be called soon."""
        return bool(self._open)

    def ask(self, stacks: bool) -> dict[str, Any]:
        """Run a survey, and wait for its rows."""
        request = _Request(stacks)
        self._new.append(request)
        self._network.wake()
        try:
            rows = request.done.get(timeout=_LONGEST)
        except queue.Empty:
            rows = list(request.rows)
        return {"world_size": self._size, "rows": rows}

    def hear(self, sender: int, message: SurveyQuestion | SurveyRow, now: float) -> None:
        """Answer a question and pass it on, or take a row one step back."""
        if isinstance(message, SurveyQuestion):
            if message.name not in self._way_back:
                self._pass_on(message, sender)
                self._network.publish(
                    SurveyRow(message.name, self._own_row(message.stacks)), {sender}
                )
        elif request := self._open.get(message.name):
            request.rows.append(message.row)
            request.heard_at = now
        elif message.name in self._way_back:
            self._network.publish(message, {self._way_back[message.name]})

    def advance(self, now: float) -> None:
        """Start what was asked for, and finish what is complete or has gone quiet."""
        while self._new:
            request, name = self._new.popleft(), f"{self._rank}/{next(self._numbers)}"
            request.rows, request.heard_at = [self._own_row(request.stacks)], now
            self._open[name] = request
            self._pass_on(SurveyQuestion(name, request.stacks), self._rank)
        for name, request in list(self._open.items()):
            if len(request.rows) == self._size or now - request.heard_at > _QUIET:
                self._open.pop(name).done.put(request.rows)

    def close(self) -> None:
        """Let any client go, with the rows that there are."""
        for request in (*self._new, *self._open.values()):
            request.done.put(request.rows)

    def _pass_on(self, question: SurveyQuestion, back_to: int) -> None:
        self._way_back[question.name] = back_to
        for old in list(self._way_back)[:-_REMEMBERED]:
            del self._way_back[old]
        self._network.publish(question, droppable=True)
