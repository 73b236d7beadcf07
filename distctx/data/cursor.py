"""Tracking how far the user's loop has come through a loader."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from distctx._internal import frames
from distctx._internal.ranks import name_ranks
from distctx.data.position import Iteration, Position, Role, Usage
from distctx.data.reader import rewound
from distctx.errors import UsageError

# Which epoch a loader is in, and where a run that is saved now should resume.
#
# A loader sees only three events: an iterator is made, is asked for a batch, or is dropped. From
# those it must tell an epoch of training from `next(iter(loader))`, or from an iteration that
# measures accuracy, since only training may change the order or what a checkpoint holds.
# Inspecting the caller's code would be a guess. So would counting collective calls, because one
# rank may keep an iterator open across them. There is therefore one rule:
#
#     An iteration counts once an optimizer update happens while it is open. Until the loader has
#     seen its first update, an iteration also counts once it is asked for a second batch. The epoch
#     advances when an iteration that counts ends.
#
# Inside `loader.epochs` and `loader.forever`, which are called explicit loops here, the loop says
# when the epoch advances, and the rule decides only what a checkpoint holds.
#
# A resumed program starts again from its top, so it repeats some iterations before it reaches the
# one in which it saved. It may read a single batch to get its shape, for example. When such an
# iteration begins, it looks just like the resumed one. So a checkpoint lists those iterations, and
# the resumed run gives each its `Role` from that list.


_MOST_REMEMBERED = 32
_AFTER_BREAK = (
    "the loader was saved after a loop over it had been left early, and a new iteration has now "
    "begun. A run that resumes from that save would first finish the old iteration, and so would "
    "make more updates than this run. To end each epoch early, write `for epoch in "
    "loader.epochs(n, batches=...)` and remove the break, or call loader.set_epoch(epoch) in each "
    "epoch."
)
_NOT_REPEATED = (
    "the saved run read batches from this loader before training, as next(iter(loader)) does. This "
    "run has not done so, and has therefore been given the wrong batches. Read those batches "
    "whether or not the run resumes, or read them before a loop over `loader.epochs(n)`."
)


class Cursor:
    """Tracks the iterations over one loader or sampler. It does no I/O and no communication.

    Attributes:
        epoch: The epoch of the running iteration, or else of the next one.
        is_explicit: Whether `loader.epochs` or `loader.forever` decides when the epoch advances.
        has_trained: Whether any iteration has seen an update, in this run or the one it resumes.
        is_for_training: Whether the loader has `train=True`. A single batch that is followed by an
            update was then probably trained on.
        sharded_among: The ranks of the job among which the training data is divided.
        generation: Increases whenever the position is set from outside, which ends all open
            iterations.
    """

    def __init__(self, epoch: int = 0) -> None:
        self.epoch, self.generation = epoch, 0
        self.is_explicit = self.has_trained = self.is_for_training = False
        self.sharded_among: Sequence[int] = ()
        self._restored = Position()
        #: The iterations that have not ended. The last of them has yielded the latest batch.
        self._open: list[Iteration] = []
        #: The latest iteration that counted and has ended.
        self._latest: Iteration | None = None
        #: The iterations so far in this epoch of `loader.epochs`.
        self._earlier: list[Usage] = []
        #: The program's iterations before it first trained or entered an explicit loop. This is a
        #: list while it can still grow, and a tuple from then on.
        self._preamble: list[Usage] | tuple[Usage, ...] = []
        #: The preamble of the saved run, if the checkpoint has it.
        self._saved_preamble: tuple[Usage, ...] | None = None
        self._mistakes = _Mistakes()
        #: The position before the batches that were taken for an update which is still to come. It
        #: is known throughout an accumulation window, and otherwise only for the first batch after
        #: an update.
        self._unused_from: Position | None = None
        self._is_in_a_window = self._has_just_updated = False

    # Setting the position

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next iteration. Naming a restored epoch keeps its position."""
        check_count("epoch", epoch, least=0)
        self._mistakes.are_ruled_out = True
        if not (self.is_explicit and epoch == self.epoch):
            self._move_to(int(epoch), self._restored)

    def restore(
        self, position: Position, has_trained: bool, preamble: tuple[Usage, ...] | None
    ) -> None:
        """Go to a saved position. `preamble` is that of the saved run, or None if it is unknown."""
        self.has_trained, self._saved_preamble = has_trained, preamble
        self._mistakes.saved_after_break = False
        self._move_to(position.epoch, position)

    def set_explicit(self, is_explicit: bool) -> None:
        """Enter or leave `loader.epochs` or `loader.forever`, and keep the position."""
        position = self.position_to_resume()
        self.is_explicit, self._preamble = is_explicit, tuple(self._preamble)
        self._move_to(position.epoch, position)

    def next_epoch(self) -> None:
        """End an epoch of `loader.epochs`."""
        self._move_to(self.epoch + 1, Position())

    # Reading the position

    def position_to_resume(self) -> Position:
        """Where a run that is saved now should resume: before any batch that awaits its update."""
        return self._unused_from or self.position()

    def position(self) -> Position:
        """Where the next batch is."""
        if unfinished := self._current() or self._left_early():
            return unfinished.position
        if not self.is_explicit:
            return self._start_of_epoch()
        if not self._latest:
            start = self._start_of_epoch()
            return attrs.evolve(start, earlier=start.earlier or ())
        if self._innermost():  # the code at the end of the epoch is still reading the loader
            return Position(self.epoch, earlier=tuple(self._earlier))
        return Position(self.epoch + 1, earlier=())

    def beginning(self) -> Position:
        """Where a full iteration of this epoch begins, even if a stateful stream has moved on."""
        position = self.position()
        return _beginning_of(position) if position.epoch == self.epoch else Position(self.epoch)

    @property
    def preamble(self) -> tuple[Usage, ...]:
        """The iterations that this program makes before it reaches its training loop."""
        if isinstance(self._preamble, tuple):
            return self._preamble
        singles = itertools.takewhile(lambda usage: usage is Usage.SINGLE_BATCH, self._preamble)
        return self._saved_preamble or tuple(singles)

    def note_save(self) -> None:
        """Note that the position has been saved."""
        self._mistakes.saved_after_break |= bool(not self._current() and self._left_early())

    @property
    def consumed(self) -> int:
        """How many batches of the current iteration the user's code has received."""
        this = self._current() or self._innermost() or (self._latest if self.is_explicit else None)
        return this.start.batches + this.taken if this else self.position().batches

    # The events of an iteration

    def begin(self) -> Iteration:
        """Start to track a new iteration, and decide where it begins."""
        self._has_just_updated = False
        counted = [each for each in self._open if self._counts(each) or each.role is Role.RESUMED]
        if counted:
            outer = counted[-1].position
            start = _beginning_of(outer) if self.is_explicit else Position(outer.epoch + 1)
            iteration = Iteration(start, Role.NESTED)
        else:
            # A single-batch read stays open for as long as a variable holds its iterator.
            for each in self._open:
                if each.usage is Usage.SINGLE_BATCH:
                    self._undo(each)
            iteration = self._next_iteration()
        self._open.append(iteration)
        return iteration

    def follow(self, iteration: Iteration) -> None:
        """Track an iteration of `loader.forever`, which counts whatever the loop does with it."""
        iteration.usage = Usage.TRAINED
        self.epoch, self._restored, self._open = iteration.start.epoch, Position(), [iteration]

    def note_batch(self, iteration: Iteration) -> None:
        """Note that the user's code has received a batch of `iteration`."""
        if iteration.usage is Usage.TRAINED and not self._is_in_a_window:
            self._unused_from = iteration.position if self._has_just_updated else None
            self._has_just_updated = False
        iteration.taken += 1
        iteration.is_undone = False
        if iteration in self._open and self._open[-1] is not iteration:
            self._open.remove(iteration)
            self._open.append(iteration)

    def note_second_batch(self, iteration: Iteration) -> None:
        """Note that `iteration` was asked for a second batch, or has run out."""
        if iteration.role is Role.REPEATED_SINGLE_BATCH:
            raise UsageError(_NOT_REPEATED)
        if iteration.usage is not Usage.SINGLE_BATCH:
            return
        has_counted = iteration.role in (Role.RESUMED, Role.SINGLE_BATCH_OR_RESUMED, Role.FINISHED)
        iteration.usage = Usage.TRAINED if has_counted and self.has_trained else Usage.READ
        if (
            iteration in self._open
            and self._counts(iteration)
            and self._mistakes.continues_after_break(iteration)
        ):
            frames.warn(_AFTER_BREAK)  # not an error, since without an update this may not train

    def end(self, iteration: Iteration) -> bool:
        """End an iteration, and return whether it has counted."""
        if iteration not in self._open:
            return False
        self._open.remove(iteration)
        if not self._counts(iteration):
            self._undo(iteration)
            is_single = iteration.usage is Usage.SINGLE_BATCH and iteration.length != 1
            if is_single and self.is_for_training:
                self._mistakes.has_read_single_batch = True
            return False
        self._open = [each for each in self._open if not self._counts(each)]
        self._latest = iteration
        if iteration.ran_out and not self._is_in_a_window:
            self._unused_from = None
        if iteration.role is not Role.FINISHED:
            self._restored = Position()
        if self.is_explicit:
            self._earlier = [*(iteration.start.earlier or ()), iteration.usage][-_MOST_REMEMBERED:]
        else:
            self.epoch = iteration.start.epoch + 1
            self._add_to_preamble(iteration.usage)
        return True

    # The events of an engine

    def before_update(self, peers: frozenset[int]) -> None:
        """Count the open iteration as trained on, or refuse an update that proves the loop wrong.

        Args:
            peers: Other ranks that compute one model with this rank, and so need the same batches.
        """
        self._unused_from, self._is_in_a_window, self._has_just_updated = None, False, True
        if not self._open:
            self._mistakes.check_update_between_iterations(self.epoch)
            return
        if peers and (fed := peers.intersection(self.sharded_among)):
            raise UsageError(
                "this loader or sampler divides the data along a tensor-parallel or pipeline axis, "
                f"so it gives different batches to {name_ranks(fed)}. Ranks that compute one model "
                "together need the same batches, so make it with engine.data_parallel.loader(...)."
            )
        iteration = self._open[-1]
        if iteration.needs_accumulate:
            raise UsageError(
                "this loader has a global_batch_size, so the number of its batches in each update "
                "depends on the number of ranks. Train on it with "
                "`for batch in engine.accumulate(loader):`."
            )
        self._mistakes.check_update_in(iteration)
        if iteration.usage is not Usage.TRAINED and isinstance(self._preamble, list):
            self._preamble = tuple(self._preamble[: iteration.index_in_preamble])
        iteration.usage, self.has_trained = Usage.TRAINED, True
        self.epoch, self._open = iteration.start.epoch, [iteration]

    def note_window(self, is_open: bool) -> None:
        """Note whether an accumulation window is open. See `UpdateListener`.

        If the loop is left before the window's update, a resumed run gets its batches again.
        """
        self._is_in_a_window = is_open and (self.is_for_training or self.has_trained)
        self._unused_from = self.position() if self._is_in_a_window else None

    # Details

    def _counts(self, iteration: Iteration) -> bool:
        """Whether an iteration advances the position, going by what the loop has done so far."""
        if iteration.usage is Usage.READ and not self.has_trained:
            is_nested = iteration.role is Role.NESTED and self.is_explicit
            return not is_nested and iteration.role is not Role.REPEATED_READ
        return iteration.usage is Usage.TRAINED

    def _next_iteration(self) -> Iteration:
        """The iteration that comes next, if it is not nested in another."""
        start = self._start_of_epoch()
        ahead = self._iterations_before_the_saved_one(start)
        # An iteration before a loop over `epochs` must leave the saved iteration to that loop.
        may_be_single = bool(ahead) or (start.earlier is not None and not self.is_explicit)
        role = self._role_at(start, ahead)
        if role is Role.FINISHED:
            start = Position(self.epoch)
        elif role in (Role.REPEATED_SINGLE_BATCH, Role.REPEATED_READ):
            start = _beginning_of(start)
        start = attrs.evolve(start, earlier=tuple(self._earlier) if self.is_explicit else None)
        return Iteration(
            start, role, index_in_preamble=len(self._preamble), may_be_single_batch=may_be_single
        )

    def _role_at(self, start: Position, ahead: tuple[Usage, ...]) -> Role:
        """The next iteration's role, given those that the saved run made `ahead` of its save."""
        counting = [Usage.TRAINED] if self.has_trained else [Usage.TRAINED, Usage.READ]
        have_counted = [self.is_explicit and usage in counting for usage in ahead]
        if ahead and have_counted[0]:
            return Role.FINISHED
        if ahead and ahead[0] is Usage.READ:
            return Role.REPEATED_READ
        if any(have_counted):
            return Role.REPEATED_SINGLE_BATCH
        if not start.batches:
            return Role.NEW
        is_same_kind_of_loop = (start.earlier is not None) == self.is_explicit
        knows_what_comes_first = self.is_explicit or self._saved_preamble is not None
        is_sure = is_same_kind_of_loop and knows_what_comes_first and not ahead
        return Role.RESUMED if is_sure else Role.SINGLE_BATCH_OR_RESUMED

    def _iterations_before_the_saved_one(self, start: Position) -> tuple[Usage, ...]:
        """The iterations that the saved run made between here and the one in which it saved."""
        if self.is_explicit:
            return (start.earlier or ())[len(self._earlier) :]
        if start.batches and isinstance(self._preamble, list):
            return (self._saved_preamble or ())[len(self._preamble) :]
        return ()

    def _undo(self, iteration: Iteration) -> None:
        """Revert the effects of an iteration that does not count, and list it for checkpoints."""
        if iteration.is_undone:
            return
        iteration.is_undone = True
        iteration.undo.close()
        if iteration.role is Role.NESTED:
            return
        if not self.is_explicit:
            self._add_to_preamble(iteration.usage)
        elif len(self._earlier) < _MOST_REMEMBERED:
            self._earlier.append(iteration.usage)

    def _add_to_preamble(self, usage: Usage) -> None:
        if isinstance(self._preamble, list) and len(self._preamble) < _MOST_REMEMBERED:
            self._preamble.append(usage)
        if usage is Usage.TRAINED:
            self._preamble = tuple(each for each in self._preamble if each is not usage)

    def _current(self) -> Iteration | None:
        """The open iteration that a save would be inside.

        Until the first update, an iteration that has yielded only its first batch also qualifies.
        """
        counted = [each for each in self._open if self._counts(each)]
        if counted or self.has_trained:
            return counted[-1] if counted else None
        inner = self._innermost()
        return inner if inner and inner.usage is Usage.SINGLE_BATCH and inner.taken else None

    def _innermost(self) -> Iteration | None:
        """The latest open iteration, apart from single-batch reads that have been undone."""
        return next((each for each in reversed(self._open) if not each.is_undone), None)

    def _left_early(self) -> Iteration | None:
        """The latest iteration that counted, if a resumed run would have to continue it."""
        latest = self._latest
        if latest is None or latest.ran_out:
            return None
        return latest if self.is_explicit or latest.taken != latest.length else None

    def _start_of_epoch(self) -> Position:
        return self._restored if self._restored.epoch == self.epoch else Position(self.epoch)

    def _move_to(self, epoch: int, restored: Position) -> None:
        self.epoch, self._restored = epoch, restored
        self.generation += 1
        self._open, self._latest, self._earlier = [], None, []
        self._unused_from, self._is_in_a_window = None, False


