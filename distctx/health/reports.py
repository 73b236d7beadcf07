"""Build the text of every failure report. These are pure functions."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from distctx._internal import frames
from distctx._internal.ranks import name_ranks
from distctx.errors import (
    CollectiveMismatch,
    CollectiveTimeout,
    DistctxError,
    LaunchError,
    RankFailure,
)

_MOST_STATUSES = 32
_SHOWN_STATUSES = 6
_CALL_WIDTH = 90
_TRACEBACK_LINES = 60
_BROKEN_LINK = re.compile(
    r"gloo[/.]|NCCL|Connection (closed|reset)|Broken pipe|pair closure|Socket (closed|unexpected)"
)

#: The name of the call in which a rank that exits with a nonzero status waits for the others.
EXITING = "sys.exit()"
SAME_ORDER = (
    "Every rank must make the same collective calls in the same order. If a branch depends on\n"
    "something that differs by rank, decide it together with ctx.any(...)."
)
GATHER_TO_EVALUATE = (
    "To evaluate a sharded model on only some ranks, or on any number of batches, have all ranks\n"
    "enter evaluating() of each engine that you call, including those of frozen models."
)


class RankStatus(NamedTuple):
    """One row of a report, for the ranks that are doing the same thing at the same line.

    Attributes:
        mask: One bit for each rank, so that merging the same status twice changes nothing.
        host: The host of the lowest of these ranks.
        call: What the ranks are doing.
        line: The line of the user's code that they are at.
        arrived: Whether they have reached the operation that the report is about.
        stack: The user's frames on the lowest rank.
        handling: The traceback of the exception that they are handling, if any.
        is_transient: Whether `distctx.run` would retry after that exception.
        model_advice: How to avoid a mismatch with the model or the sampler that they use.
    """

    mask: int
    host: str
    call: str
    line: str
    arrived: bool = True
    stack: str = ""
    handling: str = ""
    is_transient: bool = False
    model_advice: str = ""

    @property
    def ranks(self) -> list[int]:
        """The ranks in `mask`, in order."""
        return [rank for rank, bit in enumerate(reversed(bin(self.mask))) if bit == "1"]

    @property
    def lowest_rank(self) -> int:
        """The first of `ranks`, without listing them."""
        return (self.mask & -self.mask).bit_length() - 1


def merge_statuses(*views: Iterable[RankStatus]) -> list[RankStatus]:
    """Merge the statuses of ranks that do the same thing.

    Once there are `_MOST_STATUSES` different ones, the remaining ranks count as doing "something
    else".
    """
    merged: dict[tuple[object, ...], RankStatus] = {}
    for status in sorted((s for view in views for s in view), key=lambda s: s.lowest_rank):
        key = (status.call, status.line, status.arrived, bool(status.handling))
        if key not in merged and len(merged) >= _MOST_STATUSES:
            status = RankStatus(status.mask, status.host, "something else", "", status.arrived)
            key = (status.call, status.line, status.arrived, False)
        first = merged.get(key, status)
        merged[key] = first._replace(mask=first.mask | status.mask)
    return list(merged.values())


def format_traceback(error: BaseException) -> str:
    """The traceback as Python prints it, cut to a size that can be sent to other ranks."""
    return "".join(traceback.format_exception(error)).rstrip()[-30_000:]


def format_with_symptom(error: BaseException) -> str:
    """The traceback, preceded by that of any context which `raise ... from None` has hidden."""
    hidden = error.__context__ if error.__suppress_context__ and not error.__cause__ else None
    return "\n\n".join(format_traceback(each) for each in (hidden, error) if each)


def is_symptom(error: BaseException) -> bool:
    """Whether `error` is what torch raises when the connection to another rank breaks."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return "DistError" in kinds or (
        isinstance(error, RuntimeError) and bool(_BROKEN_LINK.search(str(error)))
    )


