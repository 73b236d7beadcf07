"""Joining a job as a real process, as opposed to a simulated or fake rank."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from types import FrameType

import attrs
import torch
import torch.distributed as dist
from torch.torch_version import __version__ as TORCH_VERSION

from distctx._adapters import c10d_private, loader_private
from distctx._internal import accelerator, forks, parent
from distctx._internal.environment import exported
from distctx._internal.terminal import logger
from distctx.backends.base import Backend
from distctx.collectives.call import Call
from distctx.collectives.group import Communicator, Group, channel_name
from distctx.errors import LaunchError, UsageError
from distctx.health.rank.state import RankState
from distctx.health.recovery import ending, interrupt
from distctx.health.watching.watchdog import Watchdog
from distctx.launch.chain import resolve_with
from distctx.launch.info import LaunchInfo
from distctx.launch.resolver import EnvResolver
from distctx.launch.resolvers.general import NCCL_ERROR_HANDLING, set_by_launcher, unused_allocation
from distctx.rendezvous.endpoint import LOOPBACK, at_open_store, find_endpoint, gloo_interface
from distctx.rendezvous.protocol import Rendezvous, join_rendezvous
from distctx.rendezvous.store import Connection
from distctx.runtime import logs, program_end
from distctx.runtime.connector import Connector
from distctx.runtime.placement import Placement, agree_on_placement
from distctx.runtime.session import (
    Leave,
    Session,
    raise_real_cause,
    release_resources,
    wait_until_all_are_connected,
)
from distctx.timeouts import Timeouts
from distctx.transport.exchange import Links


class ProcessSession(Session):
    """The session of a real process. `enter` builds it once the ranks are connected."""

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
        """Connect `members`. The watchdog watches them first, so that a death ends the wait."""
        self.watchdog.watch(members)
        connector, device = self._connector, self.world.device
        exchange = connector.new_exchange(name, members)
        group = connector.new_group(name, members, device)
        return connector.links(name, members, device, exchange, group)

    def disconnect(self, name: str) -> None:
        """Destroy the groups. The watchdog keeps its connections, at most one for each rank."""
        self._connector.disconnect(name)

    def note_unfinished_exit(self) -> None:
        """Abort the groups too, since destroying a NCCL group that a peer has aborted can hang."""
        if self.world.device.type != "cpu":
            with ending.limited_to_grace(self.state, "is still aborting its groups"):
                self._connector.abort()

    def catch_signals(self, numbers: Collection[int], note: Callable[[], None]) -> None:
        """Install a handler for each signal. Python allows that only on the main thread."""
        if threading.current_thread() is not threading.main_thread():
            raise UsageError(
                "watch_preemption was called on a background thread, but Python delivers signals "
                "only to the main thread. Call it on the main thread."
            )

        def handle(number: int, frame: FrameType | None) -> None:
            note()
            if self.state.forked and number == signal.SIGTERM:
                signal.signal(number, signal.SIG_DFL)  # or a pool could not end its workers
                signal.raise_signal(number)

        self.data_defaults.add_warning_signals(numbers)
        for number in numbers:
            self.exit_hooks.hold(interrupt.handling(number, handle))

    def until_program_end(self, leave: Leave) -> AbstractContextManager[object]:
        """Call `leave` when the interpreter exits, or when an exception is not caught."""
        return contextlib.closing(program_end.ProgramEnd(leave))


# Entering the `with` block, step by step.
#
# Each step pushes its own cleanup onto one `ExitStack`. So leaving is the reverse of entering, and
# a failed start releases exactly what it had acquired.


# These are exported in upper case inside the `with` block, so that other libraries find the job.
_EXPORTED = ("rank", "world_size", "local_rank", "local_world_size", "master_addr", "master_port")


def enter(
    resolver: EnvResolver,
    backend: Backend,
    device: torch.device | None,
    timeouts: Timeouts,
    log_dir: str | os.PathLike[str],
) -> ProcessSession:
    """Join the job that `resolver` describes. `device` is the user's choice, if any."""
    c10d_private.check()
    info = _read_launch(resolver)
    state, resources = RankState(info.rank, socket.gethostname(), timeouts), contextlib.ExitStack()
    program_end.remove_report_hook()
    resources.callback(lambda: program_end.install_report_hook() if state.failure.error else None)
    parent.tell("entering")
    try:
        if log_dir:
            resources.enter_context(logs.redirected(log_dir, state))
        return _start(state, resources, info, resolver, backend, device)
    except BaseException as error:
        try:
            raise_real_cause(state, error)
        finally:
            release_resources(state, resources, error)
        raise