def check_count(name: str, value: int, least: int) -> None:
    """Refuse an argument that is not an integer, or that is below `least`."""
    if not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name}={value!r} is not valid. Pass an integer of at least {least}.")


def _beginning_of(position: Position) -> Position:
    """Where the iteration began that has now reached `position`."""
    return Position(position.epoch, earlier=position.earlier, sources=rewound(position.sources))


@attrs.define
class _Mistakes:
    """Detects the training loops that cannot be right.

    Attributes:
        are_ruled_out: Whether the loop calls `set_epoch`, and so has said where its epochs end.
        saved_after_break: Whether a save has followed an iteration that was left early.
        has_read_single_batch: Whether a single-batch read has ended since the last update.
        single_batch_epoch: The epoch at the last update, if that update followed a single-batch
            read and happened outside any iteration.
    """

    are_ruled_out: bool = False
    saved_after_break: bool = False
    has_read_single_batch: bool = False
    single_batch_epoch: int | None = None

    def continues_after_break(self, iteration: Iteration) -> bool:
        """Whether `iteration` abandons an earlier one that a resumed run would first finish."""
        was_saved, self.saved_after_break = self.saved_after_break, False
        return was_saved and not iteration.start.batches and not self.are_ruled_out

    def check_update_in(self, iteration: Iteration) -> None:
        """Refuse an update on the batches of `iteration`, if a resumed run would use others."""
        self.has_read_single_batch, self.single_batch_epoch = False, None
        if iteration.role in (Role.REPEATED_SINGLE_BATCH, Role.REPEATED_READ):
            raise UsageError(_NOT_REPEATED)
        if self.continues_after_break(iteration):
            raise UsageError(_AFTER_BREAK)

    def check_update_between_iterations(self, epoch: int) -> None:
        """Refuse the second update in a row that follows a read of the same single batch."""
        has_read = self.has_read_single_batch
        if has_read and self.single_batch_epoch == epoch and not self.are_ruled_out:
            raise UsageError(
                "next(iter(loader)) returns the same batch each time, and this is the second "
                "update in a row that follows such a call. Write `batches = loader.forever()` "
                "before the loop, and call next(batches) inside it. If you do want to train on one "
                "batch repeatedly, read it once before the loop."
            )
        self.has_read_single_batch, self.single_batch_epoch = False, epoch if has_read else None


