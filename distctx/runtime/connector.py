"""Creating, aborting and destroying the process groups of a rank that is a real process."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from distctx._adapters import c10d_private
from distctx._internal.threads import call_abandonably
from distctx.backends.base import Backend
from distctx.health.rank.state import RankState
from distctx.health.recovery import ending
from distctx.launch.info import LaunchInfo
from distctx.rendezvous.keys import Key
from distctx.rendezvous.store import PollingStore
from distctx.timeouts import FOREVER, backstop
from distctx.transport.exchange import GlooExchange, Links, new_device

_STILL_DESTROYING = (
    "is still destroying its groups (NCCL waits for any CUDA graph that uses them, so delete "
    "those inside the block)"
)


class Connector:
    """Creates all groups of one session, aborts them after a failure, and destroys them at the end.

    The groups that carry the user's tensors come from the backend. The exchange always runs over
    distctx's own Gloo groups, which are not registered with torch.

    Args:
        state: This rank's state.
        store: The store through which the ranks publish their addresses.
        key: Signs those addresses. It is None in a job of one rank.
        backend: Creates the process groups.
        adopting: Whether the default group existed before the session, and so must outlive it.
    """

    def __init__(
        self, state: RankState, store: dist.Store, key: Key | None, backend: Backend, adopting: bool
    ) -> None:
        self._state, self._backend, self._adopting = state, backend, adopting
        self._plain_store = store
        self._polling_store = PollingStore(store, state.check_while_waiting, key)
        #: All of distctx's own Gloo groups, in one list that the watchdog can copy at any time.
        self._gloos: list[Any] = []
        #: The groups of each set of ranks, by the name that the set was connected under.
        self._own_gloos: dict[str, list[Any]] = collections.defaultdict(list)
        self._own_groups: dict[str, list[dist.ProcessGroup]] = collections.defaultdict(list)
        self._undo = contextlib.ExitStack()

    def new_exchange(self, name: str, members: Sequence[int]) -> GlooExchange:
        """Connect the exchange among `members`, which must all call this together."""
        connect = functools.partial(self._new_gloo, name)
        return GlooExchange(members.index(self._state.rank), len(members), connect)

    def default_group(self, info: LaunchInfo, device: torch.device) -> dist.ProcessGroup:
        """Have the backend create the default process group, or adopt the existing one."""
        timeout = backstop(self._state.timeouts)
        if self._adopting:
            assert dist.group.WORLD
            # At the group's own timeout torch would end the process, so lengthen it until `close`.
            if "nccl" in dist.get_backend_config(dist.group.WORLD):
                nccl = c10d_private.device_backend(dist.group.WORLD)
                self._undo.enter_context(c10d_private.timeout_replaced(nccl, timeout))
            return dist.group.WORLD
        self._undo.callback(c10d_private.forget_failed_start)
        self._undo.callback(self._backend.stop)
        store = dist.PrefixStore("backend", self._store_for(device))
        hook = sys.excepthook
        try:
            return self._backend.start(info, store=store, device=device, timeout=timeout)
        finally:
            sys.excepthook = hook  # torch wraps the hook again at every start

    def new_group(
        self, name: str, members: Sequence[int], device: torch.device, lane: int = 0
    ) -> dist.ProcessGroup:
        """Have the backend create another process group. Only its members call this."""
        make = functools.partial(
            self._backend.new_group,
            members,
            name=f"distctx-{name}-{lane}",
            store=self._store_for(device),
            timeout=backstop(self._state.timeouts),
        )
        if device.type == "cpu":
            group = call_abandonably(make, self._state.check_while_waiting, ending.destroy)
        else:
            group = make()  # NCCL needs the thread whose current device is set
        self._own_groups[name].append(group)
        return group

    def links(
        self,
        name: str,
        members: Sequence[int],
        device: torch.device,
        exchange: GlooExchange,
        group: dist.ProcessGroup,
    ) -> Links:
        """Bundle an exchange and a process group with a way to create more groups on demand."""
        rank, size = members.index(self._state.rank), len(members)
        if c10d_private.gloo_behind(group) is None:
            cpu_group = functools.cache(lambda: self._new_gloo(name, "bulk", rank, size))
            return Links(rank, size, device, exchange, group, cpu_group=cpu_group)
        lane_group = functools.cache(lambda lane: self.new_group(name, members, device, lane))
        return Links(rank, size, device, exchange, group, lane_group=lane_group)

    def disconnect(self, name: str) -> None:
        """Destroy the groups of one set of ranks, with their sockets and threads."""
        for gloo in self._own_gloos.pop(name, ()):
            self._gloos.remove(gloo)
        groups = self._own_groups.pop(name, [])
        with ending.dropping_backends_last():
            while groups:
                ending.destroy(groups.pop())

    def abort(self) -> None:
        """Make every blocked call return. The watchdog calls this after a failure."""
        for gloo in list(self._gloos):
            ending.close_gloo(gloo)
        self._backend.abort()

    def close(self) -> None:
        """Destroy every group, and stop the backend if this session started it."""
        self._own_gloos.clear()
        with (
            ending.limited_to_grace(self._state, _STILL_DESTROYING),
            ending.dropping_meanwhile(self._gloos),
            ending.dropping_backends_last(),
        ):
            for name in reversed(list(self._own_groups)) if self._adopting else ():
                self.disconnect(name)
            self._own_groups.clear()  # stopping the backend destroys them all at once
            self._undo.close()

    def _store_for(self, device: torch.device) -> dist.Store:
        # NCCL's threads use their store until the process ends, when Python may no longer be
        # running. So they cannot have the store that is written in Python.
        return self._polling_store if device.type == "cpu" else self._plain_store

    def _new_gloo(self, prefix: str, name: str, rank: int, size: int) -> Any:
        if self._gloos:  # they all share one device, and so one network thread
            (device,) = c10d_private.gloo_devices(self._gloos[0])
        else:
            device = new_device(os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0])
        store = dist.PrefixStore(f"{prefix}/{name}", self._polling_store)
        make = functools.partial(c10d_private.new_gloo, store, rank, size, device, FOREVER)
        gloo = call_abandonably(make, self._state.check_while_waiting)
        self._gloos.append(gloo)
        self._own_gloos[prefix].append(gloo)
        self._state.failure.check()  # `abort` may have run before this one was listed
        return gloo
