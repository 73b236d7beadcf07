"""End a failed job: abort its blocked collectives and, as a last resort, end the process."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distctx._adapters import c10d_private
from distctx._internal import frames, parent
from distctx._internal.clock import Clock
from distctx._internal.frames import stack_of
from distctx.health import output, reports
from distctx.health.rank.state import RankState
from distctx.health.watching import activity

# Freeing a thread that is blocked in Gloo or NCCL.


# Gloo keeps a set of connections for each interface, and a tag picks among them.
_UNUSED_TAGS = range(1 << 30, (1 << 30) + 8)


def close_gloo(gloo: Any) -> None:
    """Close all connections of a Gloo group, so that the calls which are blocked in it raise.

    Gloo's own `abort` frees no call. But a wait that times out closes all of the connections.
    """
    if gloo.size() == 1:
        return
    for tag in _UNUSED_TAGS[: len(c10d_private.gloo_devices(gloo))]:
        with contextlib.suppress(RuntimeError):
            gloo.recv_anysource([torch.empty(1)], tag).wait(timedelta(milliseconds=1))


def abort_groups() -> None:
    """Abort every process group that torch knows of, including the user's own."""
    for group in c10d_private.all_groups():
        if gloo := c10d_private.gloo_behind(group):
            close_gloo(gloo)
    backends = list(c10d_private.device_backends().values())
    is_nccl = bool(backends) and "nccl" in dist.get_backend_config()
    if is_nccl and not any(map(c10d_private.is_second_nccl, backends)):
        c10d_private.abort_in_one_step()
        return
    # One abort may wait for a kernel that only another group's abort can end, so all of them run at
    # once.
    aborts = [backend.abort for backend in backends if hasattr(backend, "abort")]
    threads = [_start_or_call(abort, "distctx-abort") for abort in aborts]
    for thread in filter(None, threads):
        thread.join()


def release_in_background(release: Callable[[], None], then: Callable[[], None]) -> threading.Event:
    """Call `release` on a thread of its own, since NCCL's abort can block forever.

    The returned event is set once `release` has ended, and `then` is called after that.
    """
    done = threading.Event()

    def run() -> None:
        try:
            release()
        except Exception as error:
            trace = reports.format_traceback(error)
            output.warn(f"could not free this rank's blocked calls:\n{trace}")
        done.set()
        then()

    _start_or_call(run, "distctx-abort")
    return done


def _start_or_call(call: Callable[[], None], name: str) -> threading.Thread | None:
    """Run `call` on a new thread and return that, or run it here if no thread can start."""
    thread = threading.Thread(target=call, name=name, daemon=True)
    try:
        thread.start()
    except RuntimeError:  # early Python 3.12 starts no thread at exit
        call()
        return None
    return thread


@contextlib.contextmanager
def dropping_backends_last() -> Iterator[None]:
    """Keep the Gloo backends alive while the body destroys groups and drops its references.

    On torch 2.6, a group's destructor holds the GIL while it joins a Gloo thread that may need the
    GIL. The destructor of the Gloo backend releases the GIL, so the backends must outlive their
    groups.
    """
    gloos = list(map(c10d_private.gloo_behind, c10d_private.all_groups()))
    try:
        yield
    finally:
        gloos.clear()


@contextlib.contextmanager
def dropping_meanwhile(gloos: list[Any]) -> Iterator[None]:
    """Drop each group in `gloos` on a thread of its own while the body runs.

    Closing a Gloo group waits for Gloo's 10 ms tick, so closing them one by one would be slow.
    """
    with contextlib.ExitStack() as threads:
        while gloos:
            only_reference = [gloos.pop()]
            if thread := _start_or_call(only_reference.clear, "distctx-close"):
                threads.callback(thread.join)
        yield


def destroy(group: dist.ProcessGroup | None = None) -> None:
    """Destroy `group` if it still exists. With None, destroy every group."""
    with dropping_backends_last():
        if dist.is_initialized() and (group is None or group in c10d_private.all_groups()):
            dist.destroy_process_group(group)
        del group


# Ending a process that cannot leave its `with` block within `Timeouts.grace`.


_TICK = 0.25


def end_process(state: RankState, problem: str) -> None:
    """Print the job's failure and end the process, unless the rank is paused in a debugger.

    Args:
        state: The rank.
        problem: What the rank is still doing, such as "is still inside the block".
    """
    stack, error = stack_of(state.thread), state.failure.error
    if activity.in_debugger(stack):
        return
    report = f"{type(error).__name__}: {error}\n" if error else ""
    output.print_before_exit(
        f"{report}Rank {state.rank} {problem} after {state.timeouts.grace:g} s, so distctx ends "
        f"its process. It was at:\n{frames.user_stack(stack)}"
    )
    parent.tell("stuck", error and [type(error).__name__, str(error), vars(error)])
    os._exit(1)


@contextlib.contextmanager
def limited_to_grace(state: RankState, problem: str) -> Iterator[None]:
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
