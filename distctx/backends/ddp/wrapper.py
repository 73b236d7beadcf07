"""`ctx.wrap_ddp`: a DistributedDataParallel that reports its gradient syncs to the watchdog."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from distctx._adapters import autograd_private, c10d_private, dtensors
from distctx._internal.patches import ExitHooks
from distctx.backends.ddp import adapter
from distctx.collectives.call import Call, collective, eager
from distctx.collectives.group import Group
from distctx.collectives.lane import GRADIENT_SYNC, Lane, after_update
from distctx.collectives.objects import describe_tensors, named_tensors
from distctx.errors import UsageError
from distctx.training.model import replicas
from distctx.training.model.averaging import average_by_hand
from distctx.training.model.batch_norm import sync_over_group
from distctx.training.model.wrappers import hook_outputs, to_device, unwrap
from distctx.training.options import check_trainable


@collective
def wrap(
    group: Group, exit_hooks: ExitHooks, model: nn.Module, compares: bool, options: dict[str, Any]
) -> WatchedDDP:
    """Check the model, move it to the device and wrap it. This implements `ctx.wrap_ddp`."""
    group.check_open("wrap_ddp")
    autograd_private.check()
    adapter.check()
    if not isinstance(model, nn.Module) or isinstance(model, DistributedDataParallel):
        raise UsageError(f"wrap_ddp got {type(model).__name__}. Pass a plain nn.Module, once.")
    check_trainable(model)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UsageError("this model has lazy parameters. Run one batch through it first.")
    if any(map(dtensors.is_dtensor, model.parameters())):
        raise UsageError("wrap_ddp got a model that is sharded already. Give it to ctx.prepare.")
    if "process_group" in options:
        raise UsageError("wrap_ddp takes no process_group. Use ctx.split(...).wrap_ddp instead.")
    model.to(group.device)
    with Call(group, f"wrap_ddp() of {describe_tensors(named_tensors(model))}") as call:
        lane = Lane.agree_on(call)
        process_group = lane.process_group()
    replicas.note_wrapped(unwrap(model), group if compares else None, call.number)
    sync_over_group(group, exit_hooks.new_patches(), model)
    ids = {} if group.device.type == "cpu" else {"device_ids": [group.device]}
    return WatchedDDP(model, lane, exit_hooks, {"process_group": process_group, **ids, **options})


class WatchedDDP(DistributedDataParallel):
    """The model that `ctx.wrap_ddp` returns. It differs from plain DDP in three ways.

    First, it tells the watchdog when it waits for other ranks. A communication hook could do that,
    but DDP takes only one, which is left for the user. Instead, a hook on each output notices when
    the backward pass begins, and queues callbacks before and after DDP's own wait.

    Second, it broadcasts buffers after the backward pass, and not before the next forward pass. A
    forward pass therefore never waits for other ranks, so one rank may evaluate alone.

    Third, it also averages the gradients of parameters that are unfrozen after wrapping.
    """

    #: None in an unpickled copy, which is plain DDP.
    _lane: Lane | None = None
    #: Whether the `with` block has ended, after which the wrapper just calls its module.
    _released = False
    #: Whether torch's `join()` is active, during which the wrapper must behave as plain DDP.
    _joining = False
    #: Whether the last forward pass gave an output that could be hooked.
    _followed = True
    _synced = False
    _rebuild_due = False
    _backward_id = -1
    #: The parameters that were frozen at wrapping, which DDP never averages.
    _frozen: Sequence[nn.Parameter] = ()

    def __init__(
        self, module: nn.Module, lane: Lane, exit_hooks: ExitHooks, options: dict[str, Any]
    ) -> None:
        super().__init__(module, **options)
        self._lane, self._exit_hooks = lane, exit_hooks
        shared = (
            p for name, p in module.named_parameters() if name not in self.parameters_to_ignore
        )
        self._frozen = [parameter for parameter in shared if not parameter.requires_grad]
        exit_hooks.on_any_exit(_release, weakref.ref(self))

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Call the module, and prepare for the backward pass if there can be one."""
        if self._released or (self._lane is not None and not torch.is_grad_enabled()):
            if self.device_ids:
                inputs, kwargs = to_device((inputs, kwargs), self.device)
            return self.module(*inputs, **kwargs)
        if self._rebuild_due:
            self._rebuild()
        if self._frozen and (self._joining or not self._followed):
            self._refuse_unfrozen()
        output = super().forward(*inputs, **kwargs)
        if self._lane is not None and self.require_backward_grad_sync and not self._joining:
            self._follow(output)
        return output

    def will_sync_module_buffers(self) -> bool:
        """Let DDP broadcast the buffers only if this class cannot after the backward pass."""
        as_torch_does = self._lane is None or self._joining or not self._followed
        return as_torch_does and bool(super().will_sync_module_buffers())

    @property
    def join_process_group(self) -> Any:
        """The context's own group, since torch's `Join` needs all its models in one group."""
        return self._lane.group.links.process_group if self._lane else self.process_group

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """Behave as plain DDP during `join()`, since joined ranks shadow only DDP's collectives."""
        self._joining, self._rebuild_due = True, False
        return _NotifyingJoinHook(self, super().join_hook(**kwargs))

    @eager
    def _refuse_unfrozen(self) -> None:
        if self._lane and self._lane.group.size > 1 and any(p.requires_grad for p in self._frozen):
            raise UsageError(
                "a parameter was unfrozen after wrap_ddp, and its gradient cannot be averaged "
                "inside join() or with this model's output. Wrap the model again, or use "
                "ctx.prepare."
            )

    @eager
    def _rebuild(self) -> None:
        assert self._lane
        if not self._lane.group.blocking_guard():
            self._rebuild_due = False
            with self._lane.syncing("the forward pass after a first gradient sync"):
                adapter.rebuild_buckets(self)

    @eager
    def _follow(self, output: Any) -> None:
        self._followed = hook_outputs(output, self._backward_began)

    def _backward_began(self, gradient: torch.Tensor) -> None:
        lane, backward_id = self._lane, autograd_private.backward_id()
        if lane is None or backward_id == self._backward_id:
            return
        self._backward_id = backward_id
        lane.group.check_open("backward()")
        if lane.group.state.guards and autograd_private.accumulates_into(self.module.parameters()):
            lane.group.refuse_in_guard("backward() through a wrapped model")
        before = c10d_private.operations(self.process_group)
        autograd_private.after_backward(functools.partial(self._backward_computed, lane, before))

    def _sent_since(self, before: int | None) -> bool:
        """Return whether the group has started a collective since its count was `before`.

        It has not under `autograd.grad`, for a frozen model, or if a communication hook uses
        another group.
        """
        return before is None or c10d_private.operations(self.process_group) != before

    def _backward_computed(self, lane: Lane, before: int | None) -> None:
        # DDP's own callback, which waits for the other ranks, runs between these two.
        if counted := self._sent_since(before):
            lane.begin_sync(GRADIENT_SYNC)
        autograd_private.after_backward(
            functools.partial(self._backward_done, lane, before, counted)
        )

    def _backward_done(self, lane: Lane, before: int | None, counted: bool) -> None:
        if not counted and not self._sent_since(before):
            self._followed = not adapter.has_comm_hook(self)
            return
        if not counted:  # a static graph's first pass sends only now
            lane.begin_sync(GRADIENT_SYNC)
        try:
            if self.broadcast_buffers and self.modules_buffers:
                named, ignored = self.module.named_buffers(), self.parameters_to_ignore
                if shared := [buffer for name, buffer in named if name not in ignored]:
                    c10d_private.broadcast_coalesced(self.process_group, shared)
        finally:
            lane.end_sync()
        if unfrozen := [parameter for parameter in self._frozen if parameter.requires_grad]:
            average_by_hand(lane.group, self.module, unfrozen, GRADIENT_SYNC)
        if not self._synced:
            self._synced = self._rebuild_due = True
        lane.group.state.progress.announce_update()
        after_update(lane.group)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """Copy the model without communicating, so the leader alone may keep an averaged copy."""
        shared = (self._lane, self._exit_hooks)
        memo.update({id(each): each for each in shared})
        twin: WatchedDDP = adapter.copy_ddp(self, memo)
        twin._synced = twin._rebuild_due = False
        twin._released = twin.reducer is None
        if self._lane is not None and not twin._released:
            self._exit_hooks.on_any_exit(_release, weakref.ref(twin))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = dict(vars(self) if self._released else super().__getstate__())
        return {**state, "_lane": None, "_exit_hooks": None, "_rebuild_due": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        base = nn.Module if state.get("_released") else DistributedDataParallel
        base.__setstate__(self, {**state, "_lane": None, "_exit_hooks": None})


def _release(reference: weakref.ref[WatchedDDP]) -> None:
    """Drop the wrapper's group, threads and hooks as the `with` block ends."""
    if (ddp := reference()) is not None:
        adapter.remove_ddp_hooks(ddp)
        vars(ddp).update(process_group=None, reducer=None, logger=None)
        vars(ddp).update(_released=True, _lane=None, _exit_hooks=None)


class _NotifyingJoinHook(JoinHook):
    """torch's own join hook, which also tells the wrapper when `join()` is over."""

    def __init__(self, ddp: WatchedDDP, hook: JoinHook) -> None:
        self._ddp, self._hook = ddp, hook

    def main_hook(self) -> None:
        """Shadow one step of the ranks that still have batches."""
        self._hook.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        """Finish the join."""
        self._hook.post_hook(is_last_joiner)
        self._ddp._joining = False
        self._ddp._synced = True
