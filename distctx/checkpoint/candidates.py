"""Choosing the checkpoint to read: the newest that is whole, or the one that was asked for."""

from __future__ import annotations

import logging
from collections.abc import Iterator

from distctx._internal import frames
from distctx.checkpoint.directory import Directory, Entry, pin_holders
from distctx.checkpoint.manifest import Damaged, Manifest
from distctx.errors import CheckpointError, UsageError

logger = logging.getLogger("distctx")


def check_step(step: object) -> int:
    """`step` as an int, if it can name a checkpoint."""
    if not hasattr(step, "__index__") or step.__index__() < 0:
        raise UsageError(f"step={step!r} is not a step. Give a whole number from 0.")
    return int(step.__index__())


class Candidates:
    """Offers checkpoints one after another, the best first, until one proves to be whole.

    Args:
        directory: Where they are.
        wanted: A step, the name of a pin, one folder, or None for any.

    Attributes:
        damaged: What was wrong with each that was passed over as damaged.
    """

    def __init__(self, directory: Directory, wanted: int | str | Entry | None) -> None:
        self._directory, self._wanted = directory, wanted
        self.damaged: dict[Entry, str] = {}
        self._with_nan: list[tuple[Entry, Manifest]] = []
        self._candidates = self._in_order()

    def next(self) -> tuple[Entry, Manifest] | None:
        """The next to try, or None if there was none to begin with.

        Raises:
            CheckpointError: There were some, and all are damaged.
        """
        candidate = next(self._candidates, None)
        if candidate is None and self.damaged:
            problems = [f"{entry.name}: {damage}" for entry, damage in self.damaged.items()]
            raise CheckpointError(
                f"no checkpoint is whole ({'; '.join(problems[:5])}). Mend one, or remove them to "
                "start from zero"
            )
        return candidate

    def reject(self, entry: Entry, damage: object) -> None:
        """Note and report that `entry` is damaged."""
        self.damaged[entry] = str(damage)
        logger.warning("the checkpoint %s is damaged: %s.", self._directory.locate(entry), damage)

    def about_nan(self, chosen: Manifest) -> str | None:
        """What to warn of, once `chosen` is known to be whole."""
        if chosen.nan:
            return f"the checkpoint of step {chosen.step} has NaN in {chosen.nan}."
        if self._with_nan:
            _, passed = self._with_nan[0]
            return (
                f"the checkpoint of step {passed.step} has NaN in {passed.nan}, so that of step "
                f"{chosen.step} is used."
            )
        return None

    def _in_order(self) -> Iterator[tuple[Entry, Manifest]]:
        for entry in self._entries():
            try:
                manifest = self._directory.manifest(entry)
            except Damaged as damage:
                self.reject(entry, damage)
                continue
            if manifest.nan:
                self._with_nan.append((entry, manifest))
            else:
                yield entry, manifest
        yield from self._with_nan

    def _entries(self) -> list[Entry]:
        wanted = self._wanted
        if isinstance(wanted, Entry):
            return [wanted]
        every = self._directory.entries()
        if isinstance(wanted, str):
            holders = pin_holders(self._directory.manifests(every))
            if wanted not in holders:
                raise CheckpointError(f"there is no pin {wanted!r}; the pins are {sorted(holders)}")
            return [holders[wanted]]
        entries = [entry for entry in every if wanted in (None, entry.step)]
        if wanted is not None and not entries:
            steps = sorted({entry.step for entry in every})
            raise CheckpointError(f"there is no step {wanted}; the steps there are {steps}")
        return entries


def warn(text: str | None) -> None:
    """Give the warning that `Candidates.about_nan` has returned, if any."""
    if text:
        frames.warn(text, RuntimeWarning)
