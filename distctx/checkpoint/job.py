"""A job's place in a directory's history, as the rank that commits keeps it."""

from __future__ import annotations

import logging
import secrets
import time

import attrs

from distctx.checkpoint.directory import Directory, Known
from distctx.checkpoint.history import Entry, History, Owner, Run
from distctx.checkpoint.manifest import Manifest

logger = logging.getLogger("distctx")


class Job:
    """The saves that are made in one directory between one restore and the next.

    Attributes:
        run: The run that it has resumed or begun, or None before it has done either.
        furthest: The highest step that it knows the run to have reached.
        damaged: The checkpoints that a restore has found not to be whole.
    """

    def __init__(self) -> None:
        self.run: str | None = None
        self.furthest = -1
        self.damaged: set[Entry] = set()
        self._has_restored = False
        #: Set by the first save, which is when a resumed job takes the run over.
        self._owner: Owner | None = None
        self._saves, self._is_superseded = 0, False
        self._known: Known = {}

    def resume(self, history: History, run: str | None) -> None:
        """Note a restore from `run`, or with None one that has found nothing. It writes nothing."""
        if run is None:  # the job before may have ended, or may still be, in its first save
            owners = filter(None, history.unfinished.values())
            run = self.run or max((owner.run for owner in owners), default=None)
        steps = (manifest.step for manifest in history.run(run).commits.values())
        self.run, self.furthest = run, max(steps, default=-1)
        self._has_restored, self._owner = True, None

    def begin(self, directory: Directory, step: int) -> tuple[Entry, bytes]:
        """Clear away what earlier saves have left, and mark a folder. See `Directory.begin`."""
        if self._owner:
            history = directory.history_since(self._known)
            leftovers = [e for e, owner in history.unfinished.items() if owner == self._owner]
        else:
            self._known = {}
            history = directory.history(self._known)
            self._owner = self._join(directory, history)
            leftovers = [e for e, owner in history.unfinished.items() if self._supersedes(owner)]
        for entry in (*leftovers, *history.abandoned):
            directory.clear_away(entry)
        self.furthest = max(self.furthest, step)
        entry, mark = directory.begin(step, self._owner, history.taken)
        self.damaged.discard(entry)
        return entry, mark

    def look_around(self, directory: Directory, keep: int | None) -> Run:
        """The run as it is just before a commit.

        Manifests that pruning may remove are read again, since a later job may have put its own
        checkpoint under such a name. With `keep=None` a step is never gone, so no name comes back.
        """
        assert self._owner
        if keep is not None:
            self._known = {e: m for e, m in self._known.items() if m is None or m.pinned}
        run = directory.history_since(self._known).run(self.run)
        is_superseded = any(each.job > self._owner.job for each in run.commits.values())
        if is_superseded and not self._is_superseded:
            self._is_superseded = True
            logger.warning(
                "another job has resumed the run in %s and has saved, so restore() will choose its "
                "checkpoints, and not those that this job saves from now on. If both are meant to "
                "go on, give each a directory of its own.",
                directory.storage.locate(),
            )
        return run

    def commit(self, directory: Directory, entry: Entry, manifest: Manifest) -> Manifest:
        """Commit a folder as this job's next, and return the manifest as it was written."""
        assert self._owner
        self._saves += 1
        run, job = self._owner
        manifest = attrs.evolve(
            manifest, run=run, job=job, order=self._saves, superseded=self._is_superseded
        )
        directory.commit(entry, manifest)
        self._known[entry] = manifest
        return manifest

    def prune(self, directory: Directory, run: Run, newest: Entry, keep: int | None) -> None:
        """Remove those checkpoints of `run` that the commit of `newest` has made superfluous."""
        assert self._owner
        going = run.prunable(newest, keep, self.damaged)
        directory.prune({e: run.commits[e] for e in going if directory.can_remove(e)}, self._owner)

    def _join(self, directory: Directory, history: History) -> Owner:
        """Take the number after those of the run's other jobs, or begin a run."""
        if self.run is None:
            self.run = f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"
            if history.commits:
                logger.warning(
                    "%s holds another run, and this job has restored nothing, so it begins the "
                    "run %s beside it. A later restore() cannot know which is meant, until you "
                    "remove one with `distctx checkpoints DIR --remove-run ID`.",
                    directory.storage.locate(),
                    self.run,
                )
        owners = [Owner(each.run, each.job) for each in history.commits.values()]
        owners += filter(None, history.unfinished.values())
        last = max((each.job for each in owners if each.run == self.run), default="")
        number = last.partition("-")[0]
        self._saves, self._is_superseded = 0, False
        # The random part tells apart two jobs that resume at the same moment.
        return Owner(self.run, f"{int(number or 0) + 1:08d}-{secrets.token_hex(4)}")

    def _supersedes(self, owner: Owner | None) -> bool:
        """Whether an unfinished folder of `owner` is this job's to clear away at its first save."""
        return self._has_restored and (owner is None or owner.run == self.run)
