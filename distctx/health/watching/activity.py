"""Looking at a rank's thread and its GPU from outside."""

from __future__ import annotations

import contextlib
import itertools
import linecache
import os
import threading
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

import torch
import torch.distributed as dist

from distctx._adapters import c10d_private
from distctx._internal import frames
from distctx._internal.frames import Stack, locals_of, stack_of
from distctx.health import reports
from distctx.health.rank.state import RankState, Wait
from distctx.health.reports import RankStatus

# Looking at a rank's thread from outside.
#
# The context's own calls say when they wait. A raw `torch.distributed` call does not, so it is
# recognised by the thread's innermost frame, and by whether the rank is ahead of a neighbour.


_TORCH = os.path.dirname(torch.__file__) + os.sep
_FSDP = os.path.join(_TORCH, "distributed", "fsdp")
_C10D = dist.distributed_c10d.__file__
_DEBUGGERS = ("bdb.py", "pdb.py", "pydevd.py")
_PROMPTS = ("code.py", "interactiveshell.py", "kernelapp.py", "simple_interact.py")
_RUNNING_INPUT = ("runcode", "run_code")
RAW_CALL = "a torch.distributed call"
DEVICE_WORK = "a collective on the device"


class RawWait(NamedTuple):
    """A call that is not ours, but waits for other ranks. Equal values mean the same call."""

    place: tuple[str, int]
    operations: int
    members: Sequence[int] | None
    what: str = RAW_CALL
    #: The name of the process group, if FSDP made the call. All members must then join it.
    fsdp_group: str | None = None


def in_debugger(stack: Stack) -> bool:
    """Whether a debugger has stopped the thread."""
    return any(os.path.basename(frame.f_code.co_filename) in _DEBUGGERS for frame in stack)


def at_a_prompt(stack: Stack) -> bool:
    """Whether the thread is a notebook's or an interpreter's, and runs no input just now."""
    codes = [frame.f_code for frame in stack]
    prompts = [code for code in codes if os.path.basename(code.co_filename) in _PROMPTS]
    if not prompts:
        return not stack  # the classic prompt is written in C
    return not any(code.co_name in _RUNNING_INPUT for code in prompts)


def device_wait(probe: int | None) -> RawWait | None:
    """The wait of a rank whose device holds up the probe of this number, if it holds up any."""
    return None if probe is None else RawWait(("device", probe), 0, None, DEVICE_WORK)


def operations() -> dict[str, int]:
    """How many operations this rank has begun on the default group, and on each of ours, by name.

    The user's own groups are left out. They keep torch's timeout, and often carry sends and
    receives, which ranks count differently.
    """
    return {
        name: c10d_private.operations(group) or 0
        for group, name in c10d_private.group_names().items()
        if group is dist.group.WORLD or name.startswith("distctx-")
    }


def raw_wait(stack: Stack, ahead: bool, on_gpu: bool) -> RawWait | None:
    """The raw call that the rank is waiting in, if it looks like one.

    Args:
        stack: That of the rank's thread.
        ahead: Whether this rank has started an operation which a neighbour has not.
        on_gpu: Whether any line might be the one that waits, by reading a device tensor.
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
    return RawWait((filename, frame.f_lasti), started, members, RAW_CALL, fsdp_group)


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
    """This rank's row of a report. `otherwise` is what it does, if it is in none of our calls."""
    wait, stack = state.progress.wait, stack_of(state.thread)
    mask, trace = 1 << state.rank, frames.user_stack(stack)
    if wait is not None:
        status = RankStatus(mask, state.host, wait.what, wait.line, arrived, trace)
        return with_details(state, status, wait)
    guard = state.guards.innermost
    doing = otherwise or (f"running in {guard.name}" if guard else "running")
    line = frames.user_line_in(stack) if stack else ""
    return RankStatus(mask, state.host, doing, line, arrived, trace)


def with_details(state: RankState, status: RankStatus, wait: Wait) -> RankStatus:
    """`status`, with the advice of `wait`, and any exception that was being handled as it began."""
    advice = wait.model_advice, state.progress.advice
    status = status._replace(model_advice="\n".join(filter(None, advice)))
    if wait.handling is None:
        return status
    trace = reports.format_traceback(wait.handling)
    return status._replace(handling=trace, is_transient=state.failure.is_transient(wait.handling))


# Noticing that a GPU has stopped, without ever making the rank wait for it.
#
# A NCCL call only queues work and returns. If that work never ends, because of a bad link or a late
# rank, the host blocks later, at whichever line next reads a value. No stack shows that.
#
# So once a second a thread queues a copy of one byte from the device into pinned host memory. It
# lands when everything that was queued before it is done, and the watchdog only looks at that byte.
# The usual means is an event after each collective. But that would miss the user's own collectives,
# and asking an event from a second thread breaks the capture of a CUDA graph. It can also block in
# the driver with the GIL held, which would silence the watchdog just when it is needed.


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
        """The number of a probe that the device is holding up, or None if it keeps pace."""
        return None if self._landed.item() else self._number

    def marked_group(self) -> tuple[str, str] | None:
        """The name of a process group that torch has marked with an error, and that error.

        We keep torch from ending the process over a NCCL error, so all it does is to mark it.
        """
        for name, backend in c10d_private.device_backends().items():
            if error := c10d_private.error_of(backend):
                return name, error
        return None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Run the thread."""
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
