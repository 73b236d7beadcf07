"""Asking a group what each of its ranks is doing, with no rank hearing from all the others.

Each rank adds its own answer, and passes the merged answers on whenever they grow.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from distctx.health.reports import RankStatus, merge_statuses
from distctx.health.watching.messages import CensusAnswers, Question
from distctx.health.watching.network import Network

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
