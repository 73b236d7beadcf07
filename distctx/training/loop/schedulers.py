"""The learning-rate schedulers that an engine steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer

from distctx._internal import frames
from distctx._internal.patches import Patches, call_past, without_intercepts
from distctx.errors import UsageError
from distctx.training.options import check_schedulers


class Schedulers:
    """Steps each scheduler once for each update, and notices a loop that steps it as well.

    Such a call cannot be ignored, as it may mean "once an epoch". Nor can it be refused on the
    spot, as training may be over. So it is noted, and the engine's next batch is refused.

    Args:
        given: Schedulers, or functions that make one from an optimizer.
        optimizers: The engine's. A lone function is called with each, and else each with its own.
        patches: Gives the schedulers back as they were.

    Attributes:
        all: The schedulers.
    """

    def __init__(
        self, given: Sequence[Any], optimizers: Sequence[Optimizer], patches: Patches
    ) -> None:
        if not all(hasattr(each, "step") for each in given):
            given = list(given) * len(optimizers) if len(given) == 1 else given
            if len(given) != len(optimizers):
                raise UsageError(
                    f"prepare got {len(given)} schedulers for {len(optimizers)} optimizers, and "
                    "some are functions. Pass one function, or one for each optimizer."
                )
            given = [
                each if hasattr(each, "step") else each(optimizer)
                for each, optimizer in zip(given, optimizers, strict=True)
            ]
            check_schedulers(given, ())
        self.all = list(given)
        self._training_began = False
        self._extra_step: str | None = None
        for scheduler in self.all:
            if hasattr(type(scheduler), "step") and hasattr(type(scheduler), "state_dict"):
                patches.intercept(scheduler, "step", self._on_step)
                patches.intercept(scheduler, "state_dict", _plain_state)
                patches.keep_out_of_copies(scheduler)

    def refuse_extra_steps(self) -> None:
        """Refuse to train on after an extra step. Before the first batch, steps only skip ahead."""
        self._training_began = True
        if line := self._extra_step:
            raise UsageError(
                f"scheduler.step() was called at {line}, but the engine steps its scheduler at "
                "each update, so the schedule would run too fast. Remove that call, or step the "
                "scheduler yourself and do not give it to prepare."
            )

    def step(self) -> None:
        """Step each of them."""
        for scheduler in self.all:
            call_past(scheduler, "step")  # the intercept may be another engine's

    def forget_extra_steps(self) -> None:
        """Forget the extra steps, which a restored state has undone."""
        self._extra_step = None

    def _on_step(self, scheduler: Any, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._training_began:
            self._extra_step = self._extra_step or frames.user_line()
        return step(*args, **kwargs)


def _plain_state(scheduler: Any, state_dict: Callable[[], Any]) -> Any:
    """A scheduler's state, which is its whole `__dict__`, less the intercepts there."""
    return without_intercepts(state_dict())
