"""Watch the gradient syncs that DDP, FSDP and DeepSpeed make by themselves.

Their all-reduces carry no description, so nothing checks that they belong together. If rank 0 syncs
a generator while rank 1 syncs a discriminator of the same size, Gloo averages the two without
complaint. If the sizes differ, it ends the process.

So each model gets a *lane*: a channel on which its syncs are counted and, on Gloo, a process group
that no other live model uses. Ranks that sync different models then block instead of mixing their
gradients, and the watchdog proves the mismatch from their counts. Lanes belong to a set of ranks
and not to a context, because `ctx` and `ctx.node` may be the same ranks. A NCCL communicator takes
GPU memory, so under NCCL all lanes share one, and only the counts expose the mismatch.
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
    """One model's lane. Another model can take it once every rank has dropped this object.

    Attributes:
        group: The ranks that sync.
        includes_work: Whether the model also computes during its syncs. Their time then does not
            count as waiting.
        advice: What a mismatch report adds if it finds a rank in a step of this model.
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
        """The process group for this model's gradients. It may connect, so use it in a `Call`."""
        links = self.group.links
        if self._number and links.lane_group:
            return links.lane_group(self._number)
        return links.process_group

    def begin_sync(self, what: str) -> None:
        """Count a sync, and mark this rank as waiting for the others until `end_sync`."""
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
        """Mark the sync as over."""
        self.group.state.progress.end()

    @contextlib.contextmanager
    def syncing(self, what: str) -> Iterator[None]:
        """Count the body as one sync. Raise an error first if the sync could only hang."""
        self.group.check_open(what)
        self.group.refuse_in_guard(what)
        self.begin_sync(what)
        try:
            yield
        finally:
            self.end_sync()

    def syncing_checked(self, what: str) -> contextlib.AbstractContextManager[None]:
        """Like `syncing`, for a model with many different syncs that must not be mixed up.

        An exchange before each sync would cost too much. But until the first step at which they
        diverge, the ranks have the same history, and so they all expect the same step: the one that
        came next last time. A rank makes an exchange only before a step that it did not expect. If
        all ranks do, the exchange compares their steps. If only some do, those never join the sync
        of the others, and the counts prove the mismatch.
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
    """Count an update, and every few updates compare the ranks' speeds to find a straggler.

    That exchange also compares pending claims, which matters in a loop with no other collective
    call. `number` is the update's number, if an engine counts the updates.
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
