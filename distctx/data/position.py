"""A place in the data, and how far one pass has come from such a place."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import attrs


class Use(enum.Enum):
    """What the user's loop has done with a pass so far. The values are stored in checkpoints."""

    #: It has taken one batch at most, as `next(iter(loader))` does.
    PEEK = "peek"
    #: It has asked for a second batch.
    READ = "read"
    #: It has made an update while the pass was open.
    TRAINED = "trained"


class Role(enum.Enum):
    """What is known of a pass when it begins."""

    #: Nothing. What the loop does with it will tell.
    NEW = enum.auto()
    #: It has begun inside a pass that counts.
    NESTED = enum.auto()
    #: It goes on with the pass in which a checkpoint was saved.
    RESUMED = enum.auto()
    #: The run that was saved peeked here. If this pass turns out to be more, it is the resumed one.
    PEEK_OR_RESUMED = enum.auto()
    #: The run that was saved made it too, before the pass that it saved in, and did not train.
    REPEATED_PEEK = enum.auto()
    REPEATED_READ = enum.auto()
    #: That run had finished training on it, so nothing of it is left.
    DONE = enum.auto()


@attrs.frozen
class Position:
    """Where the next batch is.

    Attributes:
        epoch: Decides the order.
        batches: Batches of the pass that this rank has consumed.
        samples: Samples consumed by all ranks. Lets a run resume at another world size; 0 with a
            user's sampler.
        earlier: Inside `loader.epochs`, the passes of this epoch before this one. None outside it.
        sources: Where this rank's stream, sampler or workers are.
    """

    epoch: int = 0
    batches: int = 0
    samples: int = 0
    earlier: tuple[Use, ...] | None = None
    sources: dict[str, Any] = attrs.Factory(dict)


@attrs.define(eq=False)
class Pass:
    """One iteration over a loader or sampler. It counts a batch only when the user's code gets it.

    Attributes:
        start: Where it began.
        role: See `Role`.
        use: See `Use`.
        samples_a_step: What one batch on every rank adds to `Position.samples`.
        length: How many batches it will yield, if that is known.
        taken: How many it has handed out.
        ran_out: Whether the loop has found its end.
        sources: `Position.sources` after those batches.
        undo: What puts things back, if it turns out to move nothing.
        is_undone: Whether that was done, because another pass began while this was a peek.
        opening: How many passes of `Cursor.opening` came before it.
        expects_a_peek: Whether it is taken for a peek if the resumed pass has no batch left.
    """

    start: Position
    role: Role = Role.NEW
    use: Use = Use.PEEK
    samples_a_step: int = 0
    length: int | None = None
    taken: int = 0
    ran_out: bool = False
    sources: dict[str, Any] = attrs.Factory(lambda self: dict(self.start.sources), takes_self=True)
    undo: list[Callable[[], None]] = attrs.Factory(list)
    is_undone: bool = False
    opening: int = 0
    expects_a_peek: bool = False

    @property
    def position(self) -> Position:
        """Where the batch after those taken is."""
        start, taken = self.start, self.taken
        samples = start.samples + taken * self.samples_a_step
        return attrs.evolve(
            start, batches=start.batches + taken, samples=samples, sources=dict(self.sources)
        )

    def take_back(self) -> None:
        """Put back whatever beginning this pass has changed."""
        self.is_undone = True
        while self.undo:
            self.undo.pop()()
