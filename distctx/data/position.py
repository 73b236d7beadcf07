"""Where a loader is, and what a checkpoint should say of that.

A *pass* is one iteration over the loader. A *peek* is a pass that takes only its first batch and
does not train on it, as `next(iter(loader))` does; it must not change where a run resumes. In a
*plain* loop, each pass that is more than a peek begins the next epoch. In an *explicit* loop,
`loader.epochs` or `loader.forever` says when the epoch moves.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from distctx._internal import frames
from distctx.data.epochs import Epochs, Pass


@attrs.frozen
class Position:
    """Where the next batch is.

    Attributes:
        epoch: Decides the order.
        batches: Batches of the pass that this rank has consumed.
        samples: Samples consumed by all ranks. Lets a run resume at another world size; 0 with a
            user's sampler.
        passes: Inside `loader.epochs`, how many earlier passes of this epoch ran out.
        peeks: Inside `loader.epochs`, how many peeks came before. None outside it.
        own: What only this rank knows, such as the state of its stream.
    """

    epoch: int = 0
    batches: int = 0
    samples: int = 0
    passes: int = 0
    peeks: int | None = None
    own: dict[str, Any] = attrs.Factory(dict)


@attrs.define(eq=False)
class Reading:
    """How far one pass has come. It counts a batch only when the user's code gets it.

    Attributes:
        start: Where it began.
        samples_a_step: What one batch on every rank adds to `Position.samples`.
        this: The sampler's view of the same pass.
        length: How many batches it will yield, if that is known.
        before: The pass to go back to, if this one turns out to be only a peek.
        undo: What to do besides in that case.
    """

    start: Position
    samples_a_step: int
    this: Pass
    length: int | None = None
    taken: int = 0
    ran_out: bool = False
    is_open: bool = True
    before: Reading | None = None
    undo: Callable[[], None] | None = None
    own: dict[str, Any] = attrs.Factory(lambda self: dict(self.start.own), takes_self=True)

    def take(self) -> None:
        """Count one batch."""
        self.taken += 1

    @property
    def position(self) -> Position:
        """Where the batch after those taken is."""
        start, taken = self.start, self.taken
        samples = start.samples + taken * self.samples_a_step
        return attrs.evolve(
            start, batches=start.batches + taken, samples=samples, own=dict(self.own)
        )


class Tracker:
    """Follows a loader's passes. In a plain loop it goes by `Epochs`, which guesses what counts.

    Attributes:
        restored: Where the next pass begins, if it is of that epoch.
        generation: Goes up whenever the place is set from outside, which ends all that was open.
    """

    def __init__(self, epochs: Epochs) -> None:
        self.restored = Position()
        self.generation = 0
        self._epochs = epochs
        #: The latest pass that was more than a peek, unless it ran out in a plain loop.
        self._latest: Reading | None = None
        #: In this epoch of `loader.epochs`: passes that ran out, and peeks.
        self._passes = self._peeks = 0
        self._saved_after_break = self._warned_of_break = False
        self._unfollowed = 0

    @property
    def is_explicit(self) -> bool:
        """Whether `loader.epochs` or `loader.forever` is saying when the epoch moves."""
        return self._epochs.is_held

    def move_to(self, epoch: int, restored: Position | None = None) -> None:
        """Set the place from outside."""
        self._epochs.set(epoch)
        self.restored = restored or self.restored
        self.generation += 1
        self._latest, self._passes, self._peeks = None, 0, 0
        self._saved_after_break = False

    def position(self) -> Position:
        """Where a run that is saved now should resume."""
        latest, epoch = self._latest, self._epochs.next
        if self.is_explicit:
            if self._passes and not (latest and latest.is_open):
                return Position(epoch + 1, peeks=0)
            return latest.position if latest else attrs.evolve(self.start_of(epoch), peeks=0)
        if latest and epoch in (latest.start.epoch, latest.start.epoch + 1):
            finished = latest.taken == latest.length
            return Position(latest.start.epoch + 1) if finished else latest.position
        return self.start_of(epoch)

    @property
    def consumed(self) -> int:
        """Batches of the current pass that the user has had."""
        latest = self._latest
        if latest and (latest.is_open or self.is_explicit):
            return latest.start.batches + latest.taken
        return self.position().batches

    @property
    def skips_closing_code(self) -> bool:
        """Whether `position` is the next epoch, though a plain loop has not yet left this one."""
        latest = self._latest
        in_last_batch = latest is not None and latest.taken == latest.length and not latest.ran_out
        return in_last_batch and not self.is_explicit and self.position().batches == 0

    def start_of(self, epoch: int) -> Position:
        """Where the first pass of `epoch` begins."""
        return self.restored if self.restored.epoch == epoch else Position(epoch)

    def note_save(self) -> None:
        """A checkpoint has taken `position`."""
        latest = self._latest
        self._saved_after_break = bool(latest and not latest.is_open and self.position().batches)
        if self._unfollowed and latest and latest.is_open and not latest.this.continued:
            frames.warn(
                "the loader is saved in a pass that began while an earlier one was still open at "
                "its first batch, and a resume goes on with that earlier one. If it was only a "
                "peek, write it as next(iter(loader)), with no variable for the iterator."
            )

    def warn_if_saved_after_break(self) -> None:
        """The run is going on to a new epoch, which a run resumed from that save would not."""
        if self._saved_after_break and not self._warned_of_break:
            self._warned_of_break = True
            frames.warn(
                "the loader was saved after its pass had been left early, and is now beginning a "
                "new epoch. A run resumed from that save would first finish the old one. To end "
                "each epoch early, use `for epoch in loader.epochs(n, batches=...)`."
            )
        self._saved_after_break = False

    def begin(self, reading: Reading) -> None:
        """Follow a new pass."""
        if self._latest:
            self._latest.before = None  # else a long run would keep all of its passes
        reading.before, self._latest = self._latest, reading

    # In a plain loop

    def end_plain(self, reading: Reading, generation: int) -> None:
        """End a pass of a plain loop. A peek leaves the place as it was."""
        reading.is_open = False
        counts = self._epochs.counts(reading.this)
        if counts and generation == self.generation:
            self.restored = Position()
        if self._latest is reading and (reading.ran_out or not counts):
            self._latest = None if counts else reading.before

    # Inside `loader.epochs`

    def hold_epoch(self) -> None:
        """Begin to say when the epoch moves, from the place that a checkpoint would have."""
        place = self.position()
        self.move_to(place.epoch, place)
        self._epochs.is_held = True

    def release_epoch(self) -> None:
        """Go back to guessing, with the place kept."""
        place = self.position()
        self._epochs.is_held = False
        self.move_to(place.epoch, place)

    def next_explicit_start(self) -> Position | None:
        """Where a new pass begins, or None if it had run out before the save that was restored."""
        epoch = self._epochs.next
        start = self.start_of(epoch)
        if self._passes < start.passes:
            return None
        if self._passes > start.passes:
            start = Position(epoch, passes=self._passes)
        return attrs.evolve(start, peeks=self._peeks)

    @property
    def is_inside_a_pass(self) -> bool:
        """Whether a new pass would be nested in one that is more than a peek."""
        latest = self._latest
        return bool(latest and latest.is_open and self._epochs.counts(latest.this))

    @property
    def expects_a_peek(self) -> bool:
        """Whether the run that was saved had peeked more often by now than this one has."""
        return self._peeks < (self.start_of(self._epochs.next).peeks or 0)

    def follow_forever(self, reading: Reading) -> None:
        """Inside `loader.forever`, the user has come to this pass."""
        self._epochs.set(reading.start.epoch)
        self._latest, self.restored = reading, Position()

    def end_open_peek(self) -> None:
        """A new pass is beginning, so a peek is over even if a variable still holds it."""
        if self._latest and self._latest.is_open and not self.is_inside_a_pass:
            self.end_explicit(self._latest)

    @contextlib.contextmanager
    def not_following(self) -> Iterator[None]:
        """The body is a pass inside another or in a guard, of which a save says nothing."""
        self._unfollowed += 1
        try:
            yield
        finally:
            self._unfollowed -= 1

    def end_explicit(self, reading: Reading) -> None:
        """End a pass inside `loader.epochs`. A peek is counted, and then undone."""
        reading.is_open = False
        if self._latest is not reading:
            return
        if reading.ran_out:
            self._passes += 1
        elif not self._epochs.counts(reading.this):
            self._latest = reading.before
            self._peeks += 1
            if reading.undo:
                reading.undo()
