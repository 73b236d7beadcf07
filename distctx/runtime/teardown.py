"""Leaving a block because of an exception."""

from __future__ import annotations

import contextlib

from distctx._internal import frames
from distctx.health.rank.state import RankState
from distctx.health.recovery.interrupt import Interrupt


def is_clean(error: BaseException | None) -> bool:
    """Whether a block that ends with `error` has succeeded. `sys.exit(0)` counts as success."""
    return error is None or (isinstance(error, SystemExit) and error.code in (0, None))


def raise_real_cause(state: RankState, error: BaseException) -> None:
    """If `error` is only how the job's failure reached this rank, raise that failure instead."""
    if isinstance(error, Interrupt) or state.failure.explains(error):
        state.failure.check()


def give_back(
    state: RankState, resources: contextlib.ExitStack, error: BaseException | None
) -> None:
    """Unwind `resources`. An `error` is recorded first, so that the watchdog can report it."""
    state.failure.mark_delivered()
    if error is not None:
        state.failure.blame_self(error)
        _release_frames(error)
    resources.close()


def _release_frames(error: BaseException | None) -> None:
    """A traceback through torch holds process groups, and with them threads and ports."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        trace = error.__traceback__
        while trace:
            if next(frames.user_frames(trace.tb_frame), None) is not trace.tb_frame:
                with contextlib.suppress(RuntimeError):  # still running
                    trace.tb_frame.clear()
                    trace.tb_frame.f_locals  # noqa: B018  (refreshes a cached copy)
            trace = trace.tb_next
        error = error.__context__
