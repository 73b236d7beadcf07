"""The one seam through which `distctx check` watches a script, and bends it a little.

The engine, the loader and checkpoints each tell `current` what they do. In an ordinary job that is
an `Observer`, which changes nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")


class Observer:
    """Hears of one rank's training. Each method that returns something may replace its argument."""

    def prepared(self, engine: Any, steps: Any) -> None:
        """`prepare` has made this `Engine`, which has these `Steps`."""

    def updating(self, steps: Any, has_closure: bool) -> contextlib.AbstractContextManager[Any]:
        """An engine makes an update while the result is entered."""
        return contextlib.nullcontext()

    def window_length(self, length: int) -> int:
        """`accumulate` is about to make windows of this many batches."""
        return length

    def made_loader(self, loader: Any, train: bool) -> None:
        """`ctx.loader` has made this."""

    def limit(self, loader: Any) -> int | None:
        """What the `batches` of this loader's `epochs` may be at most."""
        return None

    def batches(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        """An iteration over a loader is about to yield these."""
        return batches

    def location(self, location: T, is_read: bool = False) -> T | str:
        """A file or folder is about to be written, or else read."""
        return location

    def answer(self, question: str, answer: bool) -> bool:
        """The script has asked whether a save is "due", or whether a stop is "requested"."""
        return answer

    def saving(self, step: int, background: bool) -> bool:
        """A checkpoint is about to be saved, in the `background` or not."""
        return background

    def restored(self, step: int | None) -> None:
        """`restore` is about to return this."""


current = Observer()
