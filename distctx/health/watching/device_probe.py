"""Noticing that a GPU has stopped, without ever making the rank wait for it.

A NCCL call only queues work and returns. If that work never ends, because of a bad link or a late
rank, the host blocks later, at whichever line next reads a value. No stack shows that.

So once a second a thread queues a copy of one byte from the device into pinned host memory. It
lands when everything that was queued before it is done, and the watchdog only looks at that byte.
The usual means is an event after each collective. But that would miss the user's own collectives,
and asking an event from a second thread breaks the capture of a CUDA graph. It can also block in
the driver with the GIL held, which would silence the watchdog just when it is needed.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator

import torch

from distctx._adapters import c10d_private

_INTERVAL = 1.0
_POLL = 0.1


class DeviceProbe:
    """Keeps one probe at a time in the queue of a device's default stream."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        with torch.inference_mode(False):
            self._true = torch.ones(1, dtype=torch.bool, device=device)
            self._landed = torch.ones(1, dtype=torch.bool, device="cpu").pin_memory()
        self._number: int | None = None
        self._stop = threading.Event()

    @property
    def overdue(self) -> int | None:
        """The number of a probe that the device is holding up, or None if it keeps pace."""
        return None if self._landed.item() else self._number

    def marked_group(self) -> tuple[str, str] | None:
        """The name of a process group that torch has marked with an error, and that error.

        We keep torch from ending the process over a NCCL error, so all it does is to mark it.
        """
        for name, backend in c10d_private.device_backends().items():
            if error := c10d_private.error_of(backend):
                return name, error
        return None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Run the thread."""
        thread = threading.Thread(target=self._run, name="distctx-device", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stop.set()
            thread.join(_INTERVAL)  # on a device that has stopped, even queueing may block

    def _run(self) -> None:
        try:
            # Otherwise this thread would open a context on the machine's first GPU.
            torch.get_device_module(self._device).set_device(self._device)
            for number in itertools.count():
                if self._stop.wait(_INTERVAL):
                    return
                self._number = number
                self._landed.fill_(False)
                self._landed.copy_(self._true, non_blocking=True)
                while not (self._landed.item() or self._stop.wait(_POLL)):
                    pass
        except RuntimeError:  # the device has an error, which the rank's next use of it raises
            self._number = None
