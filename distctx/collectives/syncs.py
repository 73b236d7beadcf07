"""Counting the traffic that DDP and DeepSpeed make by themselves."""

import contextlib
from collections.abc import Iterator

from distctx._internal import frames
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.health.state import Wait

_CHECK_EVERY = 256


def begin(group: Group, lane: int, what: str, line: str) -> None:
    state, channel = group.state, group.sync_channel(lane)
    number = state.counts[channel] = state.counts[channel] + 1
    group.history = (group.history * 31 + lane + 1) % (2**61 - 1)
    what += f" of model {lane + 1}" if lane else ""
    state.wait = Wait(channel, number, group.label + what, line)


@contextlib.contextmanager
def syncing(group: Group, lane: int, what: str) -> Iterator[None]:
    group.open_links(what)
    group.refuse_in_guard(what)
    begin(group, lane, what, frames.user_line())
    try:
        yield
    finally:
        group.state.wait = None


def compare_samplers(group: Group) -> None:
    """Carry samplers' facts in a loop that makes no collective call of its own.

    Ranks must agree on when without talking, so it goes by the count of updates: 1, 2, 4, 8...
    """
    group.updates += 1
    if group.updates % _CHECK_EVERY == 0 or group.updates & (group.updates - 1) == 0:
        _exchange(group)


@collective
def _exchange(group: Group) -> None:
    with Call(group, "the end of a gradient sync") as call:
        call.exchange()
