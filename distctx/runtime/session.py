"""One rank's share of an open block. Subclasses say how its groups are connected."""

from __future__ import annotations

import contextlib
import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence

import attrs
import torch

from distctx._internal import frames
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group, Links, channel_name
from distctx.collectives.objects import collect
from distctx.errors import DistctxError, UsageError
from distctx.health.interrupt import Interrupt, exposed, shielded
from distctx.health.state import RankState
from distctx.launch.info import LaunchInfo


@attrs.frozen
class Place:
    """A rank's numbers within one context. This is what a copy of the context keeps."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    num_nodes: int
    device: torch.device
    launch_info: LaunchInfo


def is_clean(error: BaseException | None) -> bool:
    return error is None or (isinstance(error, SystemExit) and error.code in (0, None))


class Session(ABC):
    group_type = Group
    #: Complete: nothing in it is None for want of a launcher's word.
    info: LaunchInfo
    device: torch.device
    #: The node of each rank of the job.
    nodes: Sequence[int]
    world: Group

    def __init__(self, state: RankState) -> None:
        self.state = state
        self.resources = contextlib.ExitStack()
        self.links: dict[str, Links] = {}
        self.groups: list[Group] = []

    @abstractmethod
    def connect(self, name: str, members: Sequence[int]) -> Links:
        """All of `members` call this together."""

    def group(self, label: str, members: Sequence[int]) -> Group:
        name = channel_name(members)
        if name not in self.links:
            self.links[name] = self.connect(name, members)
        for group in self.groups:
            if (group.label, group.calls) == (label, name):
                return group
        group = self.group_type(label, members, self.links[name], self.state, self.device)
        self.groups.append(group)
        return group

    def node_of(self, group: Group) -> Group:
        here = self.nodes[self.state.rank]
        members = [rank for rank in group.members if self.nodes[rank] == here]
        return self.group(group.label.removesuffix("node.") + "node.", members)

    def place_in(self, group: Group) -> Place:
        node, nodes = self.node_of(group), sorted({self.nodes[rank] for rank in group.members})
        local = (node.rank, node.size)
        if group is self.world:  # the launcher's local rank may say which GPU is ours
            local = (self.info.local_rank or 0, self.info.local_world_size or 1)
        index = nodes.index(self.nodes[self.state.rank])
        return Place(group.rank, group.size, *local, index, len(nodes), self.device, self.info)

    @collective
    def split(self, parent: Group, color: object, tag: object) -> Group:
        if isinstance(color, torch.Tensor) and color.numel() == 1:
            color = color.item()
        colors = collect(Call(parent, "split()", tag), color)
        mine = colors[parent.rank]
        if any(getattr(each, "ndim", 0) or each != copy.copy(each) for each in colors):
            raise UsageError(f"split got the colours {colors!r:.200}. Use numbers or strings.")
        members = [rank for rank, each in zip(parent.members, colors, strict=True) if each == mine]
        with Call(parent, "split()", tag):
            group = self.group("split.", members)
            self.node_of(group)
        return group

    def passing_exception(self) -> BaseException | None:
        """The exception that a `finally: ctx.close()` runs under."""
        error = sys.exc_info()[1]
        return None if error is self.state.ambient else error

    @shielded
    def leave(self, error: BaseException | None, outermost: bool) -> None:
        """Raises the job's failure, unless `error` is this rank's own."""
        state = self.state
        if state.forked:
            return
        try:
            if is_clean(error):
                self._wait_for_everyone(outermost)
            elif isinstance(error, Interrupt) or (error and state.explains(error)):
                state.check()
        except BaseException as raised:
            error = raised
            raise
        finally:
            if outermost:
                if error and not is_clean(error):
                    state.blame_self(error)
                    _release_frames(error)
                self.close()

    def _wait_for_everyone(self, outermost: bool) -> None:
        if self.state.expected or (self.world.blocking_guard() and not outermost):
            return
        if self.device.type == "cuda":  # an unmatched NCCL call must hang while it is watched
            torch.cuda.synchronize(self.device)
        with Call(self.world, "leaving the block", patient=True) as call:
            call.exchange()
        if outermost:
            self._finish()
            # Gloo drops unread data when it closes, so nobody goes until all are through. By
            # then the job is done, and a broken connection no longer matters.
            with contextlib.suppress(RuntimeError, DistctxError):
                assert self.world.links
                self.world.links.wire.exchange(0, max)

    @exposed
    def _finish(self) -> None:
        try:
            for group in self.groups:
                while group.finishers:
                    group.finishers.pop()()
        except (Interrupt, RuntimeError) as error:
            if isinstance(error, Interrupt) or self.state.explains(error):
                self.state.check()
            raise

    def close(self) -> None:
        self.state.delivered = True
        with self.resources:
            self.resources.callback(self.links.clear)
            for group in self.groups:
                self.resources.callback(setattr, group, "links", None)
                self.resources.callback(group.finishers.clear)
                self.resources.callback(group.cleanup.close)


def _release_frames(error: BaseException | None) -> None:
    """A traceback through torch holds process groups, and with them threads and ports."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        trace = error.__traceback__
        while trace:
            if next(frames.user_frames(trace.tb_frame), None) is not trace.tb_frame:
                with contextlib.suppress(RuntimeError):  # still running
                    trace.tb_frame.clear()
                    trace.tb_frame.f_locals  # noqa: B018  (refreshes a cached copy)
            trace = trace.tb_next
        error = error.__context__
