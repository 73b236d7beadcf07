"""Work that one rank does while the rest wait, for as long as it takes."""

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
    """Run `work` on `src`, and give every rank its result or raise its exception.

    Inside a guard, where the others cannot be reached, it just runs here.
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
    """`ctx.leader_first`."""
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
    """Each rank's own result, once all have one. If any raised, all raise.

    Work that is not done `alone` may make collective calls of its own. A rank that raised keeps
    its own error, unless the errors must be `alike`: all then get that of the lowest rank.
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
    """False for the job's own failure, which every rank hears of by itself."""
    return not (isinstance(error, DistctxError) and group.state.failure.error)


@collective
def _first_error(group: Group, name: str, own: RemoteError | None) -> RemoteError | None:
    """Wait for every rank, and return the error of the lowest one that has any."""
    with Call(group, name, patient=True) as call:
        first: RemoteError | None = call.exchange(own)
    return first
