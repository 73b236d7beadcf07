"""`distctx run`."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import signal
from collections.abc import Sequence

from distctx._internal.environment import exported
from distctx._internal.lines import flush_output
from distctx.errors import UsageError
from distctx.launch.chain import resolve
from distctx.launch.resolvers.general import unused_allocation
from distctx.supervision import script
from distctx.supervision.local import threads_for
from distctx.supervision.script import Script
from distctx.supervision.signals import PASSED_ON, Guardian
from distctx.timeouts import Timeouts


def run(
    count: int | None,
    max_restarts: int,
    preload: Sequence[str],
    is_module: bool,
    words: Sequence[str],
) -> int:
    """Start the ranks, and return the job's exit status. In a rank, return its script's."""
    words = words[1:] if words[:1] == ["--"] else words
    if not words:
        raise UsageError("there is nothing to run. Give a script, or -m and a module.")
    target = Script(words[0], is_module, words[1:])
    target.set_path()
    script.check_preloads(preload)
    status: int | None = None
    # Registered before torch is imported, so it runs after the exit handlers of all libraries.
    atexit.register(lambda: None if status is None else _skip_teardown(status))
    status = _supervise(count, max_restarts, preload)
    return target.run() if status is None else status


def _skip_teardown(status: int) -> None:
    """End the parent now. It has run no script, and unloading torch takes most of a second."""
    flush_output()
    os._exit(status)


def _supervise(count: int | None, max_restarts: int, preload: Sequence[str]) -> int | None:
    """The job's exit status, or None in a rank that has just been forked."""
    info, timeouts = resolve(), Timeouts()
    with contextlib.closing(Guardian()) as guardian:
        # NumPy reads this as it is imported, which is before the tasks know which cores they share.
        with exported(
            {"OMP_NUM_THREADS": threads_for((count or 1) * (info.local_world_size or 1))}
        ):
            script.import_ahead(preload)
        from distctx.supervision import ranks, supervisor, tasks  # these need torch

        if count is None:
            count = max(ranks.count_devices(), 1) if info.launcher == "single" else 1
        if info.launcher == "single" and (hint := unused_allocation(os.environ, count)):
            logging.getLogger("distctx").warning(hint)
        with contextlib.closing(tasks.join(info, count, timeouts)) as task:
            os.environ["OMP_NUM_THREADS"] = threads_for(count * task.sharing)
            # A signal that is ignored, as SIGHUP is under nohup, stays so for the ranks too.
            caught = [n for n in PASSED_ON if signal.getsignal(n) is not signal.SIG_IGN]
            try:
                verdict = supervisor.Supervisor(
                    task, ranks.fork, [*caught, signal.SIGCHLD], guardian, max_restarts, timeouts
                ).run()
            except ranks.Forked:
                return None
    if (verdict.text and task.is_first) or verdict == supervisor.LOST_A_TASK:
        supervisor.say(f"the job has failed: {verdict.text}")
    return verdict.status
