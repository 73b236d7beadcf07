"""The streams and events of the pretend GPU, and what the host knows of their progress.

Each stream has a vector clock: for every stream, how much of its work is sure to have ended before
this stream's newest begins. Waiting for a stream or an event merges its clock into the waiter's.
The host has such a clock too, which advances only when it waits. So the device is always as slow as
the program allows it to be, which is when races show.
"""

import collections
import contextlib
import functools
import sys
import threading
import time
from pathlib import Path

import torch

NAME = "card"
#: Autograd's thread and the watchdog's use the device too.
lock = threading.RLock()
_local = threading.local()
_PASSED_OVER = (str(Path(__file__).parent), contextlib.__file__, torch._ops.__file__)


@functools.cache
def _describe(code):
    """A function's name for reports, and whether it is distctx's own. None for plumbing."""
    path = code.co_filename
    if path.startswith(_PASSED_OVER) or path.endswith("_internal/patches.py"):
        return None
    return f"{'/'.join(Path(path).parts[-2:])}:{code.co_name}", "/distctx/" in path


def caller():
    """The function that is using the device, and the innermost of distctx's if that is another."""
    frame, innermost = sys._getframe(1), None
    while frame:
        if described := _describe(frame.f_code):
            name, is_ours = described
            if is_ours:
                return f"{innermost} < {name}" if innermost else name
            innermost = innermost or name
        frame = frame.f_back
    return innermost or "autograd"


def merge(clock, other):
    for stream, tick in other.items():
        clock[stream] = max(clock.get(stream, 0), tick)


class Queue:
    """All work that has been given to the device, as the host sees it.

    Attributes:
        card: The index of the current card.
        host_clock: For each stream, how much of its work the host knows to have ended.
        waits: By caller, how often the host has waited for a stream to run out of work.
        operations: By name, how many kernels, copies and collectives have been queued.
    """

    def __init__(self):
        self.card, self.streams, self.host_clock = 0, [], {}
        self.waits, self.operations = collections.Counter(), collections.Counter()
        self._on_arrival, self._held_back = [], []
        self._is_doomed, self._stuck_groups = False, set()
        self._moving = threading.Event()
        self._moving.set()

    def has_passed(self, stream, tick):
        return self.host_clock.get(stream, 0) >= tick

    def wait_for(self, clock, counted=True):
        """Block the host until the work of `clock` has ended."""
        if counted:
            self.waits[caller()] += 1
        self._moving.wait()
        with lock:
            merge(self.host_clock, clock)
            waiting, self._on_arrival, due = self._on_arrival, [], []
            for entry in waiting:
                (due if self.has_passed(*entry[:2]) else self._on_arrival).append(entry)
        for _, _, action in due:
            action()

    def once_waited_for(self, stream, action):
        """Call `action` once the host has waited for the work that `stream` has now."""
        with lock:
            self._on_arrival.append((stream, stream.clock[stream], action))

    # Hangs

    @property
    def is_hung(self):
        return not self._moving.is_set()

    def hang_at_next_collective(self):
        """Have that collective return and never end.

        The host then blocks at its next wait, until each group with such a collective is aborted.
        """
        self._is_doomed = True

    def begin_collective(self, group):
        if self._is_doomed:
            self._stuck_groups.add(id(group))
            self._moving.clear()

    def once_moving(self, action):
        if self.is_hung:
            self._held_back.append(action)
        else:
            action()

    def abort(self, group):
        self._stuck_groups.discard(id(group))
        if self._stuck_groups:
            return
        self._is_doomed = False
        self._moving.set()
        while self._held_back:
            self._held_back.pop(0)()


queue = Queue()


class Stream:
    device_type = int(torch._C._autograd.DeviceType.PrivateUse1)

    def __init__(self, device=None, priority=0):
        self.clock, self.stream_id = {self: 0}, len(queue.streams)
        queue.streams.append(self)

    @property
    def device_index(self):
        return queue.card

    @property
    def device(self):
        return torch.device(NAME, queue.card)

    def enqueue(self):
        """Count one more piece of work, which comes after all that the host has waited for."""
        merge(self.clock, queue.host_clock)
        self.clock[self] += 1

    def is_after(self, other, tick):
        return self.clock.get(other, 0) >= tick or queue.has_passed(other, tick)

    def wait_event(self, event):
        with lock:
            merge(self.clock, event.clock)

    wait_stream = wait_event

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        queue.wait_for(self.clock)

    def query(self):
        return queue.has_passed(self, self.clock[self])

    def is_capturing(self):
        return False

    def __enter__(self):
        vars(_local).setdefault("outer_streams", []).append(current_stream())
        set_stream(self)

    def __exit__(self, *exception):
        set_stream(_local.outer_streams.pop())


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.clock, self._stream, self._time = {}, None, 0.0

    def record(self, stream=None):
        self._stream, self._time = stream or current_stream(), time.perf_counter()
        with lock:
            self.clock = dict(self._stream.clock)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        return all(queue.has_passed(stream, tick) for stream, tick in self.clock.items())

    def synchronize(self):
        """An event that has later work behind it leaves the device busy, and so does not count."""
        stream = self._stream
        is_newest = stream is not None and self.clock[stream] == stream.clock[stream]
        queue.wait_for(self.clock, counted=is_newest and not self.query())

    def elapsed_time(self, later):
        return (later._time - self._time) * 1000


default_stream = Stream()


def current_stream(device=None):
    return getattr(_local, "stream", default_stream)


def set_stream(stream):
    _local.stream = stream


def use_stream(stream):
    return contextlib.nullcontext() if stream is None else stream


def synchronize(device=None):
    everything = {}
    with lock:
        for stream in queue.streams:
            merge(everything, stream.clock)
    queue.wait_for(everything)
