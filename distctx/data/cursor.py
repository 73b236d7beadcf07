"""How far the user's loop has come through a loader."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import attrs

from distctx._internal import frames
from distctx._internal.ranks import name_ranks
from distctx.data.position import Pass, Position, Role, Use
from distctx.data.reader import rewound
from distctx.errors import UsageError

# Which epoch a loader is in, and where a run that is saved now should resume.
#
# A loader sees only calls: a new iterator, the next batch, an iterator that is dropped. From those
# it must tell an epoch of training from a look at one batch, or from a pass for accuracy, since
# only the first may change the order or a checkpoint. Looking at the caller's code would be a
# guess, and so would counting collective calls, which one rank's peek may span. So there is one
# rule:
#
#     A pass counts once an update is made while it is open. Until any pass has seen an update, it
#     also counts once it is asked for a second batch. The epoch moves when a counted pass ends.
#
# Inside `loader.epochs` and `loader.forever`, the loop says when the epoch moves, and the rule
# decides only what a checkpoint holds.
#
# A program that is resumed begins again at its top, and so makes some passes a second time before
# it gets to the one in which it saved: a peek for the batch's shape, say. Those cannot be told from
# the resumed pass by their first batch, so a checkpoint lists them, and each gets its `Role` from
# there.


_MOST_REMEMBERED = 32
_AFTER_BREAK = (
    "the loader was saved after its pass had been left early, and has now begun a new one. A run "
    "resumed from that save would first finish the old pass, and so make more updates than this "
    "one. To end each epoch early, write `for epoch in loader.epochs(n, batches=...)` and leave "
    "the break out, or call loader.set_epoch(epoch) in each epoch."
)
_SAME_BATCH = (
    "next(iter(loader)) gives the same batch each time, and this is the second update in a row "
    "that follows one. Take `batches = loader.forever()` before the loop, and next(batches) in it. "
    "If you do want one batch again and again, take it once, before the loop."
)
_ACROSS_THE_MODEL = (
    "this loader or sampler shares the data out along a tensor-parallel or pipeline axis, to {}. "
    "Ranks that compute one model together need the same batches, so make it with "
    "engine.data_parallel.loader(...)."
)
_OUTSIDE_ACCUMULATE = (
    "this loader has a global_batch_size, so how many of its batches make an update depends on the "
    "number of ranks. Train on it with `for batch in engine.accumulate(loader):`."
)
_NOT_REPEATED = (
    "the run that was saved looked at this loader before it trained on it, and this run does not, "
    "so it has been given the wrong batches. Do the same whether or not the run resumes, or do it "
    "before a loop over `loader.epochs(n)`."
)


class Cursor:
    """Follows the passes over one loader or sampler. It does no I/O, and communicates nothing.

    Args:
        is_for_training: Whether a peek that is followed by an update was probably trained on.

    Attributes:
        epoch: The epoch of the running pass, or else of the next.
        is_explicit: Whether `loader.epochs` or `loader.forever` is saying when that moves.
        trains: Whether any pass has seen an update, in this run or the one that it resumes.
        shared_among: The ranks of the job among which data for training is shared out.
        generation: Goes up whenever the place is set from outside, which ends all that was open.
    """

    def __init__(self, is_for_training: bool = False) -> None:
        self.epoch = self.generation = 0
        self.is_explicit = self.trains = False
        self.is_for_training = is_for_training
        self.shared_among: Sequence[int] = ()
        self._restored = Position()
        #: The passes that have not ended. The last has handed out the latest batch.
        self._open: list[Pass] = []
        #: The latest pass that counted and has ended.
        self._latest: Pass | None = None
        #: The passes so far of this epoch of `loader.epochs`.
        self._earlier: list[Use] = []
        #: The program's passes before it first trained or entered an explicit loop, while it is
        #: making them, and then for good. Last, those of the run that was saved, if known.
        self._opening: list[Use] | tuple[Use, ...] = []
        self._saved_opening: tuple[Use, ...] | None = None
        self._mistakes = _Mistakes()
        #: Where the batches begin that were taken for an update which is still to come. That is
        #: known for all of an accumulation window, and else for the one batch after an update.
        self._unused_from: Position | None = None
        self._is_in_a_window = self._has_just_updated = False

    # From outside

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Naming a restored epoch keeps the place in it."""
        if not hasattr(epoch, "__index__") or epoch < 0:
            raise UsageError(f"epoch={epoch!r} is not an epoch. Give a whole number from 0.")
        self._mistakes.are_ruled_out = True
        if not (self.is_explicit and epoch == self.epoch):
            self._move_to(int(epoch), self._restored)

    def restore(self, place: Position, trains: bool, opening: tuple[Use, ...] | None) -> None:
        """Go to a saved place. `opening` is what `self.opening` was then, if that is known."""
        self.trains, self._saved_opening = trains, opening
        self._mistakes.saved_after_break = False
        self._move_to(place.epoch, place)

    def set_explicit(self, is_explicit: bool) -> None:
        """Enter or leave a loop that says when the epoch moves. The place is kept."""
        place = self.position_to_resume()
        self.is_explicit, self._opening = is_explicit, tuple(self._opening)
        self._move_to(place.epoch, place)

    def next_epoch(self) -> None:
        """End an epoch of `loader.epochs`."""
        self._move_to(self.epoch + 1, Position())

    # For a checkpoint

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
        if self._looking():  # so the code that closes the epoch is still running
            return Position(self.epoch, earlier=tuple(self._earlier))
        return Position(self.epoch + 1, earlier=())

    def beginning(self) -> Position:
        """Where a whole pass of this epoch begins, also if a stream with state is further on."""
        place = self.position()
        return _beginning_of(place) if place.epoch == self.epoch else Position(self.epoch)

    @property
    def opening(self) -> tuple[Use, ...]:
        """The passes that this program makes before it comes to its training loop."""
        if isinstance(self._opening, tuple):
            return self._opening
        peeks = itertools.takewhile(lambda use: use is Use.PEEK, self._opening)
        return self._saved_opening or tuple(peeks)

    def note_save(self) -> None:
        """Note that a checkpoint has taken `position`."""
        self._mistakes.saved_after_break |= bool(not self._current() and self._left_early())

    @property
    def consumed(self) -> int:
        """Batches of the current pass that the user has had."""
        this = self._current() or self._looking() or (self._latest if self.is_explicit else None)
        return this.start.batches + this.taken if this else self.position().batches

    # From a pass

    def begin(self) -> Pass:
        """Follow a new pass, and say where it begins."""
        self._has_just_updated = False
        counted = [each for each in self._open if self.counts(each) or each.role is Role.RESUMED]
        if counted:
            outer = counted[-1].position
            start = _beginning_of(outer) if self.is_explicit else Position(outer.epoch + 1)
            this = Pass(start, Role.NESTED)
        else:
            for each in self._open:
                if each.use is Use.PEEK and not each.is_undone:  # a variable may be holding it
                    self._note_uncounted(each)
            this = self._next_pass()
        self._open.append(this)
        return this

    def follow(self, this: Pass) -> None:
        """Follow a pass of `loader.forever`, which counts whatever is done with it."""
        this.use = Use.TRAINED
        self.epoch, self._restored, self._open = this.start.epoch, Position(), [this]

    def note_batch(self, this: Pass) -> None:
        """Note that the user's code has got a batch of `this`."""
        if this.use is Use.TRAINED and not self._is_in_a_window:
            self._unused_from = this.position if self._has_just_updated else None
            self._has_just_updated = False
        this.taken += 1
        this.is_undone = False
        if this in self._open and self._open[-1] is not this:
            self._open.remove(this)
            self._open.append(this)

    def note_second_batch(self, this: Pass) -> None:
        """Note that `this` was asked for another batch, or has run out."""
        if this.role is Role.REPEATED_PEEK:
            raise UsageError(_NOT_REPEATED)
        if this.use is not Use.PEEK:
            return
        has_counted = this.role in (Role.RESUMED, Role.PEEK_OR_RESUMED, Role.DONE)
        this.use = Use.TRAINED if has_counted and self.trains else Use.READ
        if this in self._open and self.counts(this) and self._mistakes.goes_on_after_break(this):
            frames.warn(_AFTER_BREAK)  # with no update to go by, this may not be training

    def end(self, this: Pass) -> bool:
        """End a pass, and say whether it has counted."""
        if this not in self._open:
            return False
        self._open.remove(this)
        if not self.counts(this):
            if not this.is_undone:
                self._note_uncounted(this)
            if this.use is Use.PEEK and this.length != 1 and self.is_for_training:
                self._mistakes.has_peeked = True
            return False
        self._open = [each for each in self._open if not self.counts(each)]
        self._latest = this
        if this.ran_out and not self._is_in_a_window:
            self._unused_from = None
        if this.role is not Role.DONE:
            self._restored = Position()
        if self.is_explicit:
            self._earlier = [*(this.start.earlier or ()), this.use][-_MOST_REMEMBERED:]
        else:
            self.epoch = this.start.epoch + 1
            self._note_in_opening(this.use)
        return True

    def counts(self, this: Pass) -> bool:
        """Whether a pass moves the place, going by what has been done with it so far."""
        if this.use is Use.READ and not self.trains:
            is_aside = this.role is Role.NESTED and self.is_explicit
            return not is_aside and this.role is not Role.REPEATED_READ
        return this.use is Use.TRAINED

    def before_update(self, peers: frozenset[int] = frozenset()) -> None:
        """Count the open pass as trained on, or refuse an update that proves the loop wrong."""
        self._unused_from, self._is_in_a_window, self._has_just_updated = None, False, True
        if not self._open:
            self._mistakes.check_update_outside_passes(self.epoch)
            return
        if peers and (fed := peers.intersection(self.shared_among)):
            raise UsageError(_ACROSS_THE_MODEL.format(name_ranks(fed)))
        this = self._open[-1]
        if this.needs_accumulate:
            raise UsageError(_OUTSIDE_ACCUMULATE)
        self._mistakes.check_update_in(this)
        if this.use is not Use.TRAINED and isinstance(self._opening, list):
            self._opening = tuple(self._opening[: this.opening])
        this.use, self.trains = Use.TRAINED, True
        self.epoch, self._open = this.start.epoch, [this]

    def note_window(self, is_open: bool) -> None:
        """See `UpdateListener`. If the loop is left before the update, its batches come again."""
        self._is_in_a_window = is_open and (self.is_for_training or self.trains)
        self._unused_from = self.position() if self._is_in_a_window else None

    # The parts of those

    def _next_pass(self) -> Pass:
        """The pass that comes next, unless it is inside another."""
        start = self._start_of_epoch()
        ahead = self._passes_before_the_saved_one(start)
        # A plain pass before a loop over `epochs` must leave the saved pass to that loop.
        expects_a_peek = bool(ahead) or (start.earlier is not None and not self.is_explicit)
        role = self._role_at(start, ahead)
        if role is Role.DONE:
            start = Position(self.epoch)
        elif role in (Role.REPEATED_PEEK, Role.REPEATED_READ):
            start = _beginning_of(start)
        start = attrs.evolve(start, earlier=tuple(self._earlier) if self.is_explicit else None)
        return Pass(start, role, opening=len(self._opening), expects_a_peek=expects_a_peek)

    def _role_at(self, start: Position, ahead: tuple[Use, ...]) -> Role:
        """What the next pass is, if the saved run made the passes `ahead` before it saved."""
        counting = [Use.TRAINED] if self.trains else [Use.TRAINED, Use.READ]
        have_counted = [self.is_explicit and use in counting for use in ahead]
        if ahead and have_counted[0]:
            return Role.DONE
        if ahead and ahead[0] is Use.READ:
            return Role.REPEATED_READ
        if any(have_counted):
            return Role.REPEATED_PEEK
        if not start.batches:
            return Role.NEW
        is_same_kind_of_loop = (start.earlier is not None) == self.is_explicit
        knows_what_comes_first = self.is_explicit or self._saved_opening is not None
        is_sure = is_same_kind_of_loop and knows_what_comes_first and not ahead
        return Role.RESUMED if is_sure else Role.PEEK_OR_RESUMED

    def _passes_before_the_saved_one(self, start: Position) -> tuple[Use, ...]:
        """Those that the saved run made between here and the pass that it saved in."""
        if self.is_explicit:
            return (start.earlier or ())[len(self._earlier) :]
        if start.batches and isinstance(self._opening, list):
            return (self._saved_opening or ())[len(self._opening) :]
        return ()

    def _note_uncounted(self, this: Pass) -> None:
        this.take_back()
        if this.role is Role.NESTED:
            return
        if not self.is_explicit:
            self._note_in_opening(this.use)
        elif len(self._earlier) < _MOST_REMEMBERED:
            self._earlier.append(this.use)

    def _note_in_opening(self, use: Use) -> None:
        if isinstance(self._opening, list) and len(self._opening) < _MOST_REMEMBERED:
            self._opening.append(use)
        if use is Use.TRAINED:
            self._opening = tuple(each for each in self._opening if each is not use)

    def _current(self) -> Pass | None:
        """The open pass that a save is in. Before any update, one at its first batch will do."""
        counted = [each for each in self._open if self.counts(each)]
        if counted or self.trains:
            return counted[-1] if counted else None
        this = self._looking()
        return this if this and this.use is Use.PEEK and this.taken else None

    def _looking(self) -> Pass | None:
        """The latest open pass, but for peeks that were given up."""
        return next((each for each in reversed(self._open) if not each.is_undone), None)

    def _left_early(self) -> Pass | None:
        """The latest counted pass, if a resumed run would have to go on with it."""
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


