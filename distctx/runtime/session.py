"""The session: what one rank holds from entering its outermost `with` block to leaving it."""

from __future__ import annotations

import contextlib
import copy
import functools
import operator
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from distctx._adapters import dtensors
from distctx._internal import accelerator, frames
from distctx._internal.patches import ExitHooks
from distctx.checkpoint.background import BackgroundSaves
from distctx.checkpoint.preemption import StopRequest
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Communicator, Group, channel_name
from distctx.collectives.objects import gather_objects, named_barrier
from distctx.data.sampler import DataDefaults
from distctx.errors import DistctxError, UsageError
from distctx.export.collective import export
from distctx.health import reports
from distctx.health.rank.state import RankState
from distctx.health.recovery.interrupt import Interrupt, exposed, shielded
from distctx.runtime import meshes
from distctx.runtime.placement import Placement, RankInfo
from distctx.training.loop.user_calls import Engines
from distctx.training.model.replicas import WrappedAtExit
from distctx.training.strategy import Scope
from distctx.transport.exchange import Links

_ABOUT_DTENSORS = (
    "The parameters and gradients of a sharded model are DTensors, which cannot be mixed with\n"
    "plain tensors. Shard your copy of the model too, with ctx.prepare(copy). Or get the full\n"
    "weights from engine.full_weights(), or inside `with engine.evaluating():`."
)


#: Closes the context. It takes the exception that ended the program, or None.
Leave = Callable[[BaseException | None], None]

_SAME_BLOCKS = (
    f"{reports.SAME_ORDER}\nLeaving a `with` block is such a call. To open a nested context on "
    "the leader alone,\nopen it inside a leader_only function."
)


def wait_until_all_are_connected(call: Call) -> None:
    """Wait for all ranks, at the end of a call that has created groups.

    Otherwise a quick rank would go on to the user's code. If that raised, a rank whose Gloo group
    was still connecting would leak threads that can never be joined.
    """
    call.exchange()


