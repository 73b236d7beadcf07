"""One collective call: counted, watched, and checked against the call of every other rank.

torch pairs collectives by their order alone, so ranks that make different calls hang or get wrong
values. Here, every call begins with an *exchange* of one small message that describes the call.
Small values travel in the same message, so most calls need no communication beyond the check.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import TracebackType
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

import torch

from distctx._adapters import module_private
from distctx._internal import frames
from distctx.collectives import claims
from distctx.collectives.claims import ClaimsByRule, Iterations
from distctx.collectives.group import Group
from distctx.errors import DistctxError, DivergenceWarning, UsageError
from distctx.health import reports
from distctx.health.rank.state import Wait
from distctx.health.recovery.interrupt import shielded
from distctx.health.reports import RankStatus
from distctx.health.watching import activity


class Envelope(NamedTuple):
    """What one rank puts into an exchange, or the merged messages of several consecutive ranks.

    Attributes:
        signature: The call's description, and a digest of the order of gradient syncs before it. It
            is None once the ranks are known to differ.
        lines: Each line of the user's code that made the call, with the lowest rank that called
            from there. It is empty for calls whose lines are not compared.
        claims: What samplers and loaders want the ranks to compare.
        iterations: The callers' iterations over loaders of uneven length, for calls that compare
            them.
        problem: Why some rank cannot take part, such as a value that cannot be pickled.
        payload: The operation's own data.
    """

    signature: tuple[str, int] | None
    lines: dict[str, int]
    claims: ClaimsByRule
    iterations: Iterations
    problem: str | None
    payload: Any


def merge_envelopes(
    merge_payloads: Callable[[Any, Any], Any], low: Envelope, high: Envelope
) -> Envelope:
    """Merge the messages of two adjacent ranges of ranks, and their payloads if the calls agree."""
    problem = low.problem or high.problem
    if problem or low.signature is None or low.signature != high.signature:
        return Envelope(None, {}, {}, frozenset(), problem, None)
    lines = high.lines | low.lines
    all_claims = claims.merge(low.claims, high.claims) if low.claims or high.claims else {}
    iterations = low.iterations | high.iterations
    payload = merge_payloads(low.payload, high.payload)
    return Envelope(low.signature, lines, all_claims, iterations, None, payload)


T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def eager(fn: F) -> F:
    """Make `fn` a single graph break under `torch.compile`, without importing the compiler."""
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(fn)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not module_private.compiler_loaded():
            return fn(*args, **kwargs)
        if not disabled:
            disabled.append(torch.compiler.disable(fn))
        return disabled[0](*args, **kwargs)

    return cast(F, run)


def collective(fn: F) -> F:
    """Mark `fn` as making collective calls: it is never interrupted, and never compiled."""
    return eager(shielded(fn))


def _first_given(low: Any, high: Any) -> Any:
    """A merge that keeps the payload of the lowest rank whose payload is not None."""
    return high if low is None else low


class Call(Wait):
    """One collective call. Its `with` statement holds the exchanges and any tensor transfers.

    Args:
        group: The ranks that must all make this call.
        what: A description of the call. Reports show it, and it must be the same on all ranks.
        tag: The user's addition to that description.
        same_line: Warn if ranks call from different lines, unless there is a tag.
        same_loop: Fail if some ranks are in a loop over a loader that others have finished, unless
            there is a tag.
        patient: Wait for a live rank with no deadline.
        limit: A deadline in seconds that replaces `Timeouts.collective`.
        advice: The advice at the end of a mismatch report.
    """

    def __init__(
        self,
        group: Group,
        what: str,
        tag: object = None,
        *,
        same_line: bool = False,
        same_loop: bool = False,
        patient: bool = False,
        limit: float | None = None,
        advice: str = reports.SAME_ORDER,
    ) -> None:
        signature = group.label + (what if tag is None else f"{what} tag={tag!r}")
        line = frames.user_line_of(group.state.thread)
        super().__init__(group.communicator.channel, signature, line, patient=patient, limit=limit)
        self.group, self._advice = group, advice
        self._compares_lines = same_line and tag is None
        self._compares_loops = same_loop and tag is None
        self._lines: dict[str, int] = {}

    def __enter__(self) -> Call:
        group, state = self.group, self.group.state
        group.check_open(self.what)
        if state.guards:
            group.refuse_in_guard(self.what)
        if isinstance(busy := state.progress.wait, Call):
            raise UsageError(
                f"{self.what} was called while {busy.what} at {busy.line} was still running. "
                "Make collective calls from one thread at a time, and not from a signal handler. "
                "To save when a signal comes, use ctx.watch_preemption()."
            )
        self.handling = state.handled_exception()
        state.progress.begin(self)
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        state = self.group.state
        try:
            if error is None or state.failure.explains(error):
                state.failure.check()  # an aborted NCCL call returns as if it had worked
            elif not isinstance(error, DistctxError) and state.failure.error is None:
                state.failure.blame_self(error)  # the others are left in the middle of the call
        finally:
            state.progress.end()
        if len(self._lines) > 1 and error is None:
            self._warn_of_lines()

    def exchange(
        self,
        payload: Any = None,
        merge: Callable[[Any, Any], Any] = _first_given,
        problem: str | None = None,
    ) -> Any:
        """Check that all ranks are in this call, and return their merged payloads.

        Args:
            payload: This rank's data, which must be picklable.
            merge: Joins the payloads of two adjacent ranges of ranks. The lower ranks come first.
            problem: Why this rank cannot take part. It is raised as a `UsageError` on all ranks, so
                that no rank is left waiting.
        """
        communicator, rank = self.group.communicator, self.group.state.rank
        mine = Envelope(
            (self.what, communicator.lanes.order),
            {self.line: rank} if self._compares_lines else {},
            communicator.claims.take(rank),
            communicator.passes.current if self._compares_loops else frozenset(),
            problem and f"{self.what} at {self.line} failed on rank {rank}: {problem}",
            payload,
        )
        merged = self._merge_all(mine, functools.partial(merge_envelopes, merge))
        if merged.problem:
            raise UsageError(merged.problem)
        if merged.signature is None:
            self._report_calls()
        if claims.are_uneven(merged.iterations):
            self._report_loops(merged.iterations)
        if merged.claims and (broken := claims.first_broken(merged.claims)):
            self._report_claims(broken)
        self._lines = merged.lines
        return merged.payload

    def _merge_all(self, message: T, merge: Callable[[T, T], T]) -> T:
        return self.group.links.exchange.merge_all(message, merge)

    def _report_calls(self) -> NoReturn:
        state, lanes = self.group.state, self.group.communicator.lanes
        what = self.what
        if len(self._merge_all({lanes.order}, set.union)) > 1:
            what = f"after {lanes.describe()}: {what}"
        status = RankStatus(1 << state.rank, state.host, what, self.line)
        status = activity.with_details(state, status, self)
        every = self._merge_all(self.group.communicator.passes.current, frozenset.union)
        advice = claims.UNEVEN_LOOP_ADVICE if claims.are_uneven(every) else self._advice
        self._fail(f"ranks disagree on collective {self.number}", [status], advice)

    def _report_loops(self, every: Iterations) -> NoReturn:
        state, own = self.group.state, self.group.communicator.passes.current
        is_past = any(has_ended and (identity, False) in every for identity, has_ended in own)
        where = "past the loop" if is_past else "still in the loop"
        status = RankStatus(1 << state.rank, state.host, f"{self.what}, {where}", self.line)
        title = f"ranks are in different loops at collective {self.number}"
        self._fail(title, [status], claims.UNEVEN_LOOP_ADVICE)

    def _report_claims(self, rule: claims.Rule) -> NoReturn:
        state, own = self.group.state, self.group.communicator.claims.taken(rule)
        line = own[-1][1] if own else self.line
        if not rule.is_mismatch:
            raise UsageError(f"{rule.problem} (the loader of {line}). {rule.advice}")
        claimed = "; ".join(dict.fromkeys(claim.text for claim, _ in own)) or "no such iteration"
        self._fail(
            rule.problem, [RankStatus(1 << state.rank, state.host, claimed, line)], rule.advice
        )

    def _fail(self, title: str, own: list[RankStatus], advice: str) -> NoReturn:
        """Raise the mismatch. All ranks have seen it, so one more exchange collects their rows."""
        statuses = self._merge_all(own, reports.merge_statuses)
        failure = self.group.state.failure
        failure.record(reports.mismatch(title, statuses, advice))
        failure.throw()

    def _warn_of_lines(self) -> None:
        by_rank = sorted(self._lines.items(), key=lambda item: item[1])
        (line, rank), (other_line, other_rank) = by_rank[:2]
        pair, warned_of = frozenset((line, other_line)), self.group.communicator.warned_of_lines
        if pair not in warned_of:
            warned_of.add(pair)
            frames.warn(
                f"{self.what[:80]} was called from different lines: {line} on rank {rank}, "
                f"{other_line} on rank {other_rank}. If a rank skipped a call, the result mixes "
                "unrelated values. If this is intended, give both calls the same tag=.",
                DivergenceWarning,
            )