# Telling a loader when the user's code really receives a batch that was read ahead.
#
# `engine.accumulate` reads a full accumulation window before it yields the first batch, and there
# may be a progress bar or a `map` between it and the loader. So the two communicate through
# thread-local state. While anything on a thread is reading ahead, a loader's bookkeeping for each
# batch is collected, and it runs only when that batch is handed out.


Action = Callable[[], None]
#: Takes the place of an item when the iterator has run out.
END: Any = object()


class Turn(NamedTuple):
    """A batch's part in a global batch, which its loader reports to `accumulate`.

    Attributes:
        owner: Identifies the loader.
        positions: Where the batch's samples are in the epoch's order.
        is_filler: Whether the batch only repeats another rank's, as none was left for this rank.
        is_last: Whether the batch ends this rank's accumulation window.
        seed: The seed for the noise that the loop draws for this batch.
        update_seed: The seed for the noise that an optimizer draws, which is equal on all ranks.
    """

    owner: int
    positions: range
    is_filler: bool
    is_last: bool
    seed: int
    update_seed: int


class _ReadingAhead(threading.local):
    actions: list[tuple[Action, Action | None]] | None = None
    on_turn: Callable[[Turn], None] | None = None


_reading = _ReadingAhead()


def when_handed_out(action: Action, if_given_up: Action | None = None) -> None:
    """Run `action` once the item that is being produced reaches the user's code.

    Args:
        action: What to do then.
        if_given_up: What to do instead if the loop is ended before it gets this item.
    """
    if _reading.actions is None:
        action()
    else:
        _reading.actions.append((action, if_given_up))