def _beginning_of(place: Position) -> Position:
    """Where the pass that has come to `place` began."""
    return Position(place.epoch, earlier=place.earlier, sources=rewound(place.sources))


@attrs.define
class _Mistakes:
    """Watches for the loops that cannot be right.

    Attributes:
        are_ruled_out: Whether the loop calls `set_epoch`, and so has said where its epochs are.
        saved_after_break: Whether a save has followed a pass that was left early.
        has_peeked: Whether a peek has ended since the last update.
        peeked_epoch: The epoch at the last update, if that followed a peek and was in no pass.
    """

    are_ruled_out: bool = False
    saved_after_break: bool = False
    has_peeked: bool = False
    peeked_epoch: int | None = None

    def goes_on_after_break(self, this: Pass) -> bool:
        """Whether `this` leaves behind the rest of a pass that a checkpoint would go on with."""
        was_saved, self.saved_after_break = self.saved_after_break, False
        return was_saved and not this.start.batches and not self.are_ruled_out

    def check_update_in(self, this: Pass) -> None:
        """Refuse an update on the batches of `this`, if a resumed run would make another."""
        self.has_peeked, self.peeked_epoch = False, None
        if this.role in (Role.REPEATED_PEEK, Role.REPEATED_READ):
            raise UsageError(_NOT_REPEATED)
        if self.goes_on_after_break(this):
            raise UsageError(_AFTER_BREAK)

    def check_update_outside_passes(self, epoch: int) -> None:
        """Refuse the second update in a row that follows a peek at the same batch."""
        if self.has_peeked and self.peeked_epoch == epoch and not self.are_ruled_out:
            raise UsageError(_SAME_BATCH)
        self.has_peeked, self.peeked_epoch = False, epoch if self.has_peeked else None