def raised(rank: int, host: str, error: BaseException, is_transient: bool = False) -> DistctxError:
    """The error that the other ranks get when `rank` raises `error`."""
    if isinstance(error, LaunchError):
        return LaunchError(f"rank {rank} ({host}) could not start: {error}")
    return _exception(
        rank, host, f"raised {summary_of(error)}", format_traceback(error), is_transient
    )


def summary_of(error: BaseException) -> str:
    """An error's type and the start of its message, in one line."""
    # A SyntaxError begins with indented lines that show the place.
    lines = "".join(traceback.format_exception_only(error)).splitlines()
    return next(line for line in lines if not line.startswith(" "))[:300]


def _exception(rank: int, host: str, what: str, trace: str, is_transient: bool) -> RankFailure:
    lines = frames.without_ours(trace).splitlines()
    if len(lines) > _TRACEBACK_LINES:
        lines[10 : 10 - _TRACEBACK_LINES] = ["  ..."]
    shown = "\n".join(f"  | {line[:500]}" for line in lines)
    failure = RankFailure(f"rank {rank} ({host}) {what}\n{shown}", rank, host, "exception", trace)
    failure._is_transient = is_transient
    return failure


def died(rank: int, host: str, line: str, unreachable: bool) -> RankFailure:
    """The error for a rank whose connection closed. `unreachable` says that its host is gone."""
    how, advice = (
        ("its host stopped answering", "Check that host and its network.")
        if unreachable
        else (
            "its process ended without leaving the block",
            "Look in that rank's output and in its host's system log for a signal, a crash "
            "or an out-of-memory kill.",
        )
    )
    seen = f"\n  last seen at {line}" if line else ""
    return RankFailure(f"rank {rank} ({host}) died: {how}{seen}\n{advice}", rank, host, "died")


def broken_group(rank: int, host: str, group: str, error: str) -> DistctxError:
    """The error for a process group that torch has marked with `error` on this rank."""
    if error == "TIMEOUT":
        return CollectiveTimeout(
            f"a collective of process group {group!r} on rank {rank} ({host}) has taken longer "
            "than that group's own timeout. Look for a late rank, or give the group a longer "
            "timeout=."
        )
    text = (
        f"rank {rank} ({host}) has lost a connection of process group {group!r}: NCCL reports "
        f"{error}.\nCheck the network between the hosts, and set NCCL_DEBUG=WARN for the cause."
    )
    return RankFailure(text, rank, host, "exception")


def silent(rank: int, host: str, line: str, seconds: float) -> str:
    """The warning about a rank that has sent no heartbeat for `seconds`."""
    seen = f", last seen at {line}" if line else ""
    return (
        f"rank {rank} ({host}) has been silent for {seconds:.0f} s{seen}. It is frozen, or in a "
        "long call that holds the GIL."
    )


def unresponsive(rank: int, host: str, line: str, seconds: float) -> RankFailure:
    """The error for a rank that has been silent for longer than `Timeouts.unresponsive`."""
    advice = "If such a long pause is expected, increase Timeouts(unresponsive=...)."
    return RankFailure(f"{silent(rank, host, line, seconds)}\n{advice}", rank, host, "unresponsive")


def mismatch(title: str, statuses: Sequence[RankStatus], advice: str = SAME_ORDER) -> DistctxError:
    """The error for ranks that made different calls.

    If some of the ranks, but not all, made their call while handling an exception, as in a
    `finally` clause, then that exception is the real cause and is reported instead.
    """
    handling = [status for status in statuses if status.handling]
    if handling and len(handling) < len(statuses):
        status = handling[0]
        what = f"raised an exception, and called {status.call} at {status.line} while handling it"
        if status.call == EXITING:
            what = f"raised {status.handling.splitlines()[-1][:300]}"
        return _exception(
            status.lowest_rank, status.host, what, status.handling, status.is_transient
        )
    on_models = dict.fromkeys(status.model_advice for status in statuses if status.model_advice)
    return CollectiveMismatch("\n".join([title, table(statuses), advice, *on_models]))


