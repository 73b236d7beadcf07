"""The hooks through which `distctx check` observes a script and adjusts its behaviour.

The engine, the loader and checkpoints report what they do to `current`. In an ordinary job that is
a plain `Observer`, which changes nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")


class Observer:
    """Is told about one rank's training. A method's return value replaces what it was given."""

    def prepared(self, engine: Any, steps: Any) -> None:
        """Called when `prepare` has created `engine`, whose training loop `steps` runs."""

    def updating(self, steps: Any, has_closure: bool) -> contextlib.AbstractContextManager[Any]:
        """Return a context manager that is entered around each optimizer update."""
        return contextlib.nullcontext()

    def window_length(self, length: int) -> int:
        """Return how many batches `accumulate` should put in each accumulation window."""
        return length

    def made_loader(self, loader: Any, train: bool) -> None:
        """Called when `ctx.loader` has created a loader."""

    def limit(self, loader: Any) -> int | None:
        """Return an upper limit for the `batches` argument of this loader's `epochs`, if any."""
        return None

    def batches(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        """Return the batches that an iteration over `loader` should yield."""
        return batches

    def location(self, location: T, is_read: bool = False) -> T | str:
        """Return the path to use for a file or folder that is about to be written or read."""
        return location

    def answer(self, question: str, answer: bool) -> bool:
        """Return the answer to `question`: whether a save is "due", or a stop is "requested"."""
        return answer

    def saving(self, step: int, background: bool) -> bool:
        """Called before a checkpoint is saved. Return whether to save it in the background."""
        return background

    def restored(self, step: int | None) -> None:
        """Called with the step that `restore` is about to return."""


current = Observer()
