"""The session of a rank that is a process of its own."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from types import FrameType

from distctx._adapters import loader_private
from distctx.errors import UsageError
from distctx.health.rank.state import RankState
from distctx.health.recovery import interrupt
from distctx.health.watching.watchdog import Watchdog
from distctx.runtime.connector import Connector
from distctx.runtime.placement import Placement
from distctx.runtime.program_end import ProgramEnd
from distctx.runtime.session import Leave, Session
from distctx.transport.links import Links


class ProcessSession(Session):
    """What `process.enter` builds, once everything that it needs is running."""

    def __init__(
        self,
        state: RankState,
        placement: Placement,
        world_links: Links,
        resources: contextlib.ExitStack,
        connector: Connector,
        watchdog: Watchdog,
    ) -> None:
        super().__init__(state, placement, world_links, resources)
        self.watchdog = watchdog
        self._connector = connector
        patches = self.exit_hooks.new_patches()
        loader_private.time_all_loaders(patches, state.progress.stopwatch.load)
        loader_private.end_workers_together(patches, lambda: state.failure.error is not None)

    def connect(self, name: str, members: Sequence[int]) -> Links:
        """Watch the members first, so that a death among them ends the connecting."""
        self.watchdog.watch(members)
        connector, device = self._connector, self.world.device
        exchange = connector.new_exchange(name, members)
        group = connector.new_group(name, members, device)
        return connector.links(name, members, device, exchange, group)

    def disconnect(self, name: str) -> None:
        """The watchdog keeps its neighbours, of which there are never more than ranks."""
        self._connector.disconnect(name)

    def note_unfinished_exit(self) -> None:
        """Abort, as that rank has: destroying a NCCL group that another has aborted can hang."""
        if self.world.device.type != "cpu":
            self._connector.abort_before_closing()

    def catch_signals(self, numbers: Collection[int], note: Callable[[], None]) -> None:
        """Install a handler for each, which only the main thread may do."""
        if threading.current_thread() is not threading.main_thread():
            raise UsageError("Python gives signals to the main thread. Watch for them there.")

        def handle(number: int, frame: FrameType | None) -> None:
            note()
            if self.state.forked and number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)  # or a pool could not end its workers
                signal.raise_signal(number)

        self.data_defaults.add_warning_signals(numbers)
        for number in numbers:
            self.exit_hooks.hold(interrupt.handling(number, handle))

    def until_program_end(self, leave: Leave) -> AbstractContextManager[object]:
        """Hook the interpreter's exit, and its handling of an uncaught exception."""
        return contextlib.closing(ProgramEnd(leave))
