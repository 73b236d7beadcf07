"""Observe a rank's thread and its GPU from the watchdog's thread."""

from __future__ import annotations

import collections
import contextlib
import itertools
import linecache
import os
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from distctx._adapters import c10d_private
from distctx._internal import frames
from distctx._internal.frames import Stack, locals_of, stack_of
from distctx.health import reports
from distctx.health.rank.state import RankState, Wait
from distctx.health.rank.stopwatch import Seconds
from distctx.health.reports import RankStatus
from distctx.health.watching.messages import (
    ANY_OPERATION,
    NOT_STUCK,
    RAW_OPERATION,
    Heartbeat,
    Question,
)

# Recognising what a rank's thread is waiting in.
#
# The context's own calls record that they are waiting. A raw `torch.distributed` call does not, so
# it is recognised by the thread's innermost frame, and by whether the rank is ahead of a neighbour.


_TORCH = os.path.dirname(torch.__file__) + os.sep
_FSDP = os.path.join(_TORCH, "distributed", "fsdp")
_C10D = dist.distributed_c10d.__file__
_DEBUGGERS = ("bdb.py", "pdb.py", "pydevd.py")
_PROMPTS = ("code.py", "interactiveshell.py", "kernelapp.py", "simple_interact.py")
_RUNNING_INPUT = ("runcode", "run_code")
_RAW_CALL = "a torch.distributed call"
_DEVICE_WORK = "a collective on the device"


class RawWait(NamedTuple):
    """A wait for other ranks that does not go through distctx. Equal values are the same wait.

    Attributes:
        place: The file and bytecode offset of the waiting frame, or the number of a device probe.
        operations: How many operations the rank has begun on all process groups together. This
            tells two calls from the same place apart.
        members: The ranks of the call's process group, if they are known.
        what: What a report calls the wait.
        fsdp_group: The name of the process group, if FSDP made the call. All of its members must
            then make the call too.
    """

    place: tuple[str, int]
    operations: int
    members: Sequence[int] | None
    what: str = _RAW_CALL
    fsdp_group: str | None = None


def in_debugger(stack: Stack) -> bool:
    """Whether a debugger has stopped the thread."""
    return any(os.path.basename(frame.f_code.co_filename) in _DEBUGGERS for frame in stack)


def _idle_reason(stack: Stack) -> str:
    """Why the thread waits for a person, in the words of `distctx status`, or "" if it does not."""
    if in_debugger(stack):
        return "in a debugger"
    codes = [frame.f_code for frame in stack]
    prompts = [code for code in codes if os.path.basename(code.co_filename) in _PROMPTS]
    runs_input = any(code.co_name in _RUNNING_INPUT for code in prompts)
    # The classic prompt is written in C, so it has no frames at all.
    return "at a prompt" if not stack or (prompts and not runs_input) else ""


def count_operations() -> dict[str, int]:
    """Count this rank's operations on the default group and on distctx's groups, by group name.

    The user's own groups are left out. They keep torch's timeout, and often carry sends and
    receives, which ranks count differently.
    """
    return {
        name: c10d_private.operations(group) or 0
        for group, name in c10d_private.group_names().items()
        if group is dist.group.WORLD or name.startswith("distctx-")
    }


def _raw_wait(stack: Stack, ahead: bool, on_gpu: bool) -> RawWait | None:
    """Return the `torch.distributed` call that the rank appears to be waiting in, if any.

    Args:
        stack: The stack of the rank's thread.
        ahead: Whether this rank has started an operation that a neighbour has not.
        on_gpu: Whether the rank uses a GPU. Any line that reads a device tensor may then wait.
    """
    theirs = (f for f in stack if not frames.is_ours(f.f_code.co_filename))
    frame = next(theirs, None)
    if frame is None:
        return None
    filename, members, fsdp_group = frame.f_code.co_filename, None, None
    if filename == _C10D:
        if isinstance(group := locals_of(frame).get("group"), dist.ProcessGroup):
            members = _members(group)
            if any(f.f_code.co_filename.startswith(_FSDP) for f in stack):
                fsdp_group = group.group_name
    elif filename.startswith(_TORCH):
        if not ahead:  # DDP and FSDP wait inside backward(), but so does plain arithmetic
            return None
    elif not (ahead and on_gpu) and not _waits_on_work(frame, ahead):
        return None
    started = sum(c10d_private.operations(group) or 0 for group in c10d_private.all_groups())
    return RawWait((filename, frame.f_lasti), started, members, _RAW_CALL, fsdp_group)


def _members(group: dist.ProcessGroup) -> list[int] | None:
    try:
        return dist.get_process_group_ranks(group)
    except (KeyError, ValueError):
        return None


def _waits_on_work(frame: FrameType, ahead: bool) -> bool:
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
    if ".wait(" not in line:
        return False
    names = locals_of(frame)
    return ("async_op" in line and ahead) or any(
        isinstance(value, dist.Work) and f"{name}.wait(" in line for name, value in names.items()
    )


