"""What `engine.accumulate` returns."""

from __future__ import annotations

import collections
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

from distctx.collectives.call import Call, collective
from distctx.data import cursor
from distctx.data.cursor import END, ReadAhead
from distctx.training.loop.steps import Steps
from distctx.training.loop.window import BatchRole

T = TypeVar("T")


class Accumulation(Iterator[T]):
    """Hands out batches, and tells the engine each one's role in its window.

    It reads a whole window ahead, since only then are the length of a short last window and the
    total weight known before the first backward pass.

    Args:
        steps: The engine's.
        batches: This rank's batches.
        length: The number of batches in a window.
        weight: Gives a batch's weight, or is None for equal weights.
    """

    def __init__(
        self, steps: Steps, batches: Iterable[T], length: int, weight: Callable[[T], Any] | None
    ) -> None:
        self._group, self._steps, self._length, self._weight = steps.group, steps, length, weight
        self._batches, self._unread = batches, iter(batches)
        self._window: collections.deque[tuple[ReadAhead, BatchRole]] = collections.deque()
        self._end: ReadAhead | None = None
        # The engine must not keep this object alive, so it knows it by a token.
        self._token = object()
        weakref.finalize(self, steps.note_end, self._token).atexit = False

    def __iter__(self) -> Iterator[T]:
        """A generator for each loop, because Python closes it when that loop is left."""
        for count in itertools.count(1):
            try:
                batch = next(self)
            except StopIteration:
                return
            try:
                yield batch
            except GeneratorExit:
                self._steps.note_break(self._token, at_first_batch=count == 1)
                raise

    def __next__(self) -> T:
        self._steps.note_going_on()
        if not (self._window and self._steps.window.source is self._token):
            self._read_window()
        ahead, role = self._window.popleft()
        batch: T = ahead.hand_out()
        self._steps.window.begin_batch(self._token, role)
        self._steps.has_unused_batches = True
        return batch

    def close(self) -> None:
        """End the iteration, as closing a generator does."""
        self._unread, self._end = iter(()), ReadAhead(END, [])
        self._window.clear()
        self._steps.note_end(self._token)

    def _read_window(self) -> None:
        self._steps.finish_window(self._token)
        # Batches are left over if the engine was used for something else in the meantime.
        read = [ahead for ahead, _ in self._window]
        while len(read) < self._length and self._end is None:
            ahead = cursor.read_ahead(self._unread)
            if ahead.item is END:
                self._end = ahead
            else:
                read.append(ahead)
        self._group.state.progress.announce_window(bool(read))
        if not read:
            assert self._end
            self._end.hand_out()
            self._end = ReadAhead(END, [])
            self._steps.note_end(self._token)
            self._steps.has_unused_batches = False
            raise StopIteration
        roles = self._roles([ahead.item for ahead in read])
        self._window = collections.deque(zip(read, roles, strict=True))

    def _roles(self, batches: list[T]) -> list[BatchRole]:
        length, total = len(batches), None
        factors = [1 / length] * length
        if self._weight is not None:
            weights, total = self._total_weight([self._weight(batch) for batch in batches])
            # Strategies average over ranks, so each factor makes up for the number of ranks.
            factors = [weight * self._group.size / total if weight else 0.0 for weight in weights]
        return [
            BatchRole(length, position == length, factor, total)
            for position, factor in enumerate(factors, 1)
        ]

    @collective
    def _total_weight(self, given: list[Any]) -> tuple[list[float], float]:
        """This rank's weights as numbers, and the sum of all ranks' weights."""
        weights, problem = [_as_number(each) for each in given], None
        for each, weight in zip(given, weights, strict=True):
            if not 0 <= weight < math.inf:
                problem = f"weight= gave {each!r:.80} for a batch. Return one number from 0."
        with Call(self._group, "weighing a window of engine.accumulate()") as call:
            return weights, call.exchange(sum(weights), lambda low, high: low + high, problem)


class SizedAccumulation(Accumulation[T]):
    """An accumulation over batches that have a length, which a progress bar can then show."""

    def __len__(self) -> int:
        assert isinstance(self._batches, Sized)
        return len(self._batches)

    def __bool__(self) -> bool:
        return True


def _as_number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return math.nan
