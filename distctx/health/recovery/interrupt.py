"""Interrupt a rank's thread when the job has failed, and let its watchdog hear of signals."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

from distctx._internal import frames
from distctx._internal.frames import stack_of
from distctx.health import reports
from distctx.health.rank.state import RankState

# Letting the watchdog hear of a signal while the main thread is blocked in C++.
#
# Python runs a signal's handler only once the main thread is back in Python code. But it writes the
# signal's number at once to the *wake-up descriptor*, of which a process has just one. An event
# loop sets that descriptor for itself, and asyncio afterwards resets it to -1 rather than to what
# it was. Only the main thread can set it again, and that thread may go straight into a blocking
# call. So `signal.set_wakeup_fd` is wrapped for the length of the `with` block. Other code gets the
# descriptor whenever it asks, and when that code gives it up, it returns to the watchdog.


_NONE = -1


@contextlib.contextmanager
def _sharing_wakeup_fd(ours: int) -> Iterator[None]:
    """Have Python write signal numbers to `ours`, except while other code wants them.

    Only the main thread may enter this.
    """
    plain, owner = signal.set_wakeup_fd, os.getpid()

    def set_wakeup_fd(descriptor: int, /, **options: Any) -> int:
        if descriptor == _NONE and owner == os.getpid():
            previous = plain(ours, warn_on_full_buffer=False)
        else:
            previous = plain(descriptor, **options)
        return _NONE if previous == ours else previous

    set_wakeup_fd(set_wakeup_fd(_NONE))
    signal.set_wakeup_fd = set_wakeup_fd
    try:
        yield
    finally:
        owner = 0
        if signal.set_wakeup_fd is set_wakeup_fd:
            signal.set_wakeup_fd = plain
        if threading.current_thread() is threading.main_thread():
            plain(set_wakeup_fd(_NONE))
        ours = _NONE  # a module that was imported meanwhile may keep the wrapper


# Raising the job's failure in a thread that is not in a distctx call.
#
# When another rank fails, this one may be anywhere: computing, asleep, or waiting for a loader. If
# it found out only at its next collective call, it could hold its GPU for hours. Ending the process
# would skip the user's `finally` clauses. So the watchdog raises an exception in the rank's thread,
# much as Ctrl-C does.
#
# For the main thread, the watchdog sends a signal whose handler raises, because only a signal also
# ends a sleep or a blocking read. Any other thread gets an asynchronous exception from the
# interpreter.
#
# An exception that can appear between any two bytecodes could leave distctx's own work half done,
# such as leaving the `with` block or saving a file. A flag that says "not now" does not help,
# because the exception can arrive between entering a function and setting the flag. So functions
# are marked instead, with `shielded` and `exposed`. The handler walks the stack outwards, and the
# nearest marked frame decides. While the rank is shielded, the watchdog keeps trying.


F = TypeVar("F", bound=Callable[..., Any])

# This signal is ignored by default, so it does no harm if it arrives after the `with` block.
_SIGNAL = signal.SIGURG
_TERM_WAIT = 0.3
_shields: dict[CodeType, bool] = {}


class Interrupt(BaseException):
    """Raised in a rank's thread when the job has failed.

    `except Exception` cannot swallow it. Leaving the `with` block replaces it with the real error.
    """


def shielded(fn: F) -> F:
    """Mark `fn` and all that it calls as never to be interrupted. It must check for failures."""
    _shields[fn.__code__] = True
    return fn


def exposed(fn: F) -> F:
    """Mark `fn` as running the user's code, which may be interrupted even in `shielded` code."""
    _shields[fn.__code__] = False
    return fn


def _may_interrupt(state: RankState, stack: Iterable[FrameType]) -> bool:
    """Whether the rank may be interrupted now, given its frames, innermost first."""
    if state.failure.error is None or state.failure.delivered or state.forked:
        return False
    for each in stack:
        if each.f_code.co_name == "__del__":  # Python would discard the exception
            return False
        if each.f_code in _shields:
            return not _shields[each.f_code]
    return True