def own_status(state: RankState, arrived: bool, otherwise: str | None) -> RankStatus:
    """This rank's row of a report. `otherwise` says what it does if it is in no distctx call."""
    wait, stack = state.progress.wait, stack_of(state.thread)
    mask, trace = 1 << state.rank, frames.user_stack(stack)
    if wait is not None:
        status = RankStatus(mask, state.host, wait.what, wait.line, arrived, trace)
        return with_details(state, status, wait)
    guards = state.guards
    doing = otherwise or (f"running in {guards[-1].name}" if guards else "running")
    line = frames.user_line_in(stack) if stack else ""
    return RankStatus(mask, state.host, doing, line, arrived, trace)


def with_details(state: RankState, status: RankStatus, wait: Wait) -> RankStatus:
    """Add to `status` the advice for `wait`, and any exception that was being handled in it."""
    advice = wait.model_advice, state.progress.advice
    status = status._replace(model_advice="\n".join(filter(None, advice)))
    if wait.handling is None:
        return status
    trace = reports.format_traceback(wait.handling)
    return status._replace(handling=trace, is_transient=state.failure.is_transient(wait.handling))


# Detecting that a GPU has stopped, without ever making the rank wait for the GPU.
#
# A NCCL call only queues work and returns. If that work never ends, because of a bad link or a late
# rank, the host blocks later, at whichever line next reads a value. The stack does not show why.
#
# So once a second, a thread queues a *probe*: a copy of one byte from the device into pinned host
# memory. The byte arrives when everything that was queued before it is done, and the watchdog only
# reads that byte. The usual method is to record an event after each collective. But that would miss
# the user's own collectives, and querying an event from a second thread breaks the capture of a
# CUDA graph. The query can also block in the driver with the GIL held, which would silence the
# watchdog just when it is needed.


_INTERVAL = 1.0
_POLL = 0.1


