"""Work that one rank does while the others wait for it with no deadline."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from distctx._internal.remote_error import RemoteError
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.collectives.objects import broadcast_object
from distctx.errors import DistctxError


def from_rank(group: Group, src: int, name: str, work: Callable[[], Any]) -> Any:
    """Run `work` on `src`, and return its result or raise its exception on every rank.

    Inside a guard, where the other ranks cannot be reached, `work` simply runs on this rank.
    """
    group.check_open(name)
    if group.blocking_guard():
        return work()
    result = None
    if group.rank == src:
        try:
            with group.guarding(name, src, is_exclusive=True):
                result = work()
        except Exception as error:
            if _is_news(group, error):
                outcome = (None, RemoteError.capture(error, group.state.rank))
                broadcast_object(Call(group, name, patient=True), outcome, src)
            raise
    result, failed = broadcast_object(Call(group, name, patient=True), (result, None), src)
    if failed:
        raise failed.rebuild()
    return result


@contextlib.contextmanager
def leader_first(group: Group) -> Iterator[None]:
    """Implement `ctx.leader_first`."""
    name = "leader_first()"
    group.check_open(name)
    if group.blocking_guard():
        yield
    elif group.rank == 0:
        try:
            with group.guarding(name):
                yield
        except Exception as error:
            if _is_news(group, error):
                _first_error(group, name, RemoteError.capture(error, group.state.rank))
            raise
        _first_error(group, name, None)
    else:
        if failed := _first_error(group, name, None):
            raise failed.rebuild()
        with group.guarding(name):
            yield


def on_every_rank(
    group: Group, name: str, work: Callable[[], Any], alone: bool = True, alike: bool = False
) -> Any:
    """Run `work` on every rank, and return this rank's result once all have finished.

    If `work` raises on any rank, all ranks raise.

    Args:
        group: The ranks.
        name: What reports call the work.
        work: The function to run.
        alone: Run `work` inside a guard. Pass False if it makes collective calls of its own.
        alike: Raise the error of the lowest failed rank everywhere. Otherwise a rank that failed
            raises its own error.
    """
    result, error, captured = None, None, None
    try:
        with group.guarding(name) if alone else contextlib.nullcontext():
            result = work()
    except Exception as caught:
        error, captured = caught, RemoteError.capture(caught, group.state.rank)
    failed = _first_error(group, name, captured)
    if error and not (alike and failed and failed.rank != group.state.rank):
        raise error
    if failed:
        raise failed.rebuild()
    return result


def _is_news(group: Group, error: Exception) -> bool:
    """Whether the other ranks must be sent `error`. The watchdog reports the job's own failure."""
    return not (isinstance(error, DistctxError) and group.state.failure.error)


@collective
def _first_error(group: Group, name: str, own: RemoteError | None) -> RemoteError | None:
    """Wait for every rank, and return the error of the lowest one that has any."""
    with Call(group, name, patient=True) as call:
        first: RemoteError | None = call.exchange(own)
    return first
