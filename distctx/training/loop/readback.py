"""Reading values from the device without making it wait.

Reading a device tensor stops the host until the device has caught up, and the device then idles
until the host has queued more work. So a check that is not urgent starts a copy now, and looks at
it two updates later, when it has long arrived. The delay is a fixed count, and not "when ready",
so that every rank looks at the same update, and they can then make a collective call together.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from distctx._internal import accelerator

_DELAY = 2


class _Pending(NamedTuple):
    due: int
    copy: torch.Tensor
    arrived: Any
    look: Callable[[torch.Tensor], None]


class Readbacks:
    """The values of one engine that are on their way to the host."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pending: collections.deque[_Pending] = collections.deque()
        self._updates = 0

    def request(self, value: torch.Tensor, look: Callable[[torch.Tensor], None]) -> None:
        """Call `look` with `value` on the CPU: at once if the rank computes there, else later."""
        if self._device.type == "cpu":
            look(value)
            return
        copy = value.to("cpu", non_blocking=True)
        arrived = accelerator.mark_current_work(self._device)
        self._pending.append(_Pending(self._updates + _DELAY, copy, arrived, look))

    def advance(self) -> None:
        """Count an update, and look at the values that are now due."""
        self._updates += 1
        while self._pending and self._pending[0].due <= self._updates:
            self._look_at_oldest()

    def flush(self) -> None:
        """Look at every value now, as no later update may come."""
        while self._pending:
            self._look_at_oldest()

    def _look_at_oldest(self) -> None:
        oldest = self._pending.popleft()
        oldest.arrived.synchronize()
        oldest.look(oldest.copy)