class DeviceProbe:
    """Keeps one probe at a time in the queue of a device's default stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        with torch.inference_mode(False):
            self._true = torch.ones(1, dtype=torch.bool, device=device)
            self._landed = torch.ones(1, dtype=torch.bool, device="cpu").pin_memory()
        self._number: int | None = None
        self._stop = threading.Event()

    @property
    def overdue(self) -> int | None:
        """The number of the probe that the device has not run yet, or None if there is none."""
        return None if self._landed.item() else self._number

    def marked_group(self) -> tuple[str, str] | None:
        """The name of a process group that torch has marked with an error, and that error.

        distctx keeps torch from ending the process on a NCCL error, so torch only marks the group.
        """
        for name, backend in c10d_private.device_backends().items():
            if error := c10d_private.error_of(backend):
                return name, error
        return None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Run the thread that queues the probes, for the length of the `with` statement."""
        thread = threading.Thread(target=self._run, name="distctx-device", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stop.set()
            thread.join(_INTERVAL)  # on a device that has stopped, even queueing may block

    def _run(self) -> None:
        try:
            # Otherwise this thread would open a context on the machine's first GPU.
            torch.get_device_module(self._device).set_device(self._device)
            for number in itertools.count():
                if self._stop.wait(_INTERVAL):
                    return
                self._number = number
                self._landed.fill_(False)
                self._landed.copy_(self._true, non_blocking=True)
                while not (self._landed.item() or self._stop.wait(_POLL)):
                    pass
        except RuntimeError:  # the device has an error, which the rank's next use of it raises
            self._number = None


# What a watchdog sees of its own rank from one tick to the next, and what it answers when asked.


# The figures of `distctx status` cover this many seconds, or this many updates if those take
# longer, but no more than this many readings.
_RECENT_SECONDS, _RECENT_UPDATES, _MOST_READINGS = 10.0, 3, 600


class Observer:
    """Observes one rank at each tick of its watchdog.

    Args:
        state: The rank to observe.
        diameter: A number of hops between watchdogs that is enough to reach every rank.

    Attributes:
        probe: Watches the rank's GPU, if it has one.
        wait: What the rank was waiting in at the last tick.
        still_for: For how many seconds its stack and counters had stayed the same at the last tick.
        is_newly_stuck: Whether `still_for` passed `Timeouts.stuck` at the last tick.
    """

    def __init__(self, state: RankState, diameter: int) -> None:
        self._state, self._diameter = state, diameter
        self.probe: DeviceProbe | None = None
        self.wait: Wait | RawWait | None = None
        self.still_for = self._moved_at = 0.0
        self.is_newly_stuck = False
        self._snapshot: object = None
        self._guard: object = None
        #: The time, the stopwatch's totals and the number of updates, read once a second.
        self._readings = collections.deque([(0.0, Seconds(), 0)], maxlen=_MOST_READINGS)

    @property
    def raw_wait(self) -> RawWait | None:
        """`wait`, if it is not one of distctx's own calls."""
        return self.wait if isinstance(self.wait, RawWait) else None

    def look(self, now: float, neighbours: Sequence[Heartbeat]) -> Heartbeat:
        """Observe the rank and return its heartbeat, given the neighbours' latest ones."""
        state, stack = self._state, stack_of(self._state.thread)
        counts, operations = dict(state.progress.counts), count_operations()
        ahead = any(self._is_ahead_of(each, counts, operations) for each in neighbours)
        self.wait = self._current_wait(stack, ahead)
        self._note_movement(stack, (state.progress.total(), operations), now)
        if now - self._readings[-1][0] >= 1:
            self._readings.append((now, state.progress.stopwatch.read(), state.progress.updates))

        # A guard counts only if it spans two ticks. Otherwise a short guard in every step would
        # keep stopping the other ranks' deadlines.
        previous_guard, self._guard = self._guard, next(iter(state.guards), None)
        in_long_guard = self._guard is not None and self._guard is previous_guard
        if (in_long_guard and not self.wait) or in_debugger(stack):
            busy = self._diameter
        else:
            busy = max([0, *(each.busy - 1 for each in neighbours)])
        return Heartbeat(counts, operations, busy, frames.user_line_in(stack) if stack else "")

    def answer(self, question: Question) -> RankStatus:
        """This rank's answer to a census."""
        state, raw = self._state, self.raw_wait
        if question.operation == ANY_OPERATION:
            arrived = state.progress.wait is not None or raw is not None
        elif question.operation == RAW_OPERATION:
            arrived = raw is not None
        elif question.operation == NOT_STUCK:  # ranks do not all stop at the same moment
            arrived = self.still_for < state.timeouts.stuck / 2
        else:
            arrived = state.progress.counts[question.channel] >= question.operation
        return own_status(state, arrived, raw.what if raw else None)

    def row(self, stacks: bool, waited: float) -> dict[str, Any]:
        """This rank's row for `distctx status`. `waited` is how long it has been in `wait`."""
        state, progress = self._state, self._state.progress
        wait, raw, stack = progress.wait, self.raw_wait, stack_of(state.thread)
        status = own_status(state, True, raw.what if raw else None)
        recent, updates = self._recent()
        idle = _idle_reason(stack)
        return {
            "rank": state.rank,
            "host": state.host,
            "pid": os.getpid(),
            "doing": idle or status.call[:200],
            "line": status.line,
            "updates": progress.updates,
            "updates_a_second": updates / (sum(recent) or 1),
            **{name: value / (sum(recent) or 1) for name, value in recent._asdict().items()},
            "timed_for": sum(recent),
            "waited": waited if (wait or raw) is self.wait else 0.0,
            "still_for": self.still_for,
            "stack": status.stack if stacks else None,
            "is_waiting": bool(wait or raw) and not idle,
            "operation": (wait.channel, wait.number) if wait else None,
            "counts": dict(progress.counts),
        }

    def _note_movement(self, stack: Stack, counters: object, now: float) -> None:
        """Time how long the stack and `counters` have stayed the same, outside of any wait.

        When every rank hangs on a dead file system, no rank is late and no wait is timed. From
        outside, that looks just like a long download or compilation. So such a rank is reported
        as stuck, but its job is never ended.
        """
        snapshot = ([(frame.f_code, frame.f_lasti) for frame in stack], counters)
        if self.wait is not None or snapshot != self._snapshot:
            self._snapshot, self._moved_at = snapshot, now
        before, self.still_for = self.still_for, now - self._moved_at
        has_just_passed = before < self._state.timeouts.stuck <= self.still_for
        self.is_newly_stuck = has_just_passed and not _idle_reason(stack)

    def _recent(self) -> tuple[Seconds, int]:
        """How the rank has spent its recent time, and how many updates it made in that time."""
        progress = self._state.progress
        now, count = progress.stopwatch.read(), progress.updates
        spans = [(now.since(then), count - earlier) for _, then, earlier in list(self._readings)]
        # The time before the first update says nothing about the speed of training.
        spans = [span for span in spans if span[1] < count] or spans
        enough = [span for span in spans if sum(span[0]) >= _RECENT_SECONDS]
        busy = [span for span in enough if span[1] >= _RECENT_UPDATES]
        return (busy or enough or spans[:1])[-1]

    def _current_wait(self, stack: Stack, ahead: bool) -> Wait | RawWait | None:
        """What the rank waits in. The device's wait began earlier, so it takes precedence."""
        own = self._state.progress.wait
        overdue = self.probe.overdue if self.probe else None
        if overdue is not None and not (own and own.limit):
            return RawWait(("device", overdue), 0, None, _DEVICE_WORK)
        return own or _raw_wait(stack, ahead, on_gpu=self.probe is not None)

    def _is_ahead_of(
        self, theirs: Heartbeat, counts: dict[str, int], operations: dict[str, int]
    ) -> bool:
        """Whether this rank has begun an operation that the neighbour has not."""
        if any(count < operations.get(name, 0) for name, count in theirs.operations.items()):
            return True
        return self.probe is not None and any(
            count < counts.get(channel, 0) for channel, count in theirs.counts.items()
        )
