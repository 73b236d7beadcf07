"""Running a script once for `distctx check`, away from the user's own files."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import pickle
import re
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from distctx._internal.terminal import flush_output
from distctx.check.recorder import Recorder
from distctx.check.records import Plan, Record
from distctx.supervision import ranks, signals, supervisor, tasks
from distctx.supervision.faults import Verdict
from distctx.supervision.local import threads_for
from distctx.supervision.script import Script
from distctx.timeouts import Timeouts

#: The records of a run's ranks.
Run = tuple[Record, ...]
_WAIT_FOR_OTHERS = 30.0


class CannotTell(Exception):
    """Ends a check that cannot compare anything. The message gives the reason."""


class RunFailed(CannotTell):
    """The script has failed. `records` has what its ranks had reported by then."""

    def __init__(self, text: str, records: Run) -> None:
        super().__init__(text)
        self.records = records


class Runner:
    """Runs one script repeatedly. Ranks are forked, so they need not import torch each time.

    Args:
        script: The script, with an absolute path.
        links: The inputs that are linked into each run's working directory.
        folder: An empty folder, for everything that the runs write.
        guardian: Ends the ranks' children if this process is killed.
        announce: Called with each run's purpose when the run begins.
    """

    def __init__(
        self,
        script: Script,
        links: Sequence[Path],
        folder: Path,
        guardian: signals.Guardian,
        announce: Callable[[str], None],
    ) -> None:
        self._script, self._links, self._folder = script, links, folder.resolve()
        self._guardian, self._announce = guardian, announce
        #: The seconds after which a run counts as stuck. The first run's duration decides this.
        self._patience: float | None = None

    def run(self, purpose: str, plan: Plan, *, resumes: bool = False) -> Run:
        """Run the script once, and return the record of each rank.

        Args:
            purpose: What the user is told about this run.
            plan: How to run the script.
            resumes: Whether to keep the previous run's files. Otherwise the directory is empty.

        Raises:
            RunFailed: The script has failed before it ended or made its updates.
        """
        self._announce(purpose)
        results = Path(tempfile.mkdtemp(prefix="results-", dir=self._folder))
        root = self._folder / "run"
        # The working directory keeps its path below `root`, so that "../data" also stays in there.
        here = root.joinpath(*Path.cwd().parts[1:])
        if not resumes:
            shutil.rmtree(root, ignore_errors=True)
            here.mkdir(parents=True)
            for link in sorted(self._links):
                inside = root.joinpath(*link.parts[1:])
                if not inside.exists():  # it exists already if it is below another link
                    inside.parent.mkdir(parents=True, exist_ok=True)
                    inside.symlink_to(link)
        task = tasks.join(tasks.alone("single", plan.ranks).info, plan.ranks, Timeouts())
        caught = [*signals.not_ignored(), signal.SIGCHLD]
        parent = supervisor.Supervisor(task, ranks.fork, caught, self._guardian, 0, Timeouts())
        try:
            verdict = parent.run()
        except ranks.Forked:
            try:
                self._be_a_rank(plan, root, here, results)
            finally:
                os._exit(1)  # a forked rank must not continue with the parent's checks
        if parent.stop_signal:
            raise SystemExit(128 + parent.stop_signal)
        paths = [results / str(rank) for rank in range(plan.ranks)]
        records = tuple(pickle.loads(path.read_bytes()) for path in paths if path.exists())
        if len(records) < plan.ranks or any(results.glob("failed-*")):
            raise RunFailed(_explain(verdict, results), records)
        self._patience = self._patience or 120 + 30 * max(each.seconds for each in records)
        return records

    def _be_a_rank(self, plan: Plan, root: Path, here: Path, results: Path) -> NoReturn:
        rank, began, pid = int(os.environ["RANK"]), time.monotonic(), os.getpid()
        os.chdir(here)
        os.environ.update(DISTCTX_CHECK="1", PWD=str(here), OMP_NUM_THREADS=threads_for(plan.ranks))
        os.environ.update({"DISTCTX_BACKEND": plan.backend} if plan.backend else {})
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(results / f"output-{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        if self._patience:
            faulthandler.dump_traceback_later(self._patience, exit=True, file=log)

        def report() -> None:
            recorder.record.seconds = time.monotonic() - began
            (results / f"partial-{rank}").write_bytes(pickle.dumps(recorder.record))
            (results / f"partial-{rank}").rename(results / str(rank))
            flush_output()

        def stop() -> NoReturn:
            if plan.is_survey:
                with contextlib.suppress(Exception):  # a dataset may only work in a worker
                    recorder.probe_datasets()
            report()
            deadline = time.monotonic() + _WAIT_FOR_OTHERS
            paths = [results / str(each) for each in range(plan.ranks)]
            while not all(map(Path.exists, paths)) and time.monotonic() < deadline:
                time.sleep(0.005)  # a rank that is still at work would take this exit for a fault
            os._exit(0)

        recorder = Recorder(plan, root, stop)
        status = 1
        try:
            status = self._script.run(lambda: recorder.start(rank))
        finally:
            if os.getpid() == pid and status:
                (results / f"failed-{rank}").touch()
                report()
        if status or os.getpid() != pid:
            os._exit(status)
        recorder.record.is_finished = True
        stop()


def _explain(verdict: Verdict, results: Path) -> str:
    """Say why a run has failed, and suggest `--link` if it has missed a file."""
    text = verdict.text or "a rank has exited without reporting an error"
    if "it raised" not in text:
        output = (results / f"output-{verdict.rank or 0}").read_text(errors="replace").strip()
        text += "".join(f", and its last line was {line!r}" for line in output.splitlines()[-1:])
    if re.search(r"FileNotFoundError|OSError|No such file|not (be )?found|not exist", text):
        text += ". Each run has an empty working directory, so name its inputs with --link"
    return text
