"""`distctx.run`: calling a function again, in a new context, after a transient fault.

The rank that raises decides whether its error is worth a restart, and says so in its failure
report, so all ranks follow the same decision. They then leave the `with` block and hold a new
rendezvous. If two ranks raise at once and decide differently, one of them never arrives there, and
the others end with their original error.
"""

from __future__ import annotations

import copy
import gc
import os
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import torch.distributed as dist

from distctx._adapters import loader_private
from distctx._internal.patches import Patches
from distctx._internal.terminal import logger
from distctx.context import DistributedContext
from distctx.errors import (
    DistctxError,
    LaunchError,
    RankFailure,
    UsageError,
)
from distctx.runtime.session import Session
from distctx.supervision import faults
from distctx.timeouts import Timeouts, check_timeouts

T = TypeVar("T")
Kinds = type[BaseException] | tuple[type[BaseException], ...]


# A rank leaves a failed block within `grace`, or is ended. It then has this many more seconds to
# reach the next rendezvous.
_REJOIN_SECONDS = 10.0
_MOST_COLLECTIONS = 4


def run(
    fn: Callable[..., T],
    *,
    max_restarts: int,
    retry_on: Kinds = faults.TRANSIENT,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    **auto_options: Any,
) -> T:
    """Call `fn(ctx, *args, **kwargs)` in a new context, and again after each transient fault.

    No process exits, so this works under any launcher. `fn` must build its own model and restore
    its last checkpoint, as it would in a new job. Call this outside any `with` block. To recover
    from a process that dies, use the command `distctx run --max-restarts` instead.

    Args:
        fn: The function that each rank runs. It gets an open context as its first argument.
        max_restarts: How many times `fn` may be called again. After that, the last error is raised.
        retry_on: The exception classes that count as transient. All ranks restart when any rank
            raises one of them, or an error that one of them has caused. `CollectiveMismatch`,
            `CollectiveTimeout`, `UsageError` and GPU errors are never retried.
        args: Positional arguments for `fn`, after the context.
        kwargs: Keyword arguments for `fn`.
        **auto_options: Keyword arguments for `DistributedContext.auto`.

    Returns:
        What `fn` returned on this rank.
    """
    if type(max_restarts) is not int or max_restarts < 0:
        raise UsageError(f"max_restarts={max_restarts!r} is not valid. Pass an integer, 0 or more.")
    kinds = tuple(retry_on) if isinstance(retry_on, (tuple, list)) else (retry_on,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise UsageError(
            f"retry_on={retry_on!r} is not valid. Pass an exception class or a tuple of them, such "
            "as (OSError,)."
        )

    attempt, outer = _Attempt(kinds), DistributedContext.current(None)
    backoff = faults.Backoff()
    for restart in range(1, max_restarts + 2):
        began = time.monotonic()
        try:
            return attempt.make(lambda ctx: fn(ctx, *args, **(kwargs or {})), auto_options)
        except Exception as error:
            if restart > max_restarts or not attempt.is_worth_repeating(error, outer):
                raise
            pause = backoff.after(time.monotonic() - began, attempt.has_updated)
            attempt = attempt.following(error, f"restart {restart} of {max_restarts}")
            attempt.longest_pause = backoff.longest
        _free_the_last_attempt()
        time.sleep(pause if outer is None else 0)  # a test double must not slow its test down
    raise AssertionError("the last attempt returns or raises")


@attrs.define
class _Attempt:
    """One call of the user's function.

    Attributes:
        kinds: The user's `retry_on`.
        earlier: The report of the error that ended the previous attempt, if there was one.
        was_told_to_stop: Whether preemption was requested during an earlier attempt.
        longest_pause: The longest that any rank may have paused before this attempt.
    """

    kinds: tuple[type[BaseException], ...]
    earlier: RankFailure | None = None
    was_told_to_stop: bool = False
    longest_pause: float = 0
    _session: Session | None = None
    _has_returned: bool = False
    _is_leader: bool = False
    _failure: DistctxError | None = None

    @property
    def has_updated(self) -> bool:
        """Whether this attempt has made an optimizer update."""
        return self._session is not None and self._session.state.progress.updates > 0

    def make(self, call: Callable[[DistributedContext], T], options: dict[str, Any]) -> T:
        """Open a context, and call the function in it."""
        if self.earlier:
            limits = check_timeouts(options.get("timeouts")) or Timeouts()
            startup = min(limits.startup, limits.grace + _REJOIN_SECONDS + self.longest_pause)
            options = {**options, "timeouts": attrs.evolve(limits, startup=startup)}
        ctx = DistributedContext.auto(**options)
        try:
            with ctx:
                self._session = session = ctx._open_session("distctx.run")
                self._is_leader = ctx.is_leader
                session.state.failure.is_transient = self._is_transient
                session.was_told_to_stop |= self.was_told_to_stop
                result = call(ctx)
                self._has_returned = True  # others may leave now, so this rank must not restart
                return result
        except (LaunchError, RankFailure) as error:
            if self._session is None and _is_marked_transient(error):
                # A quicker rank failed while this one was still entering the `with` block.
                launch = ctx._resolver.resolve(os.environ)
                self._failure, self._is_leader = error, launch is not None and launch.rank == 0
            elif self._session is None and self.earlier:
                raise self.earlier from error
            raise
        finally:
            if self._session:
                self._failure = self._session.state.failure.error

    def is_worth_repeating(self, error: Exception, outer: DistributedContext | None) -> bool:
        """Return whether all ranks restart after `error`. `outer` is any context around `run`."""
        first = self._failure
        if self._session is None and first is None:
            return False
        if outer is not None:
            if first is None and self._is_transient(error) and not outer._can_start_over_alone:
                raise UsageError(
                    "distctx.run cannot restart inside an open block, because the outer context "
                    "keeps the ranks connected. spawn and simulate open one too. Call distctx.run "
                    "outside any `with` block, in a script that a launcher starts."
                ) from error
            return first is None and self._is_transient(error)
        own_will_do = isinstance(error, RankFailure) or self._is_transient(error)
        has_no_broken_group = not dist.is_initialized()  # we cannot recreate an adopted group
        return _is_marked_transient(first) and own_will_do and has_no_broken_group

    def following(self, error: Exception, label: str) -> _Attempt:
        """Log the restart, and return the next attempt, which holds nothing of this one."""
        first, told = self._failure, self.was_told_to_stop
        cause = str(first) if first else "".join(traceback.format_exception_only(error))
        if self._is_leader:
            logger.warning("%s: %s", label, cause.rstrip())
        if self._session:
            told |= any(notice.received for notice in self._session.notices)
        # A copy has no traceback, whose frames would keep this attempt alive.
        earlier = copy.copy(first) if isinstance(first, RankFailure) else None
        return _Attempt(self.kinds, earlier, told)

    def _is_transient(self, error: BaseException) -> bool:
        chain = list(faults.with_causes(error))
        is_final = any(faults.would_recur(each) or faults.is_device_error(each) for each in chain)
        if self._has_returned or not isinstance(error, Exception) or is_final:
            return False
        return any(isinstance(each, self.kinds) for each in chain)


def _is_marked_transient(report: DistctxError | None) -> bool:
    """Return whether the rank that raised has decided that its error is worth a restart."""
    return isinstance(report, RankFailure) and report._is_transient


def _free_the_last_attempt() -> None:
    """Collect the old model, which is usually in a reference cycle. Two may not fit on the GPU.

    This repeats, because the finalizers that one collection runs can release more garbage.
    """
    patches = Patches()
    loader_private.end_workers_together(patches, lambda: True)
    try:
        for _ in range(_MOST_COLLECTIONS):
            if not gc.collect():
                return
    finally:
        patches.undo()
