from types import SimpleNamespace

import pytest

from distctx.health.reports import RankStatus
from distctx.health.watching.census import Census
from distctx.health.watching.messages import Question
from distctx.health.watching.network import neighbours

QUESTION = Question("world", "stall", 1)


class Watchdogs:
    """The censuses of a job's ranks, with a list in place of their connections."""

    def __init__(self, size):
        self.members, self.in_flight = range(size), []
        self.censuses = [self._census(rank) for rank in self.members]

    def _census(self, rank):
        def publish(message, to):
            self.in_flight += [(other, message) for other in neighbours(self.members, rank)]

        status = RankStatus(1 << rank, "host", "barrier()", "train.py:1")
        return Census(SimpleNamespace(publish=publish), {"world": self.members}, lambda _: status)

    def ask(self, rank, now):
        """The ranks that `rank` hears from, once no more messages are sent."""
        answers = []
        self.censuses[rank].ask(QUESTION, now, answers.extend)
        self.censuses[rank].advance(now)
        while self.in_flight:
            receiver, message = self.in_flight.pop(0)
            self.censuses[receiver].hear(message, now)
            self.censuses[receiver].advance(now)
        self.censuses[rank].advance(now + 1)
        return sorted(rank for status in answers for rank in status.ranks)


@pytest.mark.parametrize("have_forgotten", [[5], [5, 2, 4, 6], range(12)], ids=len)
def test_a_rank_that_asks_just_as_a_census_is_forgotten_hears_from_all(have_forgotten):
    job = Watchdogs(12)
    assert job.ask(0, now=0.0) == list(range(12))
    for rank in have_forgotten:
        job.censuses[rank].advance(2.1)
    assert job.ask(5, now=2.1) == list(range(12))
