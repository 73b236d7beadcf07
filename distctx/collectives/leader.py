"""Work that the leader does while the rest wait, for as long as it takes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from distctx._internal.remote_error import RemoteError
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.objects import collect, share
from distctx.errors import DistctxError


def from_leader(group: Group, name: str, work: Callable[[], Any], runs: bool | None = None) -> Any:
    """The leader's result, or its exception, on every rank."""
    group.open_links(name)
    if group.blocking_guard():
        return work()
    result = None
    with _reporting(group, name) as report:
        if group.rank == 0 if runs is None else runs:
            with group.guarding(name):
                result = work()
        return report(result)


@contextlib.contextmanager
def leader_first(group: Group) -> Iterator[None]:
    name = "leader_first()"
    group.open_links(name)
    if group.blocking_guard():
        yield
        return
    with _reporting(group, name) as report:
        if group.rank != 0:
            report(None)
        with group.guarding(name):
            yield
        if group.rank == 0:
            report(None)


@contextlib.contextmanager
def _reporting(group: Group, name: str) -> Iterator[Callable[[Any], Any]]:
    """Share one outcome: what the body reports, or else what it raises."""
    reported = False

    def report(result: Any, error: RemoteError | None = None) -> Any:
        nonlocal reported
        reported = True
        result, failed = share(Call(group, name, patient=True), (result, error), 0)
        if failed and not error:
            raise failed.rebuild()
        return result

    try:
        yield report
    except Exception as error:
        if not reported and not (isinstance(error, DistctxError) and group.state.failure):
            report(None, RemoteError.capture(error, group.state.rank))
        raise


def on_every_rank(group: Group, name: str, work: Callable[[], Any], alone: bool = True) -> Any:
    """Each rank's own result, once all have one. If any raised, all raise.

    Work that is not done `alone` may make collective calls of its own.
    """
    result, error, captured = None, None, None
    try:
        with group.guarding(name) if alone else contextlib.nullcontext():
            result = work()
    except Exception as caught:
        error, captured = caught, RemoteError.capture(caught, group.state.rank)
    outcomes = collect(Call(group, name, patient=True), captured)
    if error := error or next((each.rebuild() for each in outcomes if each), None):
        raise error
    return result
