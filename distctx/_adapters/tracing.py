"""Named ranges in the trace of `torch.profiler`."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from torch.autograd import profiler

from distctx._adapters.versions import require

_NOTHING = contextlib.nullcontext()


@functools.cache
def check() -> None:
    """Refuse a torch that lacks what this module needs."""
    require("torch.autograd.profiler:_is_profiler_enabled")


def named_range(what: str) -> contextlib.AbstractContextManager[Any]:
    """Return a profiler range named after the call `what`, or a no-op if no profile is running."""
    if not profiler._is_profiler_enabled:
        return _NOTHING
    return profiler.record_function(f"distctx::{what.partition('(')[0].strip()}")
