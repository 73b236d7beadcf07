"""What `engine.accumulate` returns."""

from __future__ import annotations

import collections
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, TypeVar

from distctx._internal import frames, read_ahead
from distctx._internal.read_ahead import END, ReadAhead
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.training.windows import Role, Windows

T = TypeVar("T")


class Accumulation(Iterator[T]):
    """Hands out batches, and tells the engine each one's role in its window.

    It reads a whole window ahead, since only then are the length of a short last window and the
    total weight known before the first backward pass.

    Args:
        group: The ranks that train together.
        windows: The engine's record of its current window.
        batches: This rank's batches.
        steps: The number of batches in a window.
        weight: Gives a batch's weight, or is None for equal weights.
    """

    def __init__(
        self,
        group: Group,
        windows: Windows,
        batches: Iterable[T],
        steps: int,
        weight: Callable[[T], Any] | None,
    ) -> None:
        self._group, self._windows, self._steps, self._weight = group, windows, steps, weight
        self._batches, self._unread = batches, iter(batches)
        self._window: collections.deque[tuple[ReadAhead, Role]] = collections.deque()
        self._end: ReadAhead | None = None
        # The engine must not keep this object alive, so it knows it by a token.
        self._token = object()
        self._left_at_once = False
        weakref.finalize(self, windows.end, self._token, False).atexit = False

    def __iter__(self) -> Iterator[T]:
        """A generator for each loop, because Python closes it when that loop is left."""
        try:
            for count in itertools.count(1):
                try:
                    batch = next(self)
                except StopIteration:
                    return
                asked_at = _callers_instruction() if count == 1 else None
                yield batch
        except GeneratorExit:
            # `next(iter(...))` drops the generator in the very instruction that took the batch.
            # That is no `break`: the batch is yet to be trained on.
            if asked_at is None or asked_at != _callers_instruction():
                self._left_at_once = count == 1 and not self._windows.batch_was_used
                self._windows.note_break(self._token)
            raise

    def __next__(self) -> T:
        if self._left_at_once and self._steps > 1 and not self._windows.is_serving(self._token):
            frames.warn(
                "a batch was taken from engine.accumulate() by a loop that ended at once, so it "
                "was trained on alone and not in a window. Take single batches with next()."
            )
        self._left_at_once = False
        if not (self._window and self._windows.is_serving(self._token)):
            self._read_window()
        ahead, role = self._window.popleft()
        batch: T = ahead.hand_out()
        self._windows.begin_batch(self._token, role)
        return batch

    def close(self) -> None:
        """End the iteration, as closing a generator does."""
        self._unread, self._end = iter(()), ReadAhead(END, [])
        self._window.clear()
        self._windows.end(self._token, exhausted=False)

    def _read_window(self) -> None:
        windows = self._windows
        if windows.is_serving(self._token) and windows.has_gradients:
            frames.warn(
                "the gradients of a window were dropped, because its last batch had no "
                "engine.backward() or no engine.step(). To leave a batch out, filter it before "
                "accumulate, or give it weight 0."
            )
        # Batches are left over if the engine was used for something else in the meantime.
        read = [ahead for ahead, _ in self._window]
        while len(read) < self._steps and self._end is None:
            ahead = read_ahead.read(self._unread)
            if ahead.item is END:
                self._end = ahead
            else:
                read.append(ahead)
        if not read:
            assert self._end
            self._end.hand_out()
            self._end = ReadAhead(END, [])
            windows.end(self._token, exhausted=True)
            raise StopIteration
        roles = self._roles([ahead.item for ahead in read])
        self._window = collections.deque(zip(read, roles, strict=True))
        windows.begin_window()

    def _roles(self, batches: list[T]) -> list[Role]:
        length, weightless = len(batches), False
        factors = [1 / length] * length
        if self._weight is not None:
            weights, total = self._total_weight([self._weight(batch) for batch in batches])
            # Strategies average over ranks, so each factor makes up for the number of ranks.
            factors = [weight * self._group.size / total if weight else 0.0 for weight in weights]
            weightless = total == 0
        return [
            Role(length, position == length, factor, weightless)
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


def _callers_instruction() -> tuple[int, int] | None:
    """Where the code is that has resumed or closed the calling generator."""
    generator = sys._getframe(1)
    return (id(generator.f_back), generator.f_back.f_lasti) if generator.f_back else None


def _as_number(value: Any) -> float:
    try:
        return math.nan if isinstance(value, str) else float(value)
    except (TypeError, ValueError, RuntimeError):
        return math.nan
