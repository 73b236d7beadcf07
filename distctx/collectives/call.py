"""One collective call: counted, watched, and checked against every other rank's."""

from __future__ import annotations

import functools
import sys
import warnings
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn, TypeVar, cast

import torch

from distctx._internal import frames, torch_private
from distctx.collectives.group import Group
from distctx.errors import DistctxError, DivergenceWarning, UsageError
from distctx.health import reports
from distctx.health.interrupt import shielded
from distctx.health.reports import Side
from distctx.health.state import Wait

F = TypeVar("F", bound=Callable[..., Any])
Message = tuple[Any, Any, Any, Any, Any]

_SAME_DATA = (
    "Every rank must give a sampler or loader the same dataset, seed and epoch; it shards them\n"
    "by itself."
)


def eager(fn: F) -> F:
    """`fn` is one graph break under `torch.compile`, without the seconds that loading it takes."""
    disabled: list[Callable[..., Any]] = []

    @functools.wraps(fn)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch_private.compiler_loaded():
            return fn(*args, **kwargs)
        if not disabled:
            disabled.append(torch.compiler.disable(fn))
        return disabled[0](*args, **kwargs)

    return cast(F, run)


def collective(fn: F) -> F:
    """`fn` is never interrupted, and never compiled."""
    return eager(shielded(fn))


def first_given(low: Any, high: Any) -> Any:
    return high if low is None else low


class Call(Wait):
    """`with Call(...) as call:` holds one or more exchanges, and any bulk transfers between.

    `what` is both the text that reports show and the signature that ranks must agree on.
    """

    def __init__(
        self,
        group: Group,
        what: str,
        tag: object = None,
        *,
        one_line: bool = False,
        patient: bool = False,
        limit: float | None = None,
    ) -> None:
        self.group = group
        self.channel = group.calls
        self.what = group.label + (what if tag is None else f"{what} tag={tag!r}")
        self.line = frames.user_line()
        self.patient, self.limit = patient, limit
        self._one_line = one_line and tag is None
        self._diverged: tuple[Any, ...] = ()
        self._merge_payloads: Callable[[Any, Any], Any] = first_given

    def __enter__(self) -> Call:
        group = self.group
        state = group.state
        if state.failure or state.forked or state.guards or state.wait or group.links is None:
            self._refuse_if_unable()
        if (handling := sys.exc_info()[1]) is not state.ambient:
            self.handling = handling
        self.number = state.counts[self.channel] = state.counts[self.channel] + 1
        state.wait = self
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        state = self.group.state
        try:
            if error is None or state.explains(error):
                state.check()  # an aborted NCCL call returns as if it had worked
            elif not isinstance(error, DistctxError) and state.failure is None:
                state.blame_self(error)  # the others are left in the middle of the call
        finally:
            state.wait = None
        if self._diverged and error is None:
            self._warn_of_lines()

    def exchange(
        self,
        payload: Any = None,
        merge: Callable[[Any, Any], Any] = first_given,
        problem: str | None = None,
    ) -> Any:
        """All ranks' payloads, merged. Any rank's `problem` is a `UsageError` on all of them."""
        group = self.group
        state = group.state
        assert group.links
        self._merge_payloads = merge
        facts = None
        if group.facts:
            facts, group.facts = group.facts, {}
        mine = (
            (self.what, group.history),
            (self.line, state.rank) if self._one_line else None,
            facts,
            problem and f"{self.what} at {self.line} failed on rank {state.rank}: {problem}",
            payload,
        )
        signature, lines, all_facts, problem, payload = group.links.wire.exchange(mine, self._merge)
        if problem:
            raise UsageError(problem)
        if signature is None:
            self._report_calls()
        if all_facts and None in all_facts.values():
            self._report_facts(facts or {}, min(k for k, v in all_facts.items() if v is None))
        if lines and len(lines) > 2:
            self._diverged = lines
        return payload

    def _merge(self, low: Message, high: Message) -> Message:
        signature, lines, facts, problem, payload = low
        problem = problem or high[3]
        if problem or signature is None or signature != high[0]:
            return None, None, None, problem, None
        if lines and len(lines) == 2 and high[1]:  # (line, rank), then a differing pair if any
            lines = high[1] if lines[0] == high[1][0] else lines + high[1][:2]
        if theirs := high[2]:
            facts = facts or {}
            facts = {**facts, **{k: v if facts.get(k, v) == v else None for k, v in theirs.items()}}
        return signature, lines, facts, None, self._merge_payloads(payload, high[4])

    def _refuse_if_unable(self) -> None:
        group = self.group
        group.open_links(self.what)
        group.refuse_in_guard(self.what)
        if isinstance(busy := group.state.wait, Call):
            raise UsageError(
                f"{self.what} was called while {busy.what} at {busy.line} was still running. "
                "Make collective calls from one thread at a time."
            )

    def _report_calls(self) -> NoReturn:
        group, state = self.group, self.group.state
        assert group.links
        what = self.what
        if len(group.links.wire.exchange({group.history}, set.union)) > 1:
            what = f"after {group.describe_syncs()}: {what}"
        handling = reports.format_traceback(self.handling) if self.handling else ""
        side = Side(1 << state.rank, state.host, what, self.line, handling=handling)
        self._fail(f"ranks disagree on collective {self.number}", [side], reports.SAME_ORDER)

    def _report_facts(self, facts: dict[str, tuple[str, str]], key: str) -> NoReturn:
        state = self.group.state
        sides = [Side(1 << state.rank, state.host, *facts[key])] if key in facts else []
        self._fail("ranks disagree on how the data is shared out", sides, _SAME_DATA)

    def _fail(self, title: str, mine: list[Side], advice: str) -> NoReturn:
        group = self.group
        assert group.links
        sides = group.links.wire.exchange(mine, reports.merge_sides)
        group.state.fail(reports.mismatch(title, sides, advice))
        group.state.raise_failure()

    def _warn_of_lines(self) -> None:
        line, rank, other_line, other_rank = self._diverged
        warned = self.group.state.warned
        if (pair := frozenset((line, other_line))) not in warned:
            warned.add(pair)
            warnings.warn(
                f"{self.what[:80]} met from different lines: {line} on rank {rank}, {other_line} "
                f"on rank {other_rank}. If a rank skipped a call, the result mixes different "
                "values. If this is meant, give both calls the same tag=.",
                DivergenceWarning,
                stacklevel=frames.user_depth(),
            )
