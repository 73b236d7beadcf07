"""`distctx.run`: calling a function again, in a new block, after a fault that passes.

The rank that raises decides whether its error is worth a restart, and says so in its report, so all
ranks go by the same word. They then leave the block and meet again. Should two ranks raise at once
and decide differently, one of them never comes, and the others end with their first error.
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


# A rank leaves a failed block within `grace`, or is ended. It is then back in a moment.
_TO_COME_BACK = 10.0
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
    """Call `fn(ctx, *args, **kwargs)` in a block, and call it again after a transient fault.

    It works under any launcher, since no process ends. `fn` must build its own model and restore
    its last checkpoint, as it would in a new job. A process that dies needs `distctx run`.

    Args:
        fn: What each rank runs, inside an open context.
        max_restarts: How many times it may be called again. After that, the last error is raised.
        retry_on: All ranks restart when one raises such an error, or one with such a `__cause__`.
            A mismatch, a timeout of the job, a `UsageError` or a device's error never counts.
        args: Passed to `fn` after the context.
        kwargs: Passed to `fn` by name.
        **auto_options: Passed to `DistributedContext.auto`.

    Returns:
        What `fn` returned on this rank.
    """
    if type(max_restarts) is not int or max_restarts < 0:
        raise UsageError(f"max_restarts={max_restarts!r} is not a count. Give 0 or more.")
    kinds = tuple(retry_on) if isinstance(retry_on, (tuple, list)) else (retry_on,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise UsageError(f"retry_on={retry_on!r} is not exception classes. Give, say, (OSError,).")

    attempt, outer = _Attempt(kinds), DistributedContext.current(None)
    pauses = faults.Pauses()
    for restart in range(1, max_restarts + 2):
        began = time.monotonic()
        try:
            return attempt.make(lambda ctx: fn(ctx, *args, **(kwargs or {})), auto_options)
        except Exception as error:
            if restart > max_restarts or not attempt.is_worth_repeating(error, outer):
                raise
            pause = pauses.after(time.monotonic() - began, attempt.has_updated)
            attempt = attempt.following(error, f"restart {restart} of {max_restarts}")
            attempt.longest_pause = pauses.longest
        _free_the_last_attempt()
        time.sleep(pause if outer is None else 0)  # a test double must not slow its test down
    raise AssertionError("the last attempt returns or raises")


@attrs.define
class _Attempt:
    """One call of the user's function.

    Attributes:
        kinds: The user's `retry_on`.
        earlier: The report of the error that ended the attempt before, if there was one.
        was_told_to_stop: Whether a scheduler's warning came during an earlier attempt.
        longest_pause: The most that another rank may have waited before it.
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
        """Whether it has got as far as an update."""
        return self._session is not None and self._session.state.progress.updates > 0

    def make(self, call: Callable[[DistributedContext], T], options: dict[str, Any]) -> T:
        """Open a block, and call the function in it."""
        if self.earlier:
            limits = check_timeouts(options.get("timeouts")) or Timeouts()
            startup = min(limits.startup, limits.grace + _TO_COME_BACK + self.longest_pause)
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
            if self._session is None and _was_found_passing(error):
                # A quicker rank met its fault while this one was still entering the block.
                launch = ctx._resolver.resolve(os.environ)
                self._failure, self._is_leader = error, launch is not None and launch.rank == 0
            elif self._session is None and self.earlier:
                raise self.earlier from error
            raise
        finally:
            if self._session:
                self._failure = self._session.state.failure.error

    def is_worth_repeating(self, error: Exception, outer: DistributedContext | None) -> bool:
        """Whether all ranks restart after `error`. `outer` is a block around `run`, if any."""
        first = self._failure
        if self._session is None and first is None:
            return False
        if outer is not None:
            if first is None and self._is_transient(error) and not outer._can_start_over_alone:
                raise UsageError(
                    "distctx.run cannot restart inside an open block, which spawn and simulate "
                    "are too. Call it outside any, in a script that a launcher starts."
                ) from error
            return first is None and self._is_transient(error)
        own_will_do = isinstance(error, RankFailure) or self._is_transient(error)
        has_no_broken_group = not dist.is_initialized()  # an adopted one is not ours to remake
        return _was_found_passing(first) and own_will_do and has_no_broken_group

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
        is_final = any(faults.would_come_again(each) or faults.is_of_device(each) for each in chain)
        if self._has_returned or not isinstance(error, Exception) or is_final:
            return False
        return any(isinstance(each, self.kinds) for each in chain)


def _was_found_passing(report: DistctxError | None) -> bool:
    """Whether the rank that raised has decided for a restart."""
    return isinstance(report, RankFailure) and report._is_transient


def _free_the_last_attempt() -> None:
    """The old model is usually in a cycle, and two may not fit the device.

    One collection can leave garbage that its finalizers have let go of.
    """
    patches = Patches()
    loader_private.end_workers_together(patches, lambda: True)
    try:
        for _ in range(_MOST_COLLECTIONS):
            if not gc.collect():
                return
    finally:
        patches.undo()