class Session(ABC):
    """Owns a rank's groups, from the start of its outermost `with` block to the end.

    Nested contexts, `ctx.node` and splits all share one session. A subclass defines how ranks
    connect, and how signals and the program's end are handled. There is one for real processes, and
    one for the test doubles.

    Args:
        state: This rank's state.
        placement: This rank's place in the job.
        world_links: This rank's connections to all ranks.
        resources: Releases what has been acquired so far. It is closed when the session ends.

    Attributes:
        world: The group of all ranks.
        exit_hooks: The cleanup that models and signal handlers need at the end.
        data_defaults: The defaults for new samplers and loaders.
        notices: One for each call of `watch_preemption`.
        was_told_to_stop: Whether preemption was requested in an earlier attempt of `distctx.run`.
    """

    def __init__(
        self,
        state: RankState,
        placement: Placement,
        world_links: Links,
        resources: contextlib.ExitStack,
    ) -> None:
        self.state = state
        self.exit_hooks = ExitHooks()
        self.data_defaults = DataDefaults()
        self._saves_in_flight: dict[str, BackgroundSaves] = {}
        self._engines: Engines | None = None
        self._meshes: list[Any] = []
        self.notices: list[StopRequest] = []
        self.was_told_to_stop = False
        self._placement = placement
        self._resources = resources
        everyone = Communicator(range(placement.info.world_size), world_links, state.progress)
        self.world = Group("", everyone, state)
        self._communicators = {everyone.channel: everyone}
        self._groups = weakref.WeakValueDictionary[tuple[str, str], Group]()
        self._groups["", everyone.channel] = self.world
        #: How often each set of ranks has been disconnected, which keeps the store's keys apart.
        self._disconnections: Counter[str] = Counter()
        state.progress.stopwatch.start(placement.device)
        resources.callback(self._disconnect)
        resources.callback(dtensors.clear_caches)
        resources.callback(self.exit_hooks.close)

    @abstractmethod
    def connect(self, name: str, members: Sequence[int]) -> Links:
        """Connect some ranks of the job. All of `members` call this together, with one `name`."""

    @abstractmethod
    def disconnect(self, name: str) -> None:
        """Undo `connect` before the session ends. All members call this together."""

    @abstractmethod
    def catch_signals(self, numbers: Collection[int], note: Callable[[], None]) -> None:
        """Call `note` whenever one of these signals arrives, until the session ends."""

    @abstractmethod
    def until_program_end(self, leave: Leave) -> AbstractContextManager[object]:
        """Return a context manager during which the end of the program calls `leave`."""

    def note_unfinished_exit(self) -> None:  # noqa: B027
        """Handle a rank that failed during the very last exchange. By default, do nothing."""

    def node_of(self, group: Group) -> Group:
        """The members of `group` that are on this rank's node. The first call may connect."""
        nodes = self._placement.nodes
        members = [rank for rank in group.members if nodes[rank] == nodes[self.state.rank]]
        return self._group(group.label.removesuffix("node.") + "node.", members)

    def scope_of(self, group: Group) -> Scope:
        """Return what an engine that trains on `group` needs from this session."""
        self._engines = self._engines or Engines(self.exit_hooks)
        group_of = functools.partial(self._lasting_group, group)
        new_mesh = functools.partial(self.mesh, group)
        ranks_on_node = self._placement.info.local_world_size or 1
        return Scope(
            group, self.exit_hooks, self._engines, group_of, new_mesh, export, ranks_on_node
        )

    def save_in_flight(self, group: Group) -> BackgroundSaves:
        """Return the slot for `group`'s background save, which all its `Checkpoints` share."""
        return self._saves_in_flight.setdefault(
            group.communicator.channel, BackgroundSaves(self.exit_hooks)
        )

    def rank_info(self, group: Group) -> RankInfo:
        """Return this process's ranks and sizes within `group`."""
        info, nodes = self._placement.info, self._placement.nodes
        if group is self.world:  # the launcher's local rank may say which GPU is ours
            local_rank, local_size = info.local_rank or 0, info.local_world_size or 1
        else:
            node = self.node_of(group)
            local_rank, local_size = node.rank, node.size
        groups_nodes = sorted({nodes[rank] for rank in group.members})
        return RankInfo(
            rank=group.rank,
            world_size=group.size,
            local_rank=local_rank,
            local_world_size=local_size,
            node_rank=groups_nodes.index(nodes[self.state.rank]),
            num_nodes=len(groups_nodes),
            device=self._placement.device,
            launch_info=info,
        )

    @collective
    def split(self, parent: Group, color: object, tag: object) -> Group:
        """Return the group of those members of `parent` that pass an equal `color`."""
        if isinstance(color, torch.Tensor) and color.numel() == 1:
            color = color.item()
        dropped = [name for name, each in self._communicators.items() if each.is_dropped]
        gathered = gather_objects(Call(parent, "split()", tag), (color, dropped))
        colors = [each for each, _ in gathered]
        mine = colors[parent.rank]
        if any(getattr(each, "ndim", 0) or each != copy.copy(each) for each in colors):
            raise UsageError(
                f"split got the colours {colors!r:.200}, which cannot be compared between ranks. "
                "Use numbers or strings."
            )
        members = [rank for rank, each in zip(parent.members, colors, strict=True) if each == mine]
        with Call(parent, "split()", tag) as call:
            dropped_on = dict(zip(parent.members, (names for _, names in gathered), strict=True))
            self._disconnect_dropped(dropped_on, spared=members)
            return self._connect_part(call, members)

    @collective
    def subgroup(self, parent: Group, ranks: Any) -> Group:
        """Return the group for a mesh or a process group. Each rank of `parent` passes its own."""
        meshes.need_real_groups(parent, "ctx.subgroup")
        members = meshes.members_of(ranks, self.state.rank)
        with Call(parent, "subgroup()") as call:
            call.exchange(problem=members if isinstance(members, str) else None)
            assert isinstance(members, list)
            chosen = call.exchange({tuple(members)}, set.union)
        if sorted(rank for each in chosen for rank in each) != sorted(parent.members):
            raise UsageError(
                f"subgroup got the groups {sorted(chosen)!r:.200}, which do not divide this "
                "context's ranks without gaps or overlap. Have every rank pass its own group "
                "along the same mesh axis."
            )
        with Call(parent, "subgroup()") as call:
            return self._connect_part(call, members)

    @collective
    def mesh(self, parent: Group, layout: torch.Tensor, names: tuple[str, ...]) -> Any:
        """Build a `DeviceMesh` from a tensor of `parent`'s ranks, on this session's groups."""
        from torch.distributed.device_mesh import DeviceMesh

        meshes.need_real_groups(parent, "a mesh, and so FSDP,")
        here = (layout == self.state.rank).nonzero()[0].tolist()
        process_groups = []
        with Call(parent, f"mesh({dict(zip(names, layout.shape, strict=True))})") as call:
            call.exchange()
            for axis in range(layout.dim()):
                line = self._group("split.", dtensors.line(layout, here, axis))
                line.communicator.pin()
                process_groups.append(line.links.process_group)
            wait_until_all_are_connected(call)
        mesh = DeviceMesh.from_group(
            process_groups, parent.device.type, layout, mesh_dim_names=names
        )
        self.exit_hooks.on_any_exit(dtensors.release_groups_of, mesh)
        self._meshes.append(mesh)
        return mesh

    def mesh_with(self, ranks: Any) -> Any:
        """Return `ranks` if it is a mesh, or else the latest mesh with that group as an axis."""
        if hasattr(ranks, "mesh_dim_names"):
            return ranks
        return next(
            (each for each in reversed(self._meshes) if ranks in each.get_all_groups()), None
        )

    @shielded
    def leave(self, error: BaseException | None, outermost: bool) -> None:
        """End a `with` block. If the job has failed, raise that, unless `error` is the cause.

        Args:
            error: The exception that the body of the block raised, if any.
            outermost: Whether the session ends with this block.
        """
        if self.state.forked:
            return
        try:
            if error is None or is_clean_exit(error):
                error = None
                self._wait_for_everyone(outermost)
            else:
                raise_real_cause(self.state, error)
                _add_advice(error)
                if outermost and isinstance(error, SystemExit):
                    self._finish_saves()
        except BaseException as raised:
            error = raised
            raise
        finally:
            if outermost:
                release_resources(self.state, self._resources, error)

    def _group(self, label: str, members: Sequence[int]) -> Group:
        name = channel_name(members)
        if name not in self._communicators:
            links = self.connect(self._connection_name(name), members)
            self._communicators[name] = Communicator(members, links, self.state.progress)
        return self._groups.setdefault(
            (label, name), Group(label, self._communicators[name], self.state)
        )

    def _connect_part(self, call: Call, members: Sequence[int]) -> Group:
        """Connect `members` and their node's group, as the last step of a split or subgroup."""
        group = self._group("split.", members)
        self.node_of(group)
        wait_until_all_are_connected(call)
        return group

    def _lasting_group(self, own: Group, ranks: Iterable[int]) -> Group:
        """Return `own` if it has exactly these ranks, or else a group that is never freed early."""
        if (members := sorted(ranks)) == sorted(own.members):
            return own
        group = self._group("split.", members)
        group.communicator.pin()
        return group

    def _connection_name(self, channel: str) -> str:
        return f"{channel}.{self._disconnections[channel]}"

    def _disconnect_dropped(self, dropped_on: dict[int, list[str]], spared: list[int]) -> None:
        """Free the splits that all their members have dropped, unless `spared` will reuse one.

        Ranks drop a split at different times, so they can only agree to free it during a later call
        of `split`.
        """
        for name in sorted(dropped_on[self.state.rank]):
            communicator = self._communicators[name]
            everywhere = all(name in dropped_on.get(rank, ()) for rank in communicator.members)
            if everywhere and name != channel_name(spared):
                self._communicators.pop(name).close()
                self.disconnect(self._connection_name(name))
                self._disconnections[name] += 1

    def _wait_for_everyone(self, outermost: bool) -> None:
        if self.world.blocking_guard() and not outermost:
            return
        # Wait for the device now, so that an unmatched NCCL call hangs while the watchdog runs.
        accelerator.synchronize(self.world.device)
        what = "leaving the block" if outermost else "leaving the block (a nested one)"
        with Call(self.world, what, patient=True, advice=_SAME_BLOCKS) as call:
            wrapped = WrappedAtExit(self.world)
            counts = call.exchange(wrapped.counts, operator.add)
        if outermost:
            self._run_collective_hooks()
            wrapped.compare(counts)  # only now, after any background save has ended
            # Gloo drops unread data when it closes, so no rank may leave until all have got here.
            # By then the job is done, and a broken connection no longer matters.
            try:
                self.world.links.exchange.merge_all(0, max)
            except (RuntimeError, DistctxError):
                self.note_unfinished_exit()

    @exposed
    def _run_collective_hooks(self) -> None:
        try:
            self.exit_hooks.run_collective_hooks()
        except (Interrupt, RuntimeError) as error:
            raise_real_cause(self.state, error)
            raise

    @exposed
    def _finish_saves(self) -> None:
        """Wait for saves and for the other ranks, after a `sys.exit` with a non-zero status.

        Scripts exit like that to be requeued, for example. The exit fails the job, and the launcher
        then ends all ranks. So even a rank that writes nothing must stay until the leader's
        `ctx.save` or a background save is done. If the other ranks reach any other collective call,
        the job fails there, with this exit as its cause.
        """
        # These mean that a failure was already reported, or that a quicker rank has left. Neither
        # may replace the exit status.
        with contextlib.suppress(Interrupt, DistctxError):
            for in_flight in self._saves_in_flight.values():
                in_flight.finish()
            named_barrier(self.world, reports.EXITING, patient=True)

    def _disconnect(self) -> None:
        for communicator in self._communicators.values():
            communicator.close()