def _start(
    state: RankState,
    resources: contextlib.ExitStack,
    info: LaunchInfo,
    resolver: EnvResolver,
    backend: Backend,
    wanted_device: torch.device | None,
) -> ProcessSession:
    adopting, everyone = dist.is_initialized(), range(info.world_size)
    world = channel_name(everyone)
    state.progress.open_channel(world, everyone)
    resources.enter_context(
        forks.in_children_meanwhile(lambda: _detach_forked_child(state, resources))
    )

    # Hold the rendezvous, and then start the watchdog before anything else that could block.
    store: dist.Store
    if info.world_size == 1:
        rendezvous, store, own_ip = None, dist.HashStore(), LOOPBACK
        info = attrs.evolve(info, master_addr=info.master_addr or LOOPBACK)
    else:
        rendezvous, info = _join(info, resolver, adopting, state.timeouts.startup)
        store, own_ip = rendezvous.store, rendezvous.ip
    # Between these two messages, this rank would learn of a failure and leave by itself.
    parent.tell("entered")
    resources.callback(lambda: parent.tell("left", state.progress.updates, not state.failure.error))
    connector = Connector(state, store, rendezvous.key if rendezvous else None, backend, adopting)
    resources.callback(connector.close)
    watchdog = Watchdog(state, rendezvous, world)
    resources.enter_context(watchdog.running(connector.abort, info.launcher == "torchrun"))
    watchdog.watch(everyone)

    # Connect the exchange. It is enough to settle nodes and devices, which the backend needs.
    interface = gloo_interface(own_ip)
    if interface and not os.environ.get("GLOO_SOCKET_IFNAME"):
        resources.enter_context(exported({"GLOO_SOCKET_IFNAME": interface}))
    exchange = connector.new_exchange(world, everyone)
    exchange_only = Links(info.rank, info.world_size, torch.device("cpu"), exchange, None)
    early_world = Group("", Communicator(everyone, exchange_only, state.progress), state)
    # The watchdog remembers the last call that it saw, which may be one of these.
    resources.callback(early_world.communicator.close)
    placement = agree_on_placement(early_world, info, wanted_device)
    device = placement.device
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)
        if rendezvous:
            resources.enter_context(watchdog.watching_device(device))
    if "nccl" in accelerator.transport_for(device.type):
        resources.enter_context(exported(_nccl_settings(info, state.timeouts)))
    variables = {name.upper(): str(getattr(placement.info, name)) for name in _EXPORTED}
    resources.enter_context(exported(variables))

    with Call(early_world, f"entering the block with backend {backend.name!r}") as call:
        call.exchange()
        group = connector.default_group(placement.info, device)
        group.allreduce([torch.zeros(1, device=device)]).wait()  # a bad network shows here
        links = connector.links(world, everyone, device, exchange, group)
        session = ProcessSession(state, placement, links, resources, connector, watchdog)
        session.node_of(session.world)
        wait_until_all_are_connected(call)
    logger.info(_summary(placement, state.host, backend, adopting))
    return session


def _read_launch(resolver: EnvResolver) -> LaunchInfo:
    if dist.is_initialized():
        # The existing process group decides. The launcher's details are used only if they agree.
        rank, size = dist.get_rank(), dist.get_world_size()
        with contextlib.suppress(LaunchError):
            if (info := resolve_with(resolver, os.environ)) and (info.rank, info.world_size) == (
                rank,
                size,
            ):
                return info
        return LaunchInfo("adopted", rank, size)
    info = resolve_with(resolver, os.environ)
    if info is None:
        raise LaunchError(
            f"the {resolver.name!r} resolver does not recognise this environment. Start the job "
            "with that launcher, or use DistributedContext.auto()."
        )
    if info.launcher == "single" and (hint := unused_allocation(os.environ)):
        logger.warning(hint)
    return info


def _join(
    info: LaunchInfo, resolver: EnvResolver, adopting: bool, limit: float
) -> tuple[Rendezvous, LaunchInfo]:
    """Join the rendezvous. Also return `info` with the address at which it really took place."""
    if adopting:
        endpoint = at_open_store(info)
        connection = Connection(c10d_private.default_store(), endpoint.host)
        return join_rendezvous(info, endpoint, limit, connection), info
    endpoint = find_endpoint(info, os.environ, limit, resolver)
    rendezvous = join_rendezvous(info, endpoint, limit, None)
    if port := rendezvous.connection.port:
        info = attrs.evolve(info, master_addr=endpoint.host, master_port=port)
    return rendezvous, info


def _nccl_settings(info: LaunchInfo, timeouts: Timeouts) -> dict[str, str]:
    """Return the variables that torch's NCCL groups need, except those that the user has set."""
    # Otherwise torch's watchdog would race ours, and end the process before ours names the cause.
    settings = {NCCL_ERROR_HANDLING: "0", "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0"}
    # After an error, torch's watchdog sleeps four times this long, which delays destroying a group.
    pause = min(timeouts.grace / 8, 15.0)
    settings["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = str(round(1000 * pause))
    # Older torch makes a group with a bound device non-blocking, which can hang.
    if TORCH_VERSION < "2.7.1":
        settings["TORCH_NCCL_USE_COMM_NONBLOCKING"] = "0"
    users = {name for name in settings if os.environ.get(name)} - set_by_launcher(info, os.environ)
    return {name: value for name, value in settings.items() if name not in users}


def _detach_forked_child(state: RankState, resources: contextlib.ExitStack) -> None:
    """Keep a forked child from using or closing the connections of its parent."""
    state.mark_forked()
    forks.abandon(resources, *c10d_private.all_groups())


def _summary(placement: Placement, host: str, backend: Backend, adopting: bool) -> str:
    info, transport = placement.info, dist.get_backend() if dist.is_initialized() else "its own"
    if "nccl" in transport:
        transport += f" {accelerator.nccl_version()}"
    return (
        f"rank {info.rank} of {info.world_size} on {host}, {placement.device}: launcher "
        f"{info.launcher}, backend {backend.name} ({transport}), node {info.node_rank} "
        f"of {info.num_nodes}{', adopted the existing process group' if adopting else ''}"
    )
