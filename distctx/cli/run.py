"""`distctx run`: start a script's ranks, and restart them after a transient fault."""

from __future__ import annotations

import atexit
import contextlib
import os
import signal
from collections.abc import Iterator, Sequence

from distctx._internal.environment import exported
from distctx._internal.ranks import name_ranks
from distctx._internal.terminal import flush_output, logger
from distctx.launch.chain import resolve
from distctx.launch.resolvers.general import unused_allocation
from distctx.supervision import script
from distctx.supervision.local import threads_for, too_few_cores
from distctx.supervision.signals import Guardian, not_ignored
from distctx.timeouts import Timeouts


def run(
    count: int | None,
    max_restarts: int,
    preload: Sequence[str],
    is_module: bool,
    words: Sequence[str],
) -> int:
    """Start the ranks, and return the job's exit status.

    The ranks are forks of this process, so in each of them this function goes on to run the script,
    and returns the script's status.
    """
    target = script.from_command_line(words, is_module, preload)
    status: int | None = None
    # Registered before torch is imported, so it runs after the exit handlers of all libraries.
    atexit.register(lambda: None if status is None else _skip_teardown(status))
    with _as_supervisor():
        status = _supervise(count, max_restarts, preload)
    return target.run() if status is None else status


@contextlib.contextmanager
def _as_supervisor() -> Iterator[None]:
    """Set this process up to supervise children. Forked ranks get the original handlers back."""
    # If stdin, stdout or stderr is closed, fill its place, or a socket would take it.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    before = {signal.SIGCHLD: signal.signal(signal.SIGCHLD, signal.SIG_DFL)}
    if os.getpid() == 1:  # as in a container, where a signal with no handler is ignored
        before[signal.SIGTERM] = signal.signal(signal.SIGTERM, lambda n, _: os._exit(128 + n))
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def _skip_teardown(status: int) -> None:
    """Exit at once, since the supervisor ran no script and unloading torch takes a while."""
    flush_output()
    os._exit(status)


def _supervise(count: int | None, max_restarts: int, preload: Sequence[str]) -> int | None:
    """Return the job's exit status in the supervisor, and None in a newly forked rank."""
    info, timeouts = resolve(), Timeouts()
    with contextlib.closing(Guardian()) as guardian:
        # NumPy reads this as it is imported, which is before the tasks know which cores they share.
        with exported(
            {"OMP_NUM_THREADS": threads_for((count or 1) * (info.local_world_size or 1))}
        ):
            script.import_ahead(preload)
        from distctx.supervision import ranks, supervisor, tasks  # these need torch

        if count is None:
            count = max(script.count_gpus(), 1) if info.launcher == "single" else 1
        if info.launcher == "single" and (hint := unused_allocation(os.environ, count)):
            logger.warning(hint)
        with contextlib.closing(tasks.join(info, count, timeouts)) as task:
            os.environ["OMP_NUM_THREADS"] = threads_for(count * task.sharing)
            if task.info.local_rank == 0 and (hint := too_few_cores(count * task.sharing)):
                logger.warning(hint)
            caught = [*not_ignored(), signal.SIGCHLD]
            parent = supervisor.Supervisor(
                task, ranks.fork, caught, guardian, max_restarts, timeouts
            )
            try:
                verdict = parent.run()
            except ranks.Forked:
                return None
    if verdict.text and (task.is_first or verdict.rank is None):
        if parent.advice and verdict.has_died:
            supervisor.print_status(
                f"rank {verdict.rank} died without a traceback\n{parent.advice}"
            )
        if verdict.rank is not None and (others := set(range(task.world_size)) - {verdict.rank}):
            supervisor.print_status(
                f"{name_ranks(others)} ended too, and any error there is not shown"
            )
        supervisor.print_status(f"the job has failed: {verdict.text}")
    return verdict.status