# Leaving the `with` block because of an exception.


def is_clean_exit(error: BaseException | None) -> bool:
    """Return whether a block that ends with `error` has succeeded, as with `sys.exit(0)`."""
    return error is None or (isinstance(error, SystemExit) and error.code in (0, None))


def raise_real_cause(state: RankState, error: BaseException) -> None:
    """If `error` is only a symptom of the job's failure, raise that failure instead."""
    if isinstance(error, Interrupt) or state.failure.explains(error):
        state.failure.check()


def _add_advice(error: BaseException) -> None:
    """Add advice to torch's error about mixing plain tensors with a sharded model's DTensors."""
    text = error.args[0] if type(error) is RuntimeError and len(error.args) == 1 else ""
    if "mixed torch.Tensor and DTensor" in str(text) and _ABOUT_DTENSORS not in text:
        error.args = (f"{text}\n{_ABOUT_DTENSORS}",)


def release_resources(
    state: RankState, resources: contextlib.ExitStack, error: BaseException | None
) -> None:
    """Close `resources`, after recording any `error` so that the watchdog can report it."""
    state.failure.mark_delivered()
    if error is not None:
        state.failure.blame_self(error)
        _release_frames(error)
    resources.close()


def _release_frames(error: BaseException | None) -> None:
    """Clear the locals of library frames, which hold process groups and so threads and ports."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        trace = error.__traceback__
        while trace:
            if not frames.is_users(trace.tb_frame):
                with contextlib.suppress(RuntimeError):  # still running
                    trace.tb_frame.clear()
                    trace.tb_frame.f_locals  # noqa: B018  (refreshes a cached copy)
            trace = trace.tb_next
        error = error.__context__
