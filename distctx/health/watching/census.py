"""Find out where the other ranks are, when this rank waits too long or has diverged from them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

import attrs

from distctx.health import output, reports
from distctx.health.rank.state import RankState, Wait
from distctx.health.reports import RankStatus, merge_statuses
from distctx.health.watching.activity import RawWait
from distctx.health.watching.messages import RAW_OPERATION, CensusAnswers, Question
from distctx.health.watching.network import Network

# Proving a mismatch from counts of operations, rather than from a timeout.
#
# When two ranks take part in the same exchange, it compares their calls. But if one rank waits in a
# gradient sync while another waits in `barrier()`, no exchange includes both. A timeout cannot tell
# that from a rank that is only slow, so the timeout would have to be long.
#
# Counts can tell the two apart. Ranks that make the same calls in the same order go through the
# same counts. So one of any two ranks is level with or ahead of the other on every channel that
# they share, no matter when each was observed. Being ahead on one channel and behind on another
# cannot be a matter of speed. The proof takes one heartbeat, and never accuses a healthy job.


def disputed_channel(mine: Mapping[str, int], theirs: Mapping[str, int]) -> str | None:
    """A channel on which two ranks took different paths, if their counts prove that they did."""
    shared = mine.keys() & theirs.keys()
    ahead = [channel for channel in shared if mine[channel] > theirs[channel]]
    return min(ahead) if ahead and any(mine[c] < theirs[c] for c in shared) else None


# A *census* asks a group what each of its ranks is doing, with each rank talking only to its
# neighbours.
#
# Each rank adds its own answer, and sends the merged answers on whenever they grow.


# A census ends this many seconds after its last new answer, so that a frozen rank cannot hold it
# open.
_QUIET = 0.75
# It is remembered for this many seconds, so that a late answer does not start it again.
_KEPT = 2.0

Conclusion = Callable[[list[RankStatus]], None]


@attrs.define
class _Tally:
    """The answers to one question so far, and the callbacks on this rank that wait for them."""

    members: Sequence[int]
    statuses: list[RankStatus]
    changed_at: float
    unsent: bool = True
    conclusions: list[Conclusion] = attrs.Factory(list)

    @property
    def heard(self) -> int:
        """A bit for each rank that has answered."""
        return sum(status.mask for status in self.statuses)  # no rank is in two of them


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
        elif now - tally.changed_at > _QUIET:
            # Ranks forget a census at slightly different times. A sender that has forgotten this
            # one and asks again needs the answers once more, or it would call their ranks frozen.
            tally.unsent |= sum(status.mask for status in answers.statuses) != tally.heard

    def advance(self, now: float) -> None:
        """Send on the answers that are new, and conclude the questions that are settled."""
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


# Timing this rank's wait for other ranks. It gets one warning after `Timeouts.stall`, and the job
# fails after `Timeouts.collective`.


class Deadlines:
    """Times the wait that a rank is in, and starts a census to find out who is late.

    Args:
        state: The rank.
        census: Finds out where the other ranks are.
        world: The channel of the whole job. Its members are asked about a raw call.
    """

    def __init__(self, state: RankState, census: Census, world: str) -> None:
        self._state, self._census, self._world = state, census, world
        self._wait: Wait | RawWait | None = None
        self._since = self._last = self._excused = 0.0
        self._asked: set[str] = set()

    def waited(self, now: float) -> float:
        """Seconds that the rank has been in its current wait, or 0 if it is in none."""
        return now - self._since if self._wait else 0.0

    def observe(self, wait: Wait | RawWait | None, now: float, excused: bool) -> None:
        """Note what the rank is waiting in at this tick, and act if that wait is overdue.

        Args:
            wait: What the rank is waiting in, if anything.
            now: The watchdog's clock.
            excused: Whether some rank is working in a guard or paused in a debugger. Such time does
                not count towards `Timeouts.collective`.
        """
        if wait != self._wait:
            self._wait, self._since, self._excused, self._asked = wait, now, 0.0, set()
        elif excused:
            self._excused += now - self._last
        self._last = now
        if wait is None:
            return
        timeouts, waited = self._state.timeouts, now - self._since
        limit = timeouts.collective + self._excused
        if isinstance(wait, Wait):
            limit = math.inf if wait.patient else wait.limit or limit
        if waited >= limit:
            self._ask(wait, "timeout", now, self._give_up)
        elif waited >= timeouts.stall:
            note = "\nThis wait has no deadline, so the job goes on." if limit == math.inf else ""
            self._ask(wait, "stall", now, lambda text, missing: output.warn(text + note))

    def _ask(
        self,
        wait: Wait | RawWait,
        occasion: str,
        now: float,
        act: Callable[[str, list[int]], None],
    ) -> None:
        if occasion in self._asked:
            return
        self._asked.add(occasion)
        if isinstance(wait, Wait):
            channel, number, what = wait.channel, wait.number, wait.what[:60]
            members = self._state.progress.members[channel]
        else:
            channel, number, what = self._world, RAW_OPERATION, wait.what
            members = wait.members or self._state.progress.members[channel]

        def conclude(statuses: list[RankStatus]) -> None:
            if wait == self._wait and self._state.failure.error is None:
                arrived = (status.ranks for status in statuses if status.arrived)
                missing = sorted(set(members).difference(*arrived))
                act(reports.late(what, now - self._since, statuses, missing), missing)

        self._census.ask(Question(channel, occasion, number), now, conclude)

    def _give_up(self, text: str, missing: list[int]) -> None:
        self._state.failure.record(reports.timed_out(text, missing))
