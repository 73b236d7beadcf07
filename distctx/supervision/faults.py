"""Which errors are worth a restart, and how long to wait before it. This must not load torch."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator

from distctx.errors import CollectiveMismatch, CollectiveTimeout, UsageError

#: The errors that count as passing, unless the user names others.
PASSING = (ConnectionError, TimeoutError)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
#: An attempt that lasts this long has got somewhere, even if it has made no update.
_LONG_ENOUGH = 10.0
_DEVICE_ERROR = re.compile(
    r"\b(CUDA|HIP|XPU|NCCL|cuDNN|cuBLAS|cuFFT|cuSOLVER)\b.* error"
    r"|\bError \[(CUDA|HIP|ZE)\]"  # how Triton's kernels, and so compiled models, report one
    r"|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_",
    re.I,
)
_OUT_OF_MEMORY = re.compile("out of memory|_ALLOC_FAILED")


def with_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Not `__context__`: an error in the code that handles a passing fault is a bug."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def would_come_again(error: BaseException) -> bool:
    """Whether it is one that the same program would meet in any attempt."""
    out_of_memory = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    kinds = (CollectiveMismatch, CollectiveTimeout, UsageError, out_of_memory)
    is_full = is_of_device(error) and bool(_OUT_OF_MEMORY.search(str(error)))
    return isinstance(error, kinds) or is_full


def is_of_device(error: BaseException) -> bool:
    """Whether it is a GPU's, which only a fresh process gets over."""
    return isinstance(error, RuntimeError) and bool(_DEVICE_ERROR.search(str(error)))


class Pauses:
    """The waits before restarts: none, unless faults come straight back, and then ever longer.

    Attributes:
        longest: A bound on the last one, for a rank that has judged each attempt otherwise.
    """

    def __init__(self) -> None:
        self.longest = self._next = 0.0

    def after(self, seconds: float, has_updated: bool) -> float:
        """How long to wait, now that an attempt has failed after so many `seconds`."""
        pause = 0.0 if has_updated or seconds >= _LONG_ENOUGH else self._next
        self._next, self.longest = _doubled(pause), _doubled(self.longest)
        return pause


def _doubled(pause: float) -> float:
    return min(max(2 * pause, _FIRST_PAUSE), _LONGEST_PAUSE)