def different_paths(statuses: Sequence[RankStatus]) -> DistctxError:
    """The error for ranks that wait for each other in different operations."""
    uneven = "If ranks have different numbers of batches, use ctx.lockstep(...) or ctx.padded(...)."
    return mismatch(
        "ranks wait for each other in different places", statuses, f"{SAME_ORDER}\n{uneven}"
    )


def late(what: str, seconds: float, statuses: Sequence[RankStatus], missing: Sequence[int]) -> str:
    """The text that says which ranks the operation `what` is waiting for, and where they are."""
    who = f"for {name_ranks(missing)}" if missing else "although every rank is communicating"
    lines = [f"{what} has waited {seconds:.0f} s {who}", table(statuses)]
    if mute := set(missing).difference(*(status.ranks for status in statuses)):
        lines.append(f"  {name_ranks(mute)}  no answer: frozen, or holding the GIL")
    return "\n".join([*lines, *_stacks(statuses)])


def stuck(seconds: float, statuses: Sequence[RankStatus]) -> str:
    """The warning about ranks that make no progress, whose statuses have `arrived` unset."""
    ranks = [rank for status in statuses if not status.arrived for rank in status.ranks]
    return "\n".join(
        [
            f"{name_ranks(ranks)} may be stuck: no progress for {seconds:.0f} s",
            table(statuses),
            *_stacks(statuses),
            "The job goes on. If such a long pause is expected, increase Timeouts(stuck=...).",
        ]
    )


def _stacks(statuses: Sequence[RankStatus]) -> list[str]:
    absent = [status for status in statuses if not status.arrived and status.stack]
    return [f"Stack of rank {status.lowest_rank}:\n{status.stack}" for status in absent[:2]]


def timed_out(text: str, missing: Sequence[int]) -> CollectiveTimeout:
    """The error for a wait that has passed its limit. `text` comes from `late`."""
    advice = (
        "If the wait is expected, do the slow work in ctx.leader_first() or ctx.from_leader(...),\n"
        "which have no deadline, or increase Timeouts(collective=...)."
    )
    if not missing:
        advice = (
            "Either the ranks are waiting in different calls, or a link or a device has stopped\n"
            "working. On GPUs, set NCCL_DEBUG=INFO to see more. If the transfer really is this\n"
            "slow, increase Timeouts(collective=...)."
        )
    return CollectiveTimeout(f"{text}\n{advice}", missing)


def table(statuses: Sequence[RankStatus]) -> str:
    """Format one row for each status, starting with the one that has the most ranks.

    If there are too many, the largest and the smallest are shown, because a rank that is alone in
    what it does is the likeliest cause.
    """
    ordered = sorted(statuses, key=lambda status: (-status.mask.bit_count(), status.lowest_rank))
    hidden = ordered[1 : 1 - _SHOWN_STATUSES] if len(ordered) > _SHOWN_STATUSES else []
    shown = [status for status in ordered if status not in hidden]
    who = [
        name_ranks(status.ranks) + (f" ({status.host})" if status.mask.bit_count() == 1 else "")
        for status in shown
    ]
    calls = _shorten([status.call for status in shown])
    rows = [
        f"  {name:{max(map(len, who))}}  {call:{max(map(len, calls))}}  {status.line}".rstrip()
        for name, call, status in zip(who, calls, shown, strict=True)
    ]
    if hidden:
        rows.append(f"  {name_ranks(r for status in hidden for r in status.ranks)}: other calls")
    return "\n".join(rows)


def _shorten(calls: list[str]) -> list[str]:
    """Cut long descriptions down to the part where they begin to differ."""
    columns = zip(*(call for call in calls if len(call) > _CALL_WIDTH), strict=False)
    start = next((index for index, column in enumerate(columns) if len(set(column)) > 1), 0)
    cut = []
    for call in calls:
        if len(call) > _CALL_WIDTH and start > _CALL_WIDTH // 2 and len(set(calls)) > 1:
            call = f"{call[:24]} ... {call[max(call.rfind(', ', 0, start) + 2, start - 40) :]}"
        cut.append(call if len(call) <= _CALL_WIDTH else call[: _CALL_WIDTH - 4] + " ...")
    return cut
