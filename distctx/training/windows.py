"""Where the engine is in its window, the batches that make up one optimizer update.

The engine sees only `backward` and `step`, and never the user's loop. In a plain loop it counts
steps. Under `accumulate`, each batch that is handed out comes with its *role* in the window.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from distctx.errors import UsageError


class Role(NamedTuple):
    """One batch's part in its window.

    Attributes:
        length: How many batches the window has.
        last: Whether this batch ends it.
        factor: What this batch's loss is multiplied by.
        weightless: Whether every batch of the window has weight 0, on all ranks.
    """

    length: int
    last: bool
    factor: float
    weightless: bool = False


class Windows:
    """Tracks the current window, and drops its gradients if it is never finished.

    Args:
        plain_length: The length of a window outside `accumulate`.
        drop_gradients: Makes the strategy forget what it has gathered.

    Attributes:
        has_gradients: Whether the window has had a backward pass.
        batch_has_gradients: Whether there has been one since the last `step`.
        unapplied: Whether `accumulate` has read batches that no update has used.
    """

    def __init__(self, plain_length: int, drop_gradients: Callable[[], None]) -> None:
        self.has_gradients = False
        self.batch_has_gradients = False
        self.unapplied = False
        self._plain_length, self._plain_position = plain_length, 0
        self._drop_gradients = drop_gradients
        #: Identifies the `accumulate` that handed out the current batch, with the batch's role.
        self._source: object = None
        self._role: Role | None = None
        self._loop_was_left = False
        self._stepped = False
        self._discarded = False
        self._ended_by_optimizer = False

    @property
    def role(self) -> Role:
        """The role of the current batch."""
        if self._role is not None:
            return self._role
        length = self._plain_length
        return Role(length, self._plain_position == length - 1, 1 / length)

    @property
    def in_progress(self) -> bool:
        """Whether a checkpoint now would miss part of a window."""
        return self.has_gradients or (self.unapplied and self._role is not None)

    @property
    def batch_was_used(self) -> bool:
        """Whether the batch that `accumulate` has handed out has had a `backward` or a `step`."""
        return self.batch_has_gradients or self._stepped

    @property
    def was_discarded(self) -> bool:
        """Whether the user has dropped the gradients of the current batch on purpose."""
        return self._discarded

    # Called by `accumulate`

    def is_serving(self, source: object) -> bool:
        """Whether the current window is still that of `source`."""
        return self._source is source

    def begin_window(self) -> None:
        """Forget any unfinished window."""
        self.drop()
        self.unapplied = True

    def begin_batch(self, source: object, role: Role) -> None:
        """Note the batch that `source` is handing out."""
        self._source, self._role = source, role
        self._loop_was_left = self._stepped = self._discarded = self.batch_has_gradients = False

    def note_break(self, source: object) -> None:
        """The loop over `source` was left. Another may yet go on with it, so nothing is dropped."""
        self._loop_was_left |= self.is_serving(source)

    def end(self, source: object, exhausted: bool) -> None:
        """No more batches will come from `source`."""
        if self.is_serving(source):
            self._return_to_plain_loop()
            self.unapplied &= not exhausted

    # Called by the engine

    def settle(self) -> None:
        """The engine is being used again, so a loop that was left is not going on."""
        if self._loop_was_left:
            self._return_to_plain_loop()

    def begin_backward(self) -> Role:
        """The role of the batch whose backward pass is starting."""
        self.settle()
        if self._ended_by_optimizer and self._role is None:
            self.end_step()
        if self._role is not None and self._stepped and self._role.length > 1:
            # The loop was left, but something such as a stored `enumerate` kept that from us.
            if self.has_gradients:
                raise UsageError(
                    "engine.backward() came after engine.step(), with no new batch from "
                    "engine.accumulate() in between. Call step() once a batch. If you have left "
                    "that loop in the middle of a window, call engine.discard() first."
                )
            self._return_to_plain_loop()
        return self.role

    def end_backward(self) -> None:
        """Note that the batch has added its gradients."""
        self.has_gradients = self.batch_has_gradients = True
        self._discarded = False

    def note_update(self) -> None:
        """Note that the window's gradients have been used."""
        self.has_gradients = self.batch_has_gradients = self.unapplied = False

    def note_optimizer_step(self) -> None:
        """In a plain loop that has no `engine.step()`, this is what ends a batch."""
        self._ended_by_optimizer = self._role is None

    def end_step(self) -> None:
        """Note a call of `step`."""
        self._ended_by_optimizer = False
        self.batch_has_gradients, self._stepped = False, True
        if self._role is None:
            self._plain_position = (self._plain_position + 1) % self._plain_length

    def drop(self) -> None:
        """Drop the window's gradients, if it has any."""
        if self.has_gradients:
            self._drop_gradients()
        self.has_gradients = self.batch_has_gradients = False

    def discard(self) -> None:
        """Drop all gradients at the user's wish, whichever backward pass they came from."""
        self._drop_gradients()
        self.has_gradients = self.batch_has_gradients = False
        self._discarded = True

    def restart(self) -> None:
        """Forget the window, as a restored checkpoint has taken its place."""
        self.drop()
        self.unapplied, self._plain_position, self._ended_by_optimizer = False, 0, False

    def _return_to_plain_loop(self) -> None:
        self._source, self._role, self._plain_position = None, None, 0
        self._loop_was_left = self._ended_by_optimizer = False
        self.drop()
