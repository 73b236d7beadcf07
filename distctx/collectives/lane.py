"""Watching the traffic that DDP and DeepSpeed make by themselves.

Their all-reduces carry no description, so nothing checks that they belong together. If rank 0
syncs a generator while rank 1 syncs a discriminator of the same size, Gloo averages the two
without complaint; with unequal sizes it ends the process.

So each model gets a *lane*: a channel on which its syncs are counted, and on Gloo a process group
that no other live model uses. Ranks that sync different models then wait for each other in vain,
and the watchdog proves the mismatch from their counts. Lanes belong to a set of ranks, not to a
context, because `ctx` and `ctx.node` may be the same ranks. A NCCL communicator takes GPU memory,
so there all lanes share one, and the counts alone expose the mismatch.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

from distctx._internal import frames
from distctx._internal.terminal import logger
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.health.rank.state import Wait

GRADIENT_SYNC = "gradient sync"


class Lane:
    """One model's lane. It is free for another once every rank has dropped this object.

    Attributes:
        group: The ranks that sync.
        includes_work: Set if its syncs span computing, so that they do not count as waiting.
        advice: What a report of a mismatch adds, if it finds a rank in a step of this model.
    """

    includes_work = False
    advice = ""

    def __init__(self, group: Group, number: int) -> None:
        self.group = group
        self._number = number
        self._table = group.communicator.lanes
        self._table.assign(number, self)

    @classmethod
    def agree_on(cls, call: Call) -> Lane:
        """Within an entered `call`, take the lowest lane that is free on every rank."""
        free = call.exchange(call.group.communicator.lanes.free(), operator.and_)
        return cls(call.group, min(free))

    @classmethod
    @collective
    def open(cls, group: Group, what: str) -> Lane:
        """Take a lane in a collective call of its own, which ranks must all describe as `what`."""
        with Call(group, what) as call:
            return cls.agree_on(call)

    def process_group(self) -> Any:
        """The group for this model's gradients. It may have to connect, so use it in a call."""
        links = self.group.links
        if self._number and links.lane_group:
            return links.lane_group(self._number)
        return links.process_group

    def begin_sync(self, what: str) -> None:
        """Say that this rank now waits for the others, until `end_sync`."""
        if self._number:
            what += f" of model {self._number + 1}"
        self._table.note_sync(self._number)
        channel = self._table.channel(self._number)
        line = frames.user_line_of(self.group.state.thread)
        wait = Wait(
            channel,
            self.group.label + what,
            line,
            model_advice=self.advice,
            is_transfer=True,
            includes_work=self.includes_work,
        )
        self.group.state.progress.begin(wait)

    def end_sync(self) -> None:
        """Say that the sync is over."""
        self.group.state.progress.end()

    @contextlib.contextmanager
    def syncing(self, what: str) -> Iterator[None]:
        """Count the body as one sync, after refusing it where it could only hang."""
        self.group.check_open(what)
        self.group.refuse_in_guard(what)
        self.begin_sync(what)
        try:
            yield
        finally:
            self.end_sync()

    def syncing_checked(self, what: str) -> contextlib.AbstractContextManager[None]:
        """Like `syncing`, for a model that has many different syncs, which must not be mixed up.

        An exchange before each would cost too much. But up to the first step at which they part,
        the ranks have the same past, and so expect the same step: the one that came next last
        time. A rank only makes an exchange before an unexpected step. If all do, that compares
        their steps. If only some do, they never join the others' sync, and the counts prove it.
        """
        if not self._table.was_expected((self._number, what)):
            self._compare_step(what)
        return self.syncing(what)

    def check_within_sync(self, what: str) -> None:
        """Count and check a step as `syncing_checked` does, without ending the current sync."""
        progress = self.group.state.progress
        if not self._table.was_expected((self._number, what)):
            outer = progress.wait
            self._compare_step(what)
            if outer:
                progress.begin(outer)
        progress.counts[self._table.channel(self._number)] += 1

    def call(self, what: str) -> Call:
        """A collective call, not yet entered, that is a step of this model."""
        call = Call(self.group, what, self._number or None)
        call.model_advice = self.advice
        return call

    @collective
    def _compare_step(self, what: str) -> None:
        with self.call(what) as call:
            call.exchange()


def after_update(group: Group, number: int | None = None) -> None:
    """Count an update, whose `number` an engine knows, and now and then compare the ranks' pace.

    That exchange also compares claims, in a loop that has no other.
    """
    progress, pace = group.state.progress, group.communicator.pace
    progress.updates = progress.updates + 1 if number is None else number
    if pace.note_update(progress.stopwatch.read()):
        _compare_pace(group)


@collective
def _compare_pace(group: Group) -> None:
    pace, state = group.communicator.pace, group.state
    own = pace.close_window(state.rank, state.host, by_mean=group.device.type != "cpu")
    with Call(group, "the end of a gradient sync") as call:
        summary = call.exchange(own, lambda low, high: low and low.merged(high))
    if summary and (warning := pace.judge(summary)) and group.rank == 0:
        logger.warning(warning)
