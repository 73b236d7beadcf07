"""Having torchmetrics sync across simulated ranks.

It asks torch whether there is a default process group. Threads have none, so each rank would
quietly report its own value, where the real job reports that of all ranks.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from distctx.context import DistributedContext
from distctx.errors import UsageError


@contextlib.contextmanager
def syncing(world_size: int) -> Iterator[None]:
    """While this is entered, a metric on a rank's thread gathers through that rank's context."""
    metric: Any = getattr(sys.modules.get("torchmetrics"), "Metric", None)
    if metric is None:
        yield
        if world_size > 1 and "torchmetrics" in sys.modules:
            raise UsageError(
                "torchmetrics was first imported inside simulate, so its metrics were not synced "
                "across the ranks. Import it before, at the top of the test's module."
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
                raise UsageError("a metric on a group of its own needs processes=True.")
            dist_sync_fn, distributed_available = _gather, lambda: True
        plain(self, dist_sync_fn, process_group, should_sync, distributed_available)

    metric.sync = sync
    try:
        yield
    finally:
        metric.sync = plain


def _gather(tensor: Any, group: Any = None) -> list[Any]:
    return DistributedContext.current().all_gather(tensor, tag="torchmetrics")
