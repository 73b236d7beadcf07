"""The exchange: every rank's message, merged, on every rank, in log N rounds over Gloo."""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import torch

T = TypeVar("T")

# A receiver must know a message's size, so each starts with one fixed frame.
FRAME = 1024
_LENGTH = struct.Struct("<Q")
_ROOM = FRAME - _LENGTH.size
_HEAD, _TAIL = 0, 1


class Wire(Protocol):
    def exchange(self, message: T, merge: Callable[[T, T], T]) -> T:
        """`merge(low, high)` always gets neighbouring runs of ranks, in rank order."""


def route(rank: int, size: int) -> tuple[int | None, list[int]]:
    """Recursive doubling: (the rank's twin, its partner in each round).

    The rounds need a power of two, so the first ranks pair up, and the odd twin sits them out.
    """
    doubled = 1 << (size.bit_length() - 1)
    pairs = size - doubled
    twin = rank ^ 1 if rank < 2 * pairs else None
    if twin is not None and rank % 2:
        return twin, []
    seat = rank // 2 if twin is not None else rank - pairs
    seats = (seat ^ (1 << bit) for bit in range(doubled.bit_length() - 1))
    return twin, [other * 2 if other < pairs else other + pairs for other in seats]


class GlooWire:
    """A Gloo group connects all of its pairs, so each link is a group of two."""

    def __init__(self, rank: int, size: int, connect: Callable[[str, int, int], Any]) -> None:
        """`connect(name, rank, size)` makes a Gloo group, together with its other ranks."""
        self._rank = rank
        self._twin, self._partners = route(rank, size)
        peers = self._partners if self._twin is None else [self._twin, *self._partners]
        self.pairs = {
            peer: connect(f"{min(rank, peer)}-{max(rank, peer)}", int(rank > peer), 2)
            for peer in peers
        }
        self._outbox, self._inbox = bytearray(FRAME), bytearray(FRAME)
        self._out = [torch.frombuffer(self._outbox, dtype=torch.uint8)]
        self._in = [torch.frombuffer(self._inbox, dtype=torch.uint8)]

    def exchange(self, message: T, merge: Callable[[T, T], T]) -> T:
        rank, twin = self._rank, self._twin
        if twin is not None:
            if twin < rank:
                return self._swap(twin, message)
            message = merge(message, self._read(twin, self._post(twin, self._in, _HEAD)))
        for partner in self._partners:
            theirs = self._swap(partner, message)
            message = merge(message, theirs) if rank < partner else merge(theirs, message)
        if twin is not None:
            for work in self._send(twin, message):
                work.wait()
        return message

    def _swap(self, peer: int, message: T) -> T:
        arrival = self._post(peer, self._in, _HEAD)
        sending = self._send(peer, message)
        theirs: T = self._read(peer, arrival)
        for work in sending:
            work.wait()
        return theirs

    def _send(self, peer: int, message: object) -> list[Any]:
        data = pickle.dumps(message, 5)
        head = _LENGTH.pack(len(data)) + data[:_ROOM]
        self._outbox[: len(head)] = head
        pair, other = self.pairs[peer], int(peer > self._rank)
        sending = [pair.send(self._out, other, _HEAD)]
        if len(data) > _ROOM:
            tail = torch.frombuffer(bytearray(memoryview(data)[_ROOM:]), dtype=torch.uint8)
            sending.append(pair.send([tail], other, _TAIL))
        return sending

    def _post(self, peer: int, into: list[torch.Tensor], tag: int) -> Any:
        return self.pairs[peer].recv(into, int(peer > self._rank), tag)

    def _read(self, peer: int, arrival: Any) -> Any:
        arrival.wait()
        (length,) = _LENGTH.unpack_from(self._inbox)
        data = self._inbox[_LENGTH.size : _LENGTH.size + length]
        if length > _ROOM:
            tail = bytearray(length - _ROOM)
            self._post(peer, [torch.frombuffer(tail, dtype=torch.uint8)], _TAIL).wait()
            data += tail
        return pickle.loads(data)
