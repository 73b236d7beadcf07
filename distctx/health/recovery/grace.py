"""Ending a process that cannot leave its block within `Timeouts.grace`."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

from distctx._internal import frames, parent
from distctx._internal.clock import Clock
from distctx._internal.other_threads import stack_of
from distctx.health import output
from distctx.health.rank.state import RankState
from distctx.health.watching import activity

_TICK = 0.25


def end_process(state: RankState, problem: str) -> None:
    """Print the job's failure and end the process, unless its rank sits in a debugger.

    Args:
        state: The rank.
        problem: What it is still doing, such as "is still inside the block".
    """
    stack, error = stack_of(state.thread), state.failure.error
    if activity.in_debugger(stack):
        return
    report = f"{type(error).__name__}: {error}\n" if error else ""
    output.last_words(
        f"{report}Rank {state.rank} {problem} after {state.timeouts.grace:g} s, so distctx ends "
        f"its process. It was at:\n{frames.user_stack(stack)}"
    )
    parent.tell("stuck", error and [type(error).__name__, str(error), vars(error)])
    os._exit(1)


@contextlib.contextmanager
def limiting(state: RankState, problem: str) -> Iterator[None]:
    """End the process if the body takes longer than `grace`. See `end_process` for `problem`."""
    done = threading.Event()

    def count_down() -> None:
        clock = Clock()
        while not done.wait(_TICK):
            if clock.now() > state.timeouts.grace:
                end_process(state, problem)

    timer = threading.Thread(target=count_down, name="distctx-grace", daemon=True)
    with contextlib.suppress(RuntimeError):  # early Python 3.12 starts no thread at exit
        timer.start()
    try:
        yield
    finally:
        done.set()
        if timer.is_alive():
            timer.join()
