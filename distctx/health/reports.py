"""The words of every failure report. Pure functions of data."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from distctx._internal.ranks import name_ranks
from distctx.errors import (
    CollectiveMismatch,
    CollectiveTimeout,
    DistctxError,
    LaunchError,
    RankFailure,
)

_MOST_SIDES = 32
_SHOWN_SIDES = 6
_CALL_WIDTH = 90
_TRACEBACK_LINES = 60
_ERRORS = {
    kind.__name__: kind
    for kind in (CollectiveMismatch, CollectiveTimeout, LaunchError, RankFailure)
}
_BROKEN_LINK = re.compile(
    r"gloo[/.]|NCCL|Connection (closed|reset)|Broken pipe|pair closure|Socket (closed|unexpected)"
)

SAME_ORDER = (
    "Every rank must make the same collective calls in the same order. If a branch depends on\n"
    "something that differs by rank, decide it together with ctx.any(...)."
)


@attrs.frozen
class Side:
    """Ranks that are doing the same thing at the same line."""

    #: A bit for each rank, so that merging the same news twice changes nothing.
    mask: int
    #: The host and stack are those of the lowest rank.
    host: str
    call: str
    line: str
    arrived: bool = True
    stack: str = ""
    #: The traceback of an exception that it is handling.
    handling: str = ""

    @property
    def ranks(self) -> list[int]:
        return ranks_in(self.mask)


def ranks_in(mask: int) -> list[int]:
    return [rank for rank, bit in enumerate(reversed(bin(mask))) if bit == "1"]


def merge_sides(*views: Iterable[Side]) -> list[Side]:
    merged: dict[tuple[object, ...], Side] = {}
    for side in sorted((s for view in views for s in view), key=lambda s: s.mask & -s.mask):
        key = (side.call, side.line, side.arrived, bool(side.handling))
        if key not in merged and len(merged) >= _MOST_SIDES:
            side = Side(side.mask, side.host, "something else", "", side.arrived)
            key = (side.call, side.line, side.arrived, False)
        first = merged.get(key, side)
        merged[key] = attrs.evolve(first, mask=first.mask | side.mask)
    return list(merged.values())


def format_traceback(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)).rstrip()[-30_000:]


def is_symptom(error: BaseException) -> bool:
    """Whether this is what torch raises when a peer's connection breaks."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    return "DistError" in kinds or (
        isinstance(error, RuntimeError) and bool(_BROKEN_LINK.search(str(error)))
    )


def raised(rank: int, host: str, error: BaseException) -> DistctxError:
    if isinstance(error, LaunchError):
        return LaunchError(f"rank {rank} ({host}) could not start: {error}")
    summary = traceback.format_exception_only(error)[0].strip().partition("\n")[0]
    return _exception(rank, host, f"raised {summary[:300]}", format_traceback(error))


def _exception(rank: int, host: str, what: str, trace: str) -> RankFailure:
    lines = trace.splitlines()
    if len(lines) > _TRACEBACK_LINES:
        lines[10 : 10 - _TRACEBACK_LINES] = ["  ..."]
    shown = "\n".join(f"  | {line[:500]}" for line in lines)
    return RankFailure(f"rank {rank} ({host}) {what}\n{shown}", rank, host, "exception", trace)


def died(rank: int, host: str, line: str, unreachable: bool) -> RankFailure:
    how, advice = (
        ("its host stopped answering", "Check that host and its network.")
        if unreachable
        else (
            "its process ended without leaving the block",
            "Look at its output and its host's log for a signal, a crash or an out-of-memory kill.",
        )
    )
    seen = f"\n  last seen at {line}" if line else ""
    return RankFailure(f"rank {rank} ({host}) died: {how}{seen}\n{advice}", rank, host, "died")


def silent(rank: int, host: str, line: str, seconds: float) -> str:
    seen = f", last seen at {line}" if line else ""
    return (
        f"rank {rank} ({host}) has been silent for {seconds:.0f} s{seen}. It is frozen, or in a "
        "long call that holds the GIL."
    )


def unresponsive(rank: int, host: str, line: str, seconds: float) -> RankFailure:
    advice = "If that is expected, raise Timeouts(unresponsive=...)."
    return RankFailure(f"{silent(rank, host, line, seconds)}\n{advice}", rank, host, "unresponsive")


def mismatch(title: str, sides: Sequence[Side], advice: str = SAME_ORDER) -> DistctxError:
    """A side that got here by handling an exception, as through `finally`, is the real cause."""
    handling = [side for side in sides if side.handling]
    if handling and len(handling) < len(sides):
        side = handling[0]
        what = f"raised an exception, and called {side.call} at {side.line} while handling it"
        return _exception(side.ranks[0], side.host, what, side.handling)
    return CollectiveMismatch(f"{title}\n{table(sides)}\n{advice}")


def different_paths(sides: Sequence[Side]) -> DistctxError:
    uneven = "If ranks have different numbers of batches, iterate over ctx.lockstep(...)."
    return mismatch(
        "ranks wait for each other in different places", sides, f"{SAME_ORDER}\n{uneven}"
    )


def late(what: str, seconds: float, sides: Sequence[Side], missing: Sequence[int]) -> str:
    who = f"for {name_ranks(missing)}" if missing else "although every rank is communicating"
    lines = [f"{what} has waited {seconds:.0f} s {who}", table(sides)]
    if mute := set(missing).difference(*(side.ranks for side in sides)):
        lines.append(f"  {name_ranks(mute)}  no answer: frozen, or holding the GIL")
    for side in [side for side in sides if not side.arrived and side.stack][:2]:
        lines += [f"Stack of rank {side.ranks[0]}:", side.stack]
    return "\n".join(lines)


def timed_out(text: str, missing: Sequence[int]) -> CollectiveTimeout:
    advice = (
        "If the wait is expected, do the slow work in ctx.leader_first() or ctx.from_leader(...),\n"
        "which have no deadline, or raise Timeouts(collective=...)."
    )
    return CollectiveTimeout(f"{text}\n{advice}", missing)


def table(sides: Sequence[Side]) -> str:
    """One row a side, the largest first. Past a screenful, the smallest matter most."""
    ordered = sorted(sides, key=lambda side: (-side.mask.bit_count(), side.mask & -side.mask))
    hidden = ordered[1 : 1 - _SHOWN_SIDES] if len(ordered) > _SHOWN_SIDES else []
    shown = [side for side in ordered if side not in hidden]
    who = [
        name_ranks(side.ranks) + (f" ({side.host})" if side.mask.bit_count() == 1 else "")
        for side in shown
    ]
    calls = _shorten([side.call for side in shown])
    rows = [
        f"  {name:{max(map(len, who))}}  {call:{max(map(len, calls))}}  {side.line}".rstrip()
        for name, call, side in zip(who, calls, shown, strict=True)
    ]
    if hidden:
        rows.append(f"  {name_ranks(r for side in hidden for r in side.ranks)}: other calls")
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


def encode(failure: DistctxError) -> dict[str, Any]:
    return {"error": type(failure).__name__, "message": str(failure), "fields": vars(failure)}


def decode(data: dict[str, Any]) -> DistctxError:
    failure: DistctxError = _ERRORS[data["error"]](data["message"], **data["fields"])
    return failure
