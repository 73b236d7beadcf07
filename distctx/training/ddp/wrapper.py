"""DistributedDataParallel that says when it syncs, and whose forward pass never waits."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from distctx._internal import frames, nested, torch_private
from distctx.collectives import syncs
from distctx.collectives.call import Call, collective, eager
from distctx.collectives.group import Group
from distctx.collectives.objects import describe_tensors, named_tensors
from distctx.errors import UsageError
from distctx.training.ddp.batch_norm import stand_in_on_cpu
from distctx.training.models import to_device

_SYNC = "gradient sync"


@collective
def wrap(group: Group, model: nn.Module, options: dict[str, Any]) -> WatchedDDP:
    links = group.open_links("wrap_ddp")
    if not isinstance(model, nn.Module) or isinstance(model, DistributedDataParallel):
        raise UsageError(f"wrap_ddp got {type(model).__name__}. Pass a plain nn.Module, once.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError("this model has nothing to train. Use model.to(ctx.device) instead.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UsageError("this model has lazy parameters. Run one batch through it first.")
    if "process_group" in options:
        raise UsageError("wrap_ddp takes no process_group. Use ctx.split(...).wrap_ddp instead.")
    model.to(group.device)
    with Call(group, f"wrap_ddp() of {describe_tensors(named_tensors(model))}") as call:
        call.exchange()
        lane, process_group = group.new_lane(), links.process_group
        if lane and links.lane_group:
            process_group = links.lane_group(lane)
    stand_in_on_cpu(group, model)
    ids = {} if group.device.type == "cpu" else {"device_ids": [group.device]}
    return WatchedDDP(model, group, lane, {"process_group": process_group, **ids, **options})


def broadcast_buffers(process_group: Any, buffers: Iterable[torch.Tensor]) -> None:
    # Through `.data`, so that a graph which saved a buffer can still run backward.
    if tensors := [buffer.data for buffer in buffers]:
        torch_private.broadcast_coalesced(process_group, tensors)


class WatchedDDP(DistributedDataParallel):
    """Buffers are broadcast after the backward pass, not before the next forward pass.

    The pass is followed by hooks on the outputs, which leaves DDP's communication hook free.
    """

    _group: Group | None = None  # None in an unpickled copy, which is plain DDP
    _released = False
    _joining = False
    _followed = True
    _rebuild_due = False
    _synced = False
    _backward_id = -1

    def __init__(self, module: nn.Module, group: Group, lane: int, options: dict[str, Any]) -> None:
        super().__init__(module, **options)
        self._group, self._lane = group, lane
        group.cleanup.callback(_release, weakref.ref(self))

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self._released or (self._group is not None and not torch.is_grad_enabled()):
            if self.device_ids:
                inputs, kwargs = to_device((inputs, kwargs), self.device)
            return self.module(*inputs, **kwargs)
        if self._rebuild_due:
            self._rebuild()
        output = super().forward(*inputs, **kwargs)
        if self._group is not None and self.require_backward_grad_sync and not self._joining:
            self._follow(output)
        return output

    def will_sync_module_buffers(self) -> bool:
        as_torch_does = self._group is None or self._joining or not self._followed
        return as_torch_does and bool(super().will_sync_module_buffers())

    @property
    def join_process_group(self) -> Any:
        """torch joins several models only if they name the same group."""
        return self._group.transport(on_device=True) if self._group else self.process_group

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """Ranks that have run out shadow torch's own traffic, so there may be no other."""
        self._joining, self._rebuild_due = True, False
        return _Joining(self, super().join_hook(**kwargs))

    @eager
    def _rebuild(self) -> None:
        assert self._group
        if not self._group.blocking_guard():
            self._rebuild_due = False
            with syncs.syncing(
                self._group, self._lane, "the forward pass after a first gradient sync"
            ):
                torch_private.rebuild_buckets(self)

    @eager
    def _follow(self, output: Any) -> None:
        outputs = [output] if type(output) is torch.Tensor else _leaves(output)
        self._followed = False
        for each in outputs:
            if isinstance(each, torch.Tensor) and each.grad_fn is not None:
                each.register_hook(self._backward_began)
                self._followed = True

    def _backward_began(self, gradient: torch.Tensor) -> None:
        group, backward_id = self._group, torch_private.backward_id()
        if group is None or backward_id == self._backward_id:
            return
        self._backward_id = backward_id
        group.open_links("backward()")
        if group.state.guards and torch_private.accumulates_into(self.module.parameters()):
            group.refuse_in_guard("backward() through a wrapped model")
        before = torch_private.operations(self.process_group)
        torch_private.after_backward(functools.partial(self._backward_computed, group, before))

    def _sent_since(self, before: int | None) -> bool:
        """False for `autograd.grad`, a frozen model, or a hook that keeps to another group."""
        return before is None or torch_private.operations(self.process_group) != before

    def _backward_computed(self, group: Group, before: int | None) -> None:
        # DDP's own callback, which waits for the other ranks, runs between these two.
        if counted := self._sent_since(before):
            syncs.begin(group, self._lane, _SYNC, frames.user_line_of(group.state.thread))
        torch_private.after_backward(functools.partial(self._backward_done, group, before, counted))

    def _backward_done(self, group: Group, before: int | None, counted: bool) -> None:
        if not counted and not self._sent_since(before):
            self._followed = not torch_private.has_comm_hook(self)
            return
        if not counted:  # a static graph's first pass sends only now
            syncs.begin(group, self._lane, _SYNC, frames.user_line_of(group.state.thread))
        try:
            if self.broadcast_buffers and self.modules_buffers:
                named, ignored = self.module.named_buffers(), self.parameters_to_ignore
                broadcast_buffers(self.process_group, (b for n, b in named if n not in ignored))
        finally:
            group.state.wait = None
        if not self._synced:
            self._synced = self._rebuild_due = True
        syncs.compare_samplers(group)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """With no communication, so the leader alone may keep an averaged copy."""
        memo[id(self._group)] = self._group
        twin: WatchedDDP = torch_private.copy_ddp(self, memo)
        twin._synced = twin._rebuild_due = False
        twin._released = twin.reducer is None
        if self._group is not None and not twin._released:
            self._group.cleanup.callback(_release, weakref.ref(twin))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = dict(vars(self) if self._released else super().__getstate__())
        return {**state, "_group": None, "_rebuild_due": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        (nn.Module if state.get("_released") else DistributedDataParallel).__setstate__(self, state)


def _leaves(output: Any) -> list[Any]:
    return [leaf for _, leaf in nested.leaves(output)]


def _release(reference: weakref.ref[WatchedDDP]) -> None:
    """After the block the wrapper just calls its module, and holds no group, thread or hook."""
    if (ddp := reference()) is not None:
        torch_private.remove_ddp_hooks(ddp)
        vars(ddp).update(process_group=None, reducer=None, logger=None)
        vars(ddp).update(_released=True, _group=None)


class _Joining(JoinHook):
    def __init__(self, ddp: WatchedDDP, hook: JoinHook) -> None:
        self._ddp, self._hook = ddp, hook

    def main_hook(self) -> None:
        self._hook.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._hook.post_hook(is_last_joiner)
        self._ddp._joining = False
        self._ddp._synced = True
