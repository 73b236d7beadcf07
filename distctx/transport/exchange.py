"""The connections among a set of ranks, and the exchange of small messages over them."""

from __future__ import annotations

import contextlib
import os
import pickle
import struct
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import attrs
import torch

from distctx._adapters import c10d_private

# An *exchange* gives every rank the merged messages of all ranks, in log N rounds over Gloo.
#
# A small collective is slow because of its rounds, not its bytes: torch's `all_gather_object` makes
# two ring collectives, one for sizes and one for data. Here each round sends and receives one frame
# of fixed size, and a longer message adds a tail. In round k, a rank swaps all that it has merged
# so far with the rank whose number differs in bit k. This is known as *recursive doubling*.
#
# Each link is a Gloo group of two ranks. A larger group would connect all of its pairs, and a group
# that connects lazily can hang or end the process when it is aborted.


T = TypeVar("T")

# A receiver must know a message's size, so each starts with one fixed frame.
FRAME = 1024
_LENGTH = struct.Struct("<Q")
_ROOM = FRAME - _LENGTH.size
_HEAD, _TAIL = 0, 1


class Exchange(Protocol):
    """Merges one message from each rank, and gives every rank the result."""

    def merge_all(self, message: T, merge: Callable[[T, T], T]) -> T:
        """Return all ranks' messages merged. `merge(low, high)` gets adjacent ranges of ranks."""


def route(rank: int, size: int) -> tuple[int | None, list[int]]:
    """Return the rank's twin, if it has one, and its partner in each round of recursive doubling.

    The rounds need a number of ranks that is a power of two. So the first ranks pair up as twins,
    and the odd twin of each pair skips the rounds.
    """
    doubled = 1 << (size.bit_length() - 1)
    pairs = size - doubled
    twin = rank ^ 1 if rank < 2 * pairs else None
    if twin is not None and rank % 2:
        return twin, []
    slot = rank // 2 if twin is not None else rank - pairs
    slots = (slot ^ (1 << bit) for bit in range(doubled.bit_length() - 1))
    return twin, [other * 2 if other < pairs else other + pairs for other in slots]


def new_device(interface: str | None) -> Any:
    """Create a Gloo device whose network thread does not preempt the thread that wakes it.

    Otherwise the network thread finds the other thread's lock taken, and spins for milliseconds on
    a busy machine.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # Linux only
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                usual = os.sched_param(0)
                os.sched_setscheduler(0, os.SCHED_BATCH, usual)  # which a new thread inherits
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, usual)
        return c10d_private.gloo_device(interface)


class _Pair:
    """The link to one peer, with buffers that are reused for every message."""

    def __init__(self, gloo: Any) -> None:
        self.gloo, self._peer = gloo, 1 - gloo.rank()
        self._outbox, self._inbox = bytearray(FRAME), bytearray(FRAME)
        self._out, self._in = _as_tensors(self._outbox), _as_tensors(self._inbox)
        self._arrival: Any = None

    def send(self, message: object) -> list[Any]:
        """Start sending. The caller must wait for the `Work` objects that this returns."""
        data = pickle.dumps(message, 5)
        head = _LENGTH.pack(len(data)) + data[:_ROOM]
        self._outbox[: len(head)] = head
        sending = [self.gloo.send(self._out, self._peer, _HEAD)]
        if len(data) > _ROOM:
            tail = _as_tensors(bytearray(memoryview(data)[_ROOM:]))
            sending.append(self.gloo.send(tail, self._peer, _TAIL))
        return sending

    def receive(self) -> Any:
        """The peer's next message."""
        arrival, self._arrival = self._arrival, None
        (arrival or self.gloo.recv(self._in, self._peer, _HEAD)).wait()
        (length,) = _LENGTH.unpack_from(self._inbox)
        data = self._inbox[_LENGTH.size : _LENGTH.size + length]
        if length > _ROOM:
            tail = bytearray(length - _ROOM)
            self.gloo.recv(_as_tensors(tail), self._peer, _TAIL).wait()
            data += tail
        try:  # Gloo sends only to a receiver that has asked, so ask now for the next message
            self._arrival = self.gloo.recv(self._in, self._peer, _HEAD)
        except RuntimeError:  # the peer has gone, which matters only if there is a next one
            self._arrival = None
        return pickle.loads(data)

    def swap(self, message: T) -> T:
        """Send `message`, and return the peer's."""
        sending = self.send(message)
        theirs: T = self.receive()
        for work in sending:
            work.wait()
        return theirs


def _as_tensors(buffer: bytearray) -> list[torch.Tensor]:
    return [torch.frombuffer(buffer, dtype=torch.uint8)]


class GlooExchange:
    """The exchange of real and simulated ranks. All of them must construct it together.

    Args:
        rank: This rank's index among the ranks.
        size: The number of ranks.
        connect: `connect(name, rank, size)` makes a Gloo group, together with its other ranks.
    """

    def __init__(self, rank: int, size: int, connect: Callable[[str, int, int], Any]) -> None:
        self._rank = rank
        self._twin, self._partners = route(rank, size)
        peers = self._partners if self._twin is None else [self._twin, *self._partners]
        self.pairs = {
            peer: _Pair(connect(f"{min(rank, peer)}-{max(rank, peer)}", int(rank > peer), 2))
            for peer in peers
        }

    def merge_all(self, message: T, merge: Callable[[T, T], T]) -> T:
        """See `Exchange`."""
        rank, twin, pairs = self._rank, self._twin, self.pairs
        with c10d_private.Unrecorded():  # the receive that is posted early outlives any profile
            if twin is not None:
                if twin < rank:
                    return pairs[twin].swap(message)
                message = merge(message, pairs[twin].receive())
            for partner in self._partners:
                theirs = pairs[partner].swap(message)
                message = merge(message, theirs) if rank < partner else merge(theirs, message)
            if twin is not None:
                for work in pairs[twin].send(message):
                    work.wait()
        return message


@attrs.frozen(eq=False)
class Links:
    """The connections that can carry data among a set of ranks, as one of the ranks holds them.

    Attributes:
        rank: This rank's index in the set.
        size: The number of ranks in the set.
        device: The device on which device tensors arrive.
        exchange: Carries small messages.
        process_group: Carries tensors. It is None only while the `with` block is being entered.
        cpu_group: Returns a group for CPU tensors, if `process_group` does not take them. Its first
            call connects the group, so all ranks must make that call together.
        lane_group: Returns the process group of a lane above 0, if lanes have their own groups. Its
            first call for each lane connects too.
    """

    rank: int
    size: int
    device: torch.device
    exchange: Exchange
    process_group: Any
    cpu_group: Callable[[], Any] | None = None
    lane_group: Callable[[int], Any] | None = None

    def group_for(self, on_device: bool) -> Any:
        """The process group that takes device tensors, or CPU tensors."""
        if on_device or self.cpu_group is None:
            return self.process_group
        return self.cpu_group()