def _unwinding(frame: FrameType | None) -> bool:
    """Whether `frame` has raised and is about to call an `__exit__`, which must not be skipped.

    Python 3.10 can run a signal handler at that point.
    """
    trace = sys.exc_info()[2]
    return trace is not None and trace.tb_frame is frame and trace.tb_lasti == frame.f_lasti


def _handling_a_symptom() -> bool:
    """Whether the rank is handling a broken connection, whose `finally` clauses must finish.

    Code that such a clause calls may be handling an error of its own, so the whole chain of
    contexts is searched.
    """
    error, seen = sys.exc_info()[1], set()
    while error is not None and id(error) not in seen:
        if reports.is_symptom(error):
            return True
        seen.add(id(error))
        error = error.__context__
    return False


def send(state: RankState) -> None:
    """Interrupt the rank's thread, unless it is in shielded code or already has the failure."""
    if state.failure.delivered:
        return
    if state.thread == threading.main_thread().ident:
        signal.pthread_kill(state.thread, _SIGNAL)  # only a signal also ends a sleep
    elif _may_interrupt(state, stack_of(state.thread)):
        state.failure.mark_delivered()
        thread = ctypes.c_ulong(state.thread)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Interrupt))


@contextlib.contextmanager
def handling(number: int, handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Install a signal handler, and remove it afterwards unless it has been replaced."""
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        on_main = threading.current_thread() is threading.main_thread()
        if on_main and signal.getsignal(number) is handler:
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


@contextlib.contextmanager
def receiving(state: RankState, wake_descriptor: int, supervised: bool) -> Iterator[None]:
    """Let the main thread be interrupted, and the watchdog hear of signals while it is blocked.

    Args:
        state: The rank.
        wake_descriptor: Where Python should write the number of each signal.
        supervised: Whether the launcher sends SIGTERM to the other ranks when one rank dies.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def raise_interrupt(number: int, frame: FrameType | None) -> None:
        is_due = _may_interrupt(state, frames.outwards(frame))
        if is_due and not _unwinding(frame) and not _handling_a_symptom():
            state.failure.mark_delivered()
            if sys.unraisablehook is not retry_if_discarded:
                earlier_hooks.append(sys.unraisablehook)
                sys.unraisablehook = retry_if_discarded
            raise Interrupt(str(state.failure.error))

    @shielded
    def retry_if_discarded(unraisable: Any) -> None:
        """Python discards what a weak reference's callback raises, so interrupt the rank again."""
        if isinstance(unraisable.exc_value, Interrupt):
            state.failure.delivered = False
        else:
            earlier_hooks[0](unraisable)

    def put_hook_back() -> None:
        if sys.unraisablehook is retry_if_discarded:
            sys.unraisablehook = earlier_hooks[0]

    earlier_hooks: list[Callable[[Any], object]] = []
    with contextlib.ExitStack() as stack:
        stack.callback(put_hook_back)
        stack.enter_context(handling(_SIGNAL, raise_interrupt))
        stack.enter_context(_sharing_wakeup_fd(wake_descriptor))
        if supervised and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            stack.enter_context(_reporting_before_sigterm(state))
        yield


@contextlib.contextmanager
def _reporting_before_sigterm(state: RankState) -> Iterator[None]:
    """Hold back torchrun's SIGTERM, so that this rank can report which rank died.

    When a rank dies, torchrun sends SIGTERM to the others sooner than they could print the cause.
    """
    absorbed = []

    def on_term(number: int, frame: FrameType | None) -> None:
        deadline = time.monotonic() + _TERM_WAIT / 3
        while not state.forked and state.failure.error is None and time.monotonic() < deadline:
            time.sleep(0.005)
        if state.failure.error is None or state.forked:
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
        absorbed.append(number)

    with handling(signal.SIGTERM, on_term):
        yield
        deadline = time.monotonic() + _TERM_WAIT
        while getattr(state.failure.error, "kind", "") == "died" and not absorbed:
            if time.monotonic() > deadline:
                break
            time.sleep(0.005)
