"""Choosing the checkpoint to read: a run's last that is whole, or the one that was asked for."""

from __future__ import annotations

from collections.abc import Iterator

from distctx._internal import frames
from distctx._internal.terminal import logger
from distctx.checkpoint.directory import Directory
from distctx.checkpoint.history import Damaged, Entry, History, Manifest, Run
from distctx.errors import CheckpointError, UsageError

#: How often a reader starts over because a live job has pruned what it was reading.
_MOST_STARTS = 20


def check_step(step: object) -> int:
    """`step` as an int, if it can name a checkpoint."""
    if not hasattr(step, "__index__") or step.__index__() < 0:
        raise UsageError(f"step={step!r} is not a step. Give a whole number from 0.")
    return int(step.__index__())


class Candidates:
    """Offers checkpoints one after another, the best first, until one proves to be whole.

    Args:
        directory: Where they are.
        wanted: A step, the name of a pin, or None for the last commit.
        run: The run that is meant, if the caller has one of its own.

    Attributes:
        history: What the directory held when it was last looked at.
        damaged: What was wrong with each that was passed over as damaged.
    """

    def __init__(
        self, directory: Directory, wanted: int | str | None, run: str | None = None
    ) -> None:
        self._directory, self._wanted, self._run = directory, wanted, run
        self.history = History()
        self.damaged: dict[Entry, str] = {}
        self._with_nan: list[tuple[Entry, Manifest]] = []
        self._candidates, self._starts = self._in_order(), 1

    def next(self) -> tuple[Entry, Manifest] | None:
        """The next to try, or None if nothing was ever committed.

        Raises:
            CheckpointError: All are damaged, or several runs have what is wanted.
        """
        candidate = next(self._candidates, None)
        if candidate is None and self.damaged:
            problems = [f"{e.name or 'this folder'}: {text}" for e, text in self.damaged.items()]
            raise CheckpointError(
                f"no checkpoint is whole ({'; '.join(problems[:5])}). Mend one, or remove them to "
                "start from zero"
            )
        return candidate

    def pass_over(self, entry: Entry, error: Exception) -> bool:
        """Whether to go on to the next candidate, now that reading `entry` has raised `error`.

        No error counts if a live job has pruned the checkpoint meanwhile, since it has a newer one.
        """
        if isinstance(error, ConnectionError):
            return False
        now = self._directory.history()
        if now.commits.get(entry) != self.history.commits[entry] and entry not in now.unreadable:
            self._candidates, self._starts = self._in_order(), self._starts + 1
            if self._starts > _MOST_STARTS:
                raise CheckpointError(
                    "a live job prunes its checkpoints faster than they can be read. Give it a "
                    "higher keep=, or read a pinned one"
                )
            return True
        if isinstance(error, Damaged):
            self._reject(entry, error)
        return isinstance(error, Damaged)

    def about_nan(self, chosen: Manifest) -> str | None:
        """What to warn of, once `chosen` is known to be whole."""
        if chosen.nan:
            return f"{describe_nan(chosen.step, chosen.nan)}."
        if self._with_nan:
            _, passed = self._with_nan[0]
            return (
                f"{describe_nan(passed.step, passed.nan)}, so that of step {chosen.step} is used."
            )
        return None

    def _reject(self, entry: Entry, damage: object) -> None:
        if entry not in self.damaged:
            where = self._directory.locate(entry)
            logger.warning("the checkpoint %s is damaged: %s.", where, damage)
        self.damaged[entry] = str(damage)

    def _in_order(self) -> Iterator[tuple[Entry, Manifest]]:
        self.history = history = self._directory.history()
        self._with_nan = []
        # A manifest that cannot be read has no known place in the order, so it may be the last.
        for entry, error in history.unreadable.items():
            if self._wanted in (None, entry.step) and not isinstance(error, Damaged):
                raise error
            if self._wanted in (None, entry.step) or isinstance(self._wanted, str):
                self._reject(entry, error)
        for entry in () if history.commits else history.emptied:
            self._reject(entry, "its files have been removed")
        for entry in self._entries():
            manifest = history.commits[entry]
            self._run = manifest.run
            if manifest.nan:
                self._with_nan.append((entry, manifest))
            elif entry not in self.damaged:
                yield entry, manifest
        yield from self._with_nan

    def _entries(self) -> list[Entry]:
        """Those that are wanted, of the one run that has any."""
        runs, wanted = self.history.runs(), self._wanted
        runs = {self._run: runs[self._run]} if self._run and self._run in runs else runs
        found = {name: entries for name, run in runs.items() if (entries := self._wanted_in(run))}
        if len(found) > 1:
            lasts = {name: entries[0] for name, entries in found.items()}
            listed = ", ".join(f"{name} (in {e.name or '.'})" for name, e in lasts.items())
            raise CheckpointError(
                f"it holds {len(found)} runs, and which is meant cannot be known: {listed}. Remove "
                "the others with `distctx checkpoints DIR --remove-run ID`, or give one "
                "checkpoint's own folder in place of the directory"
            )
        if not found and isinstance(wanted, str):
            pins = sorted({name for run in runs.values() for name in run.pins()})
            raise CheckpointError(f"there is no pin {wanted!r}; the pins are {pins}")
        if not found and wanted is not None and not self.damaged:
            steps = sorted({m.step for run in runs.values() for m in run.commits.values()})
            raise CheckpointError(f"there is no step {wanted}; the steps there are {steps}")
        return next(iter(found.values()), [])

    def _wanted_in(self, run: Run) -> list[Entry]:
        wanted = self._wanted
        if wanted is None:
            last = next(iter(run.commits.values()))
            if news := [entry for entry in run.rivals if not last.knows(run.commits[entry])]:
                logger.warning(
                    "the run in %s has also gone on in another copy or job, up to step %d. Step %d "
                    "is used, and the other checkpoints stay until you remove them.",
                    self._directory.storage.locate(),
                    max(news).step,
                    last.step,
                )
            return run.best_first()
        if isinstance(wanted, str):
            return [entry for name, entry in run.pins().items() if name == wanted]
        entries = [entry for entry, manifest in run.commits.items() if manifest.step == wanted]
        # One that is pinned for good has no other name than its step.
        return sorted(entries, key=lambda entry: not run.commits[entry].pinned)


def describe_nan(step: int, tensor: str | None) -> str:
    """The start of a warning about a manifest's `nan`."""
    return f"the checkpoint of step {step} has NaN in {tensor}, or infinity"


def warn(text: str | None) -> None:
    """Give the warning that `Candidates.about_nan` has returned, if any."""
    if text:
        frames.warn(text, RuntimeWarning)
