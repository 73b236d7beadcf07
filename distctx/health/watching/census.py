"""Asking all ranks a question through their watchdogs."""

from __future__ import annotations

import collections
import itertools
import queue
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from distctx.health.reports import RankStatus, merge_statuses
from distctx.health.watching.messages import CensusAnswers, Question, SurveyQuestion, SurveyRow
from distctx.health.watching.network import Network

# Proving a mismatch by counting, never by the clock.
#
# When two ranks meet in one exchange, it compares their calls. But a rank that waits in a gradient
# sync while another waits in `barrier()` never meets it. A timeout cannot tell that from a rank
# that is only slow, so it would have to be long.
#
# Counts can tell. Ranks that make the same calls in the same order pass through the same counts, so
# one is level with or ahead of the other on every channel that they share, whenever each was looked
# at. Being ahead on one channel and behind on another cannot be a matter of speed. The proof takes
# one heartbeat, and can never accuse a healthy job.


def disputed_channel(mine: Mapping[str, int], theirs: Mapping[str, int]) -> str | None:
    """A channel on which two ranks took different paths, if their counts prove that they did."""
    shared = mine.keys() & theirs.keys()
    ahead = [channel for channel in shared if mine[channel] > theirs[channel]]
    return min(ahead) if ahead and any(mine[c] < theirs[c] for c in shared) else None


# Asking a group what each of its ranks is doing, with no rank hearing from all the others.
#
# Each rank adds its own answer, and passes the merged answers on whenever they grow.


# Closed this long after the last news, so that a frozen rank cannot hold it open.
_QUIET = 0.75
# Remembered this long, so that a late answer does not start it again.
_KEPT = 2.0

Conclusion = Callable[[list[RankStatus]], None]


@attrs.define
class _Tally:
    """The answers to one question so far, and who on this rank is waiting for them."""

    members: Sequence[int]
    statuses: list[RankStatus]
    changed_at: float
    unsent: bool = True
    conclusions: list[Conclusion] = attrs.Factory(list)

    @property
    def heard(self) -> int:
        """A bit for each rank that has answered."""
        mask = 0
        for status in self.statuses:
            mask |= status.mask
        return mask


class Census:
    """The questions that one watchdog is asking or answering.

    Args:
        network: Carries the answers.
        members: The ranks of each channel.
        answer: Gives this rank's answer to a question.
    """

    def __init__(
        self,
        network: Network,
        members: dict[str, Sequence[int]],
        answer: Callable[[Question], RankStatus],
    ) -> None:
        self._network, self._members, self._answer = network, members, answer
        self._open: dict[Question, _Tally] = {}

    def ask(self, question: Question, now: float, conclude: Conclusion) -> None:
        """Have `conclude` called with the answers, once all are in or no more are coming."""
        self._join(question, now).conclusions.append(conclude)

    def hear(self, answers: CensusAnswers, now: float) -> None:
        """Take in a neighbour's answers, and add this rank's own if it has not been asked yet."""
        if answers.question.channel not in self._members:
            return
        tally = self._join(answers.question, now)
        unheard = ~tally.heard
        news = [
            status._replace(mask=status.mask & unheard)
            for status in answers.statuses
            if status.mask & unheard
        ]
        if news:
            tally.statuses = merge_statuses(tally.statuses, news)
            tally.changed_at, tally.unsent = now, True

    def advance(self, now: float) -> None:
        """Pass on what is new, and close the questions that are settled."""
        for question, tally in list(self._open.items()):
            if tally.unsent:
                tally.unsent = False
                self._network.publish(CensusAnswers(question, tally.statuses), tally.members)
            quiet = now - tally.changed_at
            if quiet > _QUIET or tally.heard.bit_count() == len(tally.members):
                while tally.conclusions:
                    tally.conclusions.pop()(tally.statuses)
            if quiet > _KEPT:
                del self._open[question]

    def _join(self, question: Question, now: float) -> _Tally:
        if question not in self._open:
            self._open[question] = _Tally(
                self._members[question.channel], [self._answer(question)], now
            )
        return self._open[question]


# Collecting a row from every rank, for `distctx status`.
#
# A census merges its answers, so all ranks can afford to hear them. These rows do not merge. So
# only the question is flooded, and each rank sends rows back to the neighbour that it first heard
# it from. That path avoids a frozen rank, since such a rank has passed the question to nobody.


Row = dict[str, Any]
# Closed this long after the last row, so that a frozen rank cannot hold it open.
_SURVEY_QUIET = 0.4
_LONGEST_SURVEY = 5.0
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
            rows = request.done.get(timeout=_LONGEST_SURVEY)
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
            if len(request.rows) == self._size or now - request.heard_at > _SURVEY_QUIET:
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
