"""`simulate`: running the ranks of a job as threads of one process."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from unittest import mock

from distctx._adapters import loader_private
from distctx._internal import random_state
from distctx._internal.ranks import spread
from distctx.backends.base import Backend
from distctx.context import DistributedContext
from distctx.errors import RankFailure, UsageError
from distctx.health import reports
from distctx.runtime import open_contexts
from distctx.runtime.session import is_clean_exit
from distctx.testing.stand_in import StandInContext, StandInSession, choose_test_backend, new_state
from distctx.testing.turns import ThreadNetwork, Turns
from distctx.timeouts import Timeouts, check_timeouts

# Having torchmetrics sync across simulated ranks.
#
# torchmetrics asks torch whether there is a default process group. Simulated ranks have none, so
# each would silently report its own value, where the real job reports the value of all ranks.


@contextlib.contextmanager
def _syncing_metrics(world_size: int) -> Iterator[None]:
    """Inside this `with` block, a metric on a rank's thread gathers through that rank's context."""
    metric: Any = getattr(sys.modules.get("torchmetrics"), "Metric", None)
    if metric is None:
        yield
        if world_size > 1 and "torchmetrics" in sys.modules:
            raise UsageError(
                "torchmetrics was first imported inside simulate, so its metrics were not synced "
                "across the ranks. Import it earlier, at the top of the test's module."
            )
        return
    plain = metric.sync

    def sync(
        self: Any,
        dist_sync_fn: Any = None,
        process_group: Any = None,
        should_sync: bool = True,
        distributed_available: Any = None,
    ) -> None:
        ctx = DistributedContext.current(None)
        if ctx is not None and ctx.is_distributed and dist_sync_fn is None:
            if (process_group or self.process_group) not in (None, ctx.process_group):
                raise UsageError(
                    "a metric with its own process_group cannot be synced on simulated ranks. Use "
                    "@pytest.mark.ranks(..., processes=True) or distctx.spawn."
                )
            dist_sync_fn, distributed_available = _gather_metric, lambda: True
        plain(self, dist_sync_fn, process_group, should_sync, distributed_available)

    with mock.patch.object(metric, "sync", sync):
        yield


def _gather_metric(tensor: Any, group: Any = None) -> list[Any]:
    return DistributedContext.current().all_gather(tensor, tag="torchmetrics")


# Running distctx's real code on one thread for each rank, over real Gloo connections.


T = TypeVar("T")


def simulate(
    fn: Callable[..., T],
    world_size: int,
    *,
    nodes: int = 1,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    timeouts: Timeouts | None = None,
    backend: Backend | str | None = None,
) -> list[T]:
    """Call `fn(ctx, *args, **kwargs)` on one thread for each rank.

    The threads take turns, so a seeded test gives exactly the same results every time, and a
    deadlock raises `CollectiveMismatch` immediately.

    Args:
        fn: The function that each rank runs. Its first argument is the rank's open context.
        world_size: The number of ranks.
        nodes: How many nodes the ranks pretend to be spread over.
        args: Passed to `fn` after the context.
        kwargs: Passed to `fn` by name.
        timeouts: The context's timeouts. No timeout ever expires on simulated ranks.
        backend: The backend that `ctx.prepare` trains with. A backend that starts process groups in
            its own way, as DeepSpeed does, needs real processes and is refused.

    Returns:
        Each rank's result, in rank order. If any rank fails, the error that came first is raised
        instead.
    """
    __tracebackhide__ = True
    job = _Job(spread(world_size, nodes), check_timeouts(timeouts), choose_test_backend(backend))
    with random_state.preserved(), _syncing_metrics(world_size):
        job.run(lambda ctx: fn(ctx, *args, **(kwargs or {})))
    if job.errors:
        raise job.first_cause()
    return job.results


class _Job:
    """The threads of one `simulate` call, and what each returned or raised."""

    def __init__(self, nodes: list[int], timeouts: Timeouts | None, backend: Backend) -> None:
        self._nodes, self._timeouts, self._backend = nodes, timeouts, backend
        self.turns = Turns(len(nodes))
        self._network = ThreadNetwork(self.turns)
        self.results: list[Any] = [None] * len(nodes)
        self.errors: dict[int, BaseException] = {}

    def run(self, fn: Callable[[DistributedContext], Any]) -> None:
        """Run `fn` on every rank, and wait for all of them."""
        threads = [
            threading.Thread(target=self._rank, args=(rank, fn), name=f"rank {rank}", daemon=True)
            for rank in range(len(self._nodes))
        ]
        for thread in threads:
            thread.start()
        try:
            self.turns.start()
            for thread in threads:
                thread.join()
        except BaseException as error:  # Ctrl-C or a test's timeout: wake the waiting ranks
            self.turns.fail(reports.raised(0, "the test", error))
            raise
        self._network.close()

    def _rank(self, rank: int, fn: Callable[[DistributedContext], Any]) -> None:
        __tracebackhide__ = True
        open_contexts.make_thread_a_rank()
        state = new_state(rank, self._nodes, self._timeouts)
        with self.turns.lifetime(state):
            try:
                session = StandInSession("simulate", state, self._nodes, self._network.connect)
                patches = session.exit_hooks.new_patches()
                loader_private.time_all_loaders(patches, state.progress.stopwatch.load)
                with StandInContext(session, self._backend) as ctx:
                    self.results[rank] = fn(ctx)
            except BaseException as error:
                if not is_clean_exit(error):
                    self.errors[rank] = error
        self._network.destroy_retired(rank)

    def first_cause(self) -> BaseException:
        """The error to raise, with a note of the rank that it came from."""
        failure = self.turns.failure
        rank = failure.rank if isinstance(failure, RankFailure) else None
        if rank not in self.errors:
            own = (r for r, error in sorted(self.errors.items()) if type(error) is type(failure))
            rank = next(own, min(self.errors))
        error = self.errors[rank]
        if "process group has not been initialized" in str(error):
            hint = UsageError(
                "simulated ranks have no default process group, so raw torch.distributed calls "
                "cannot work. Use @pytest.mark.ranks(..., processes=True) or distctx.spawn."
            )
            hint.__cause__ = error
            error = hint
        notes = [*getattr(error, "__notes__", ()), f"raised on rank {rank} of {len(self.results)}"]
        error.__notes__ = notes
        return error
