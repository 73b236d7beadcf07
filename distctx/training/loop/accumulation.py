"""The iterator that `engine.accumulate` returns."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple, TypeVar

from distctx._internal import random_state
from distctx.collectives.call import Call, collective
from distctx.data import cursor
from distctx.data.cursor import END, ReadAhead, Turn
from distctx.errors import UsageError
from distctx.training.loop.tracker import LoopTracker
from distctx.training.loop.window import BatchRole

T = TypeVar("T")

_NEITHER = (
    "accumulate needs steps=, the number of batches in each update. You may leave it out only if "
    "each item is one batch of a ctx.loader that has a global_batch_size, and that loader is read "
    "on the same thread."
)
_STEPS_AND_GLOBAL_BATCH = (
    "accumulate got steps=, but its loader has a global_batch_size, which says how many batches "
    "make an update on this number of ranks. Leave steps= out."
)
_OUT_OF_STEP = (
    "with a global_batch_size, each item that accumulate gets must be one batch of the loader, and "
    "loaders that are zipped must have equally many batches in each update. To leave a batch out, "
    "give it a weight= of 0."
)


class _Read(NamedTuple):
    """A batch that was read ahead. `turn` is its place in a global batch, if it is part of one."""

    ahead: ReadAhead
    turn: Turn | None


class Accumulation(Iterator[T]):
    """Hands out batches, and tells the engine how each one counts in its accumulation window.

    It reads a full window ahead. Only then are the length of a short last window and the total
    weight known before the first backward pass.

    Args:
        tracker: The engine's tracker.
        batches: This rank's batches.
        length: The number of batches in a window, or None if a loader decides that.
        weight: Returns a batch's weight. None means equal weights.
    """

    def __init__(
        self,
        tracker: LoopTracker,
        batches: Iterable[T],
        length: int | None,
        weight: Callable[[T], Any] | None,
    ) -> None:
        self._group, self._tracker = tracker.group, tracker
        self._length, self._weight = length, weight
        self._batches, self._unread = batches, iter(batches)
        self._window: collections.deque[tuple[_Read, BatchRole]] = collections.deque()
        self._end: ReadAhead | None = None
        # The tracker must not keep this object alive, so it refers to it by a token.
        self._token = object()
        weakref.finalize(self, tracker.note_end, self._token).atexit = False
        #: Restores the random number generators to their state before the first batch was seeded.
        self._seeding = contextlib.ExitStack()
        weakref.finalize(self, self._seeding.close).atexit = False

    def __iter__(self) -> Iterator[T]:
        """Return a new generator for each loop, which Python closes if that loop is left early."""
        for count in itertools.count(1):
            try:
                batch = next(self)
            except StopIteration:
                return
            try:
                yield batch
            except GeneratorExit:
                self._tracker.note_break(self._token, at_first_batch=count == 1)
                self._seeding.close()
                raise

    def __next__(self) -> T:
        self._tracker.note_going_on()
        if not (self._window and self._tracker.window.source is self._token):
            self._read_window()
        (ahead, turn), role = self._window.popleft()
        batch: T = ahead.hand_out()
        if turn:
            self._seed(turn.seed)
        self._tracker.window.begin_batch(self._token, role)
        self._tracker.has_unused_batches = True
        return batch

    def close(self) -> None:
        """End the iteration, as closing a generator does."""
        self._unread, self._end = iter(()), ReadAhead(END, [])
        self._window.clear()
        self._tracker.note_end(self._token)
        self._seeding.close()

    def _seed(self, seed: int) -> None:
        progress, device = self._group.state.progress, self._group.device

        def put_back() -> None:
            assert progress.own_random_state
            random_state.restore(progress.own_random_state, device)
            progress.own_random_state = None

        if progress.own_random_state is None:  # otherwise this loop or an outer one has saved it
            progress.own_random_state = random_state.capture(device)
            self._seeding.callback(put_back)
        random_state.seed_rank(seed, device)

    def _read_next(self) -> _Read:
        turns: list[Turn] = []

        def hear(turn: Turn) -> None:
            turns.append(turn)
            self._seed(random_state.derive_seed(turn.seed, 0))  # for a `map` over the loader

        ahead = cursor.read_ahead(self._unread, hear)
        if ahead.item is not END and bool(turns) == bool(self._length):
            raise UsageError(_STEPS_AND_GLOBAL_BATCH if turns else _NEITHER)
        in_step = len({(each.is_filler, each.is_last) for each in turns}) <= 1
        if not in_step or len({each.owner for each in turns}) < len(turns):
            raise UsageError(_OUT_OF_STEP)
        return _Read(ahead, turns[0] if turns else None)

    def _is_full(self, read: list[_Read]) -> bool:
        return bool(read) and (
            read[-1].turn.is_last if read[-1].turn else len(read) == self._length
        )

    def _read_window(self) -> None:
        self._tracker.finish_window(self._token)
        # Batches are left over if the engine was used for something else in the meantime.
        read = [each for each, _ in self._window]
        while not self._is_full(read) and self._end is None:
            read.append(self._read_next())
            if read[-1].ahead.item is END:
                self._end = read.pop().ahead
        self._group.state.progress.announce_window(bool(read))
        if not read:
            assert self._end
            self._end.hand_out()
            self.close()
            self._tracker.has_unused_batches = False
            raise StopIteration
        self._window = collections.deque(zip(read, self._roles(read), strict=True))

    def _weight_of(self, ahead: ReadAhead, turn: Turn | None) -> Any:
        if turn and (turn.is_filler or not self._weight):
            return 0 if turn.is_filler else len(turn.positions)
        assert self._weight
        return self._weight(ahead.item)

    def _roles(self, read: list[_Read]) -> list[BatchRole]:
        length, total, turn = len(read), None, read[0].turn
        factors = [1 / length] * length
        if self._weight is not None or turn:
            weights, total = self._total_weight([self._weight_of(*each) for each in read])
            # Strategies average over ranks, so each factor is multiplied by the number of ranks.
            factors = [weight * self._group.size / total if weight else 0.0 for weight in weights]
        return [
            BatchRole(length, position == length, factor, total, turn.update_seed if turn else None)
            for position, factor in enumerate(factors, 1)
        ]

    @collective
    def _total_weight(self, given: list[Any]) -> tuple[list[float], float]:
        """Return this rank's weights as numbers, and the sum of the weights on all ranks."""
        weights, problem = [_as_number(each) for each in given], None
        for each, weight in zip(given, weights, strict=True):
            if not 0 <= weight < math.inf:
                problem = (
                    f"weight= gave {each!r:.80} for a batch. Return one finite number that is 0 or "
                    "more."
                )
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
