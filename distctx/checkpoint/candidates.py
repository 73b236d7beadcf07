"""Choosing the checkpoint to read: a run's latest intact one, or the one that was asked for."""

from __future__ import annotations

from collections.abc import Iterator

from distctx._internal import frames
from distctx._internal.terminal import logger
from distctx.checkpoint.directory import Directory
from distctx.checkpoint.history import Damaged, Entry, History, Manifest, Run
from distctx.errors import CheckpointError, UsageError

#: How many times a reader may start over because a running job has pruned what it was reading.
_MOST_STARTS = 20


def check_step(step: object) -> int:
    """Return `step` as an int, or raise `UsageError` if it cannot name a checkpoint."""
    if not hasattr(step, "__index__") or step.__index__() < 0:
        raise UsageError(f"step={step!r} is not a step. Pass an integer that is 0 or more.")
    return int(step.__index__())


class Candidates:
    """Offers checkpoints one after another, the best first, until one proves to be intact.

    Args:
        directory: The directory that holds the checkpoints.
        wanted: A step, the name of a pin, or None for the latest commit.
        run: The run to choose from, if the caller already belongs to one.

    Attributes:
        history: What the directory held when it was last listed.
        damaged: For each checkpoint that was skipped as damaged, what was wrong with it.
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
        """The next checkpoint to try, or None if nothing was ever committed.

        Raises:
            CheckpointError: All are damaged, none is what was asked for, or several runs have what
                was asked for.
        """
        candidate = next(self._candidates, None)
        if candidate is None and self.damaged:
            problems = [f"{e.name or 'this folder'}: {text}" for e, text in self.damaged.items()]
            raise CheckpointError(
                f"no checkpoint is intact ({'; '.join(problems[:5])}). Repair one, or remove them "
                "all to start from scratch"
            )
        return candidate

    def should_skip(self, entry: Entry, error: Exception) -> bool:
        """Whether to go on to the next candidate, now that reading `entry` has raised `error`.

        The answer is yes if the checkpoint is damaged. It is also yes if a running job has pruned
        the checkpoint in the meantime, since that job must have committed a newer one.
        """
        if isinstance(error, ConnectionError):
            return False
        now = self._directory.history()
        if now.commits.get(entry) != self.history.commits[entry] and entry not in now.unreadable:
            self._candidates, self._starts = self._in_order(), self._starts + 1
            if self._starts > _MOST_STARTS:
                raise CheckpointError(
                    "a running job prunes its checkpoints faster than they can be read. Give that "
                    "job a higher keep=, or read a pinned checkpoint"
                )
            return True
        if isinstance(error, Damaged):
            self._reject(entry, error)
        return isinstance(error, Damaged)

    def nan_warning(self, chosen: Manifest) -> str | None:
        """The text of any warning about NaN, once `chosen` is known to be intact."""
        if chosen.nan:
            return f"{describe_nan(chosen.step, chosen.nan)}."
        if self._with_nan:
            _, passed = self._with_nan[0]
            return (
                f"{describe_nan(passed.step, passed.nan)}, so step {chosen.step} is used instead."
            )
        return None

    def _reject(self, entry: Entry, damage: object) -> None:
        if entry not in self.damaged:
            where = self._directory.locate(entry)
            logger.warning("the checkpoint %s is damaged: %s.", where, damage)
        self.damaged[entry] = str(damage)

    def _in_order(self) -> Iterator[tuple[Entry, Manifest]]:
        """List the directory, and yield the wanted checkpoints. Those with NaN come last."""
        self.history = history = self._directory.history()
        self._with_nan = []
        # A manifest that cannot be read has no known place in the order, so it may be the latest.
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
        """The wanted checkpoints, best first. They must all belong to one run."""
        runs, wanted = self.history.runs(), self._wanted
        runs = {self._run: runs[self._run]} if self._run and self._run in runs else runs
        found = {name: entries for name, run in runs.items() if (entries := self._wanted_in(run))}
        if len(found) > 1:
            lasts = {name: entries[0] for name, entries in found.items()}
            listed = ", ".join(f"{name} (in {e.name or '.'})" for name, e in lasts.items())
            raise CheckpointError(
                f"the directory holds {len(found)} runs, and it is not clear which one you mean: "
                f"{listed}. Remove the others with `distctx checkpoints DIR --remove-run ID`, or "
                "pass the folder of one checkpoint instead of the directory"
            )
        if not found and isinstance(wanted, str):
            pins = sorted({name for run in runs.values() for name in run.pins()})
            raise CheckpointError(f"there is no pin {wanted!r}; the pins are {pins}")
        if not found and wanted is not None and not self.damaged:
            steps = sorted({m.step for run in runs.values() for m in run.commits.values()})
            raise CheckpointError(f"there is no step {wanted}; the saved steps are {steps}")
        return next(iter(found.values()), [])

    def _wanted_in(self, run: Run) -> list[Entry]:
        wanted = self._wanted
        if wanted is None:
            last = next(iter(run.commits.values()))
            if news := [entry for entry in run.rivals if not last.knows(run.commits[entry])]:
                logger.warning(
                    "the run in %s was also continued in another copy or job, up to step %d. Step "
                    "%d is used, and the other checkpoints stay until you remove them.",
                    self._directory.storage.locate(),
                    max(news).step,
                    last.step,
                )
            return run.best_first()
        if isinstance(wanted, str):
            return [entry for name, entry in run.pins().items() if name == wanted]
        entries = [entry for entry, manifest in run.commits.items() if manifest.step == wanted]
        # A checkpoint with pin=True comes first, because its step is the only way to ask for it.
        return sorted(entries, key=lambda entry: not run.commits[entry].pinned)


def describe_nan(step: int, tensor: str | None) -> str:
    """The start of a warning about the tensor that a manifest names in its `nan` field."""
    return f"the checkpoint of step {step} has NaN in {tensor}, or infinity"


def warn(text: str | None) -> None:
    """Give the warning that `Candidates.nan_warning` has returned, if any."""
    if text:
        frames.warn(text, RuntimeWarning)