# Telling a loader when the user really gets a batch that was read ahead.
#
# `engine.accumulate` reads a whole window before it hands out the first batch, and there may be a
# progress bar or a `map` between it and the loader. So the two meet here: what a loader does "when
# this batch is handed out" is put off while anything on the same thread is reading ahead.


Action = Callable[[], None]
#: In place of an item, when the iterator has run out.
END: Any = object()


class Turn(NamedTuple):
    """A batch's part in a global batch, which its loader tells `accumulate`.

    Attributes:
        owner: Stands for the loader.
        positions: Where its samples are in the epoch's order.
        is_filler: Whether it only repeats another rank's batch, because none was left for this one.
        is_last: Whether it ends this rank's window.
        seed: For the noise that the loop draws for it.
        update_seed: For the noise that an optimizer draws, which must be equal on all ranks.
    """

    owner: int
    positions: range
    is_filler: bool
    is_last: bool
    seed: int
    update_seed: int


class _Collecting(threading.local):
    actions: list[tuple[Action, Action | None]] | None = None
    hear_turn: Callable[[Turn], None] | None = None


_collecting = _Collecting()


def when_handed_out(action: Action, if_given_up: Action | None = None) -> None:
    """Run `action` once the item that is being produced reaches the user's code.

    Args:
        action: What to do then.
        if_given_up: What to do instead if the loop is declared over before this item.
    """
    if _collecting.actions is None:
        action()
    else:
        _collecting.actions.append((action, if_given_up))


def announce(turn: Turn) -> bool:
    """Give a batch's turn to the `accumulate` that is reading it, and say whether one is."""
    if _collecting.hear_turn:
        _collecting.hear_turn(turn)
    return _collecting.hear_turn is not None


class ReadAhead(NamedTuple):
    """An item or `END`, with what is to be done when it is handed out."""

    item: Any
    actions: list[tuple[Action, Action | None]]

    def hand_out(self) -> Any:
        """The item, which now counts as consumed."""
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


def read_ahead(items: Iterator[Any], hear_turn: Callable[[Turn], None] | None = None) -> ReadAhead:
    """The next item, which does not count as consumed yet. See `announce` for `hear_turn`."""
    actions: list[tuple[Action, Action | None]] = []
    outer = _collecting.actions, _collecting.hear_turn
    _collecting.actions, _collecting.hear_turn = actions, hear_turn or outer[1]
    try:
        return ReadAhead(next(items, END), actions)
    finally:
        _collecting.actions, _collecting.hear_turn = outer