def report_turn(turn: Turn) -> bool:
    """Give `turn` to the `accumulate` that is reading the batch. Returns whether there is one."""
    if _reading.on_turn:
        _reading.on_turn(turn)
    return _reading.on_turn is not None


class ReadAhead(NamedTuple):
    """An item or `END`, with the actions to run when it is handed out."""

    item: Any
    actions: list[tuple[Action, Action | None]]

    def hand_out(self) -> Any:
        """Return the item, which now counts as consumed."""
        for action, if_given_up in self.actions:
            when_handed_out(action, if_given_up)
        return self.item

    def give_up(self) -> None:
        """End the loop without this item, as if its source had run out."""
        for action, if_given_up in self.actions:
            if self.item is END:
                when_handed_out(action)
            elif if_given_up:
                when_handed_out(if_given_up)


def read_ahead(items: Iterator[Any], on_turn: Callable[[Turn], None] | None = None) -> ReadAhead:
    """Read the next item, without counting it as consumed yet.

    Args:
        items: Any iterator, which may read from loaders.
        on_turn: Called with the `Turn` of each batch that a loader with a global batch size yields.
    """
    actions: list[tuple[Action, Action | None]] = []
    outer = _reading.actions, _reading.on_turn
    _reading.actions, _reading.on_turn = actions, on_turn or outer[1]
    try:
        return ReadAhead(next(items, END), actions)
    finally:
        _reading.actions, _reading.on_turn = outer
