"""The state machine of an *accumulation window*: the batches that make up one optimizer update.

The engine never sees the user's loop, only its calls: `backward`, `step`, the next batch from
`accumulate`, and torch's own methods such as `optimizer.step()`. What a call means depends on the
calls before it. Separate flags for each such fact soon contradict each other, so there is one
phase, and one table of what each event does in each phase. An event that the table does not expect
is an error that says what to write instead. Nothing here touches a tensor.
"""

from __future__ import annotations

import enum
from typing import NamedTuple

from distctx.errors import UsageError


class Phase(enum.Enum):
    """What has happened to the current batch, and whether its window has gradients."""

    EMPTY = "a batch has begun, and its window has no gradients"
    CARRYING = "a batch has begun, and its window has the gradients of earlier ones"
    BACKWARD = "the batch has had a backward pass"
    ZEROED = "`zero_grad` has dropped the gradients of a window of one batch"
    DISCARDED = "`discard` has dropped the window's gradients"
    PARTLY_STEPPED = "the loop has stepped some of the engine's optimizers"
    UPDATING = "the update is being made"
    UPDATED = "the update is made, and `engine.step` has not said so yet"
    PASSED = "`optimizer.step` has ended a batch in the middle of its window"
    BETWEEN = "`engine.step` has ended a batch, and its window has gradients"
    ENDED = "`engine.step` has ended a batch, and no gradients are left"
    TAKEN = "a loop over `accumulate` has ended at its first batch, before using it"


class Event(enum.Enum):
    """What the user's loop does."""

    NEXT_BATCH = enum.auto()
    BACKWARD = enum.auto()
    ENGINE_STEP = enum.auto()
    #: `optimizer.step()` before the window's last batch.
    EARLY_OPTIMIZER_STEP = enum.auto()
    #: `optimizer.step()` at the last batch, on one of several optimizers.
    PARTIAL_STEP = enum.auto()
    BEGIN_UPDATE = enum.auto()
    END_UPDATE = enum.auto()
    #: The optimizer calls the closure that it was given.
    BEGIN_CLOSURE = enum.auto()
    #: `zero_grad()` in a window of one batch, and in a longer one.
    ZERO_GRAD = enum.auto()
    ZERO_GRAD_IN_WINDOW = enum.auto()
    DISCARD = enum.auto()
    #: A loop over `accumulate` is left at its first batch, before any backward pass.
    CLOSE_UNUSED = enum.auto()
    #: The window is abandoned, because its loop was left or a checkpoint was restored.
    RESET = enum.auto()


_NO_NEW_BATCH = (
    "engine.backward() came after step(), with no new batch from engine.accumulate() in between. "
    "Call step() once per batch. If you have left that loop in the middle of a window, call "
    "engine.discard() first."
)
_ONLY_SOME = (
    "the loop called step() on only some of the engine's optimizers, but an engine updates with "
    "all of them at once. To step them in turn, as in a GAN, call prepare once for each optimizer."
)
_TAKEN = (
    "a loop over engine.accumulate() has ended at its first batch, so it is unclear whether this "
    "batch belongs to that window. Take single batches with next(loop), and not with "
    "next(iter(loop)). If you have left that loop for good, call engine.discard() first."
)
_ZERO_GRAD = (
    "zero_grad() came between engine.backward() and engine.step(), and would drop part of the "
    "window. The engine zeroes gradients itself, so remove the call. To drop the window on "
    "purpose, call engine.discard()."
)

_P = Phase
_OPEN = (_P.EMPTY, _P.CARRYING, _P.BACKWARD, _P.ZEROED, _P.DISCARDED)
_ALL = tuple(Phase)

#: For each event, what each phase leads to: the next phase, or the message of an error.
TRANSITIONS: dict[Event, dict[Phase, Phase | str]] = {
    Event.NEXT_BATCH: {
        **dict.fromkeys((_P.EMPTY, _P.ZEROED, _P.DISCARDED, _P.UPDATED, _P.ENDED), _P.EMPTY),
        **dict.fromkeys((_P.CARRYING, _P.BACKWARD, _P.PASSED, _P.BETWEEN), _P.CARRYING),
        _P.TAKEN: _P.EMPTY,
        _P.PARTLY_STEPPED: _ONLY_SOME,
    },
    Event.BACKWARD: {
        **dict.fromkeys((*_OPEN, _P.UPDATED, _P.ENDED), _P.BACKWARD),
        **dict.fromkeys((_P.PASSED, _P.BETWEEN), _NO_NEW_BATCH),
        _P.PARTLY_STEPPED: _ONLY_SOME,
        _P.TAKEN: _TAKEN,
    },
    Event.ENGINE_STEP: {
        **dict.fromkeys((_P.EMPTY, _P.DISCARDED, _P.UPDATED, _P.ENDED), _P.ENDED),
        **dict.fromkeys((_P.CARRYING, _P.BACKWARD, _P.PASSED, _P.BETWEEN), _P.BETWEEN),
        _P.TAKEN: _TAKEN,
    },
    Event.EARLY_OPTIMIZER_STEP: dict.fromkeys((_P.CARRYING, _P.BACKWARD), _P.PASSED),
    Event.PARTIAL_STEP: dict.fromkeys(
        (_P.BACKWARD, _P.ZEROED, _P.PARTLY_STEPPED), _P.PARTLY_STEPPED
    ),
    Event.BEGIN_UPDATE: {
        **dict.fromkeys((*_OPEN, _P.PARTLY_STEPPED, _P.UPDATED, _P.ENDED), _P.UPDATING),
        _P.TAKEN: _TAKEN,
    },
    Event.END_UPDATE: dict.fromkeys((*_OPEN, _P.UPDATING), _P.UPDATED),
    Event.BEGIN_CLOSURE: {_P.UPDATING: _P.EMPTY},
    Event.ZERO_GRAD: {**{phase: phase for phase in _ALL}, _P.BACKWARD: _P.ZEROED},
    Event.ZERO_GRAD_IN_WINDOW: {**{phase: phase for phase in _ALL}, _P.BACKWARD: _ZERO_GRAD},
    Event.DISCARD: {
        **dict.fromkeys((*_OPEN, _P.PARTLY_STEPPED, _P.TAKEN), _P.DISCARDED),
        **dict.fromkeys((_P.PASSED, _P.BETWEEN, _P.ENDED), _P.ENDED),
        _P.UPDATED: _P.UPDATED,
    },
    Event.CLOSE_UNUSED: {_P.EMPTY: _P.TAKEN},
    Event.RESET: dict.fromkeys(_ALL, _P.EMPTY),
}
#: The phases in which the engine has gradients that no update has used.
WITH_GRADIENTS = frozenset((_P.CARRYING, _P.BACKWARD, _P.PARTLY_STEPPED, _P.PASSED, _P.BETWEEN))
#: The phases in which a call of `step` has ended the batch.
AFTER_STEP = frozenset((_P.UPDATED, _P.PASSED, _P.BETWEEN, _P.ENDED))


def transition(phase: Phase, event: Event) -> Phase:
    """Return the phase after `event`, or raise `UsageError` if `phase` does not allow it."""
    outcome = TRANSITIONS[event].get(phase)
    if isinstance(outcome, Phase):
        return outcome
    what = event.name.lower().replace("_", " ")
    raise UsageError(outcome or f"the engine cannot take a {what} while {phase.value}.")


class BatchRole(NamedTuple):
    """How one batch counts in its accumulation window.

    Attributes:
        length: The number of batches in the window.
        last: Whether this batch is the last of them.
        factor: The number by which this batch's loss is multiplied.
        total_weight: If the batches are weighted, the sum of the window's weights on all ranks.
        update_seed: With a `global_batch_size`, the random seed under which the update runs.
    """

    length: int
    last: bool
    factor: float
    total_weight: float | None = None
    update_seed: int | None = None


class Window:
    """One engine's phase, and the role of its current batch.

    Under `accumulate`, each batch comes with its role. In a *plain* loop, which does not use
    `accumulate`, the role follows from the number of steps so far.

    Args:
        plain_length: The number of batches in a window of a plain loop.

    Attributes:
        phase: See `Phase`.
        source: The token of the `accumulate` that handed out the batch, or None in a plain loop.
        role: The role of the current batch. After a step in a plain loop, that of the next batch.
    """

    def __init__(self, plain_length: int) -> None:
        self.phase = Phase.EMPTY
        self.source: object = None
        self._plain_length, self._plain_position = plain_length, 0
        self.role = self._plain_role()

    @property
    def has_gradients(self) -> bool:
        """Whether the engine has gradients that no update has used."""
        return self.phase in WITH_GRADIENTS

    def take(self, event: Event) -> None:
        """Move to the phase after `event`."""
        self.phase = transition(self.phase, event)

    def begin_batch(self, source: object, role: BatchRole) -> None:
        """Note the batch that `source` is handing out."""
        self.take(Event.NEXT_BATCH)
        self.source, self.role = source, role

    def count_step(self) -> None:
        """In a plain loop, go on to the role of the next batch."""
        if self.source is None:
            self._plain_position = (self._plain_position + 1) % self._plain_length
            self.role = self._plain_role()

    def return_to_plain_loop(self) -> None:
        """Abandon the window, and start a new one of a plain loop."""
        self.take(Event.RESET)
        self.source, self._plain_position = None, 0
        self.role = self._plain_role()

    def _plain_role(self) -> BatchRole:
        length = self._plain_length
        return BatchRole(length, self._plain_position == length - 1, 1 / length)
