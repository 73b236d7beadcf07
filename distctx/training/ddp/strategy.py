"""The strategy over DDP."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from distctx._adapters import autograd_private, ddp_private
from distctx.collectives import objects
from distctx.collectives.call import Call, collective, eager
from distctx.collectives.lane import GRADIENT_SYNC
from distctx.errors import UsageError
from distctx.training.ddp.reducer import Reducer
from distctx.training.model.averaging import (
    average_sparse_gradients,
    sparse_parameters,
    unused_everywhere,
)
from distctx.training.model.wrappers import hook_outputs, shared_parameters
from distctx.training.strategy import Strategy

# DDP's options that only say how to call the module or when to reduce, which it does not do here.
_WITHOUT_EFFECT = (
    "delay_all_reduce_named_params",
    "device_ids",
    "dim",
    "find_unused_parameters",
    "forward_sync_buffers",
    "output_device",
    "param_to_hook_all_reduce",
    "skip_all_reduce_unused_params",
)
_REFUSED = {
    "config": "config= is DeepSpeed's, and the backend is torch, which would ignore it. Set "
    "DISTCTX_BACKEND=deepspeed, or pass it as DeepSpeedBackend(config).",
    "process_group": "prepare takes no process_group. Use ctx.split(...).prepare instead.",
    "mixed_precision": "prepare takes no mixed_precision. Use precision= instead.",
}


class DDPStrategy(Strategy):
    """Every rank holds the whole model, and gradients are averaged during the backward pass.

    Args:
        *args: As for `Strategy`.
        dtype: What to cast the parameters to.
        comm_hook: DDP's communication hook. Its state is the process group.
        broadcast_buffers: Whether every rank gets the leader's buffers at each update.
        init_sync: Whether every rank starts from the leader's weights.
        static_graph: Allows a parameter to get several gradients in one backward pass.
        **options: `Strategy`'s own, and any others of `DistributedDataParallel`.
    """

    def __init__(
        self,
        *args: Any,
        precision: str = "fp32",
        clip_norm: float | None = None,
        dtype: torch.dtype | None = None,
        comm_hook: Any = None,
        broadcast_buffers: bool = True,
        init_sync: bool = True,
        static_graph: bool = False,
        **options: Any,
    ) -> None:
        if refused := _REFUSED.keys() & options.keys():
            raise UsageError(_REFUSED[min(refused)])
        self._comm_hook, self._static_graph, self._init_sync = comm_hook, static_graph, init_sync
        self._dtype = dtype
        self._shares_buffers = (
            broadcast_buffers and options.get("forward_sync_buffers") is not False
        )
        self._options = {k: value for k, value in options.items() if k not in _WITHOUT_EFFECT}
        self._reducer: Reducer | None = None
        #: The parameters whose gradients are sparse, which neither DDP on NCCL nor a bucket takes.
        self._sparse: list[nn.Parameter] = []
        #: The `id` of each parameter that has ever been trainable.
        self._known: set[int] = set()
        self._in_own_backward = False
        self._backward_id = -1
        super().__init__(*args, precision=precision, clip_norm=clip_norm)

    def setup(self) -> None:
        """Also build the reducer, and have it released when the block ends."""
        super().setup()
        self._init_sync = True  # the option is for the start only; `engine.editing` always shares
        self._patches.add(self.release)
        self._build_reducer()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Also hook the outputs, so that a plain `loss.backward()` is shared, as under DDP."""
        if self._reducer is None or not torch.is_grad_enabled():
            return super().forward(*args, **kwargs)
        with ddp_private.compiling_for_ddp(self._reducer.ddp):
            output = super().forward(*args, **kwargs)
        self._follow(output)
        return output

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """The window's last backward pass also averages the gradients."""
        self._in_own_backward = True
        try:
            with self._averaging() if last else contextlib.nullcontext():
                super().backward(loss, last=last)
        finally:
            self._in_own_backward = False
        if self._reducer:
            self._reducer.note_local_backward()

    def share_gradients(self) -> None:
        """Share what the backward pass has not: sparse gradients, and any from a later pass."""
        if self._reducer and self._reducer.has_unshared_gradients:
            with self._averaging():
                pass
        if self._reducer and self._reducer.buckets_are_due:
            with self._lane.syncing("the step after a first gradient sync"):
                self._reducer.rebuild_buckets()
        average_sparse_gradients(self._group, self._sparse)

    def _has_unshared_gradients(self) -> bool:
        return bool(self._reducer and self._reducer.has_unshared_gradients)

    def share_weights(self) -> None:
        """Give every rank the leader's weights, unless `init_sync` has said not to at the start."""
        if self._init_sync:
            super().share_weights()

    def _overwrites_weights(self) -> bool:
        return self._init_sync

    def release(self) -> None:
        """Hold no group or hook any more."""
        if self._reducer is not None:
            self._reducer.close()
        self._reducer = None

    @contextlib.contextmanager
    def _averaging(self) -> Iterator[None]:
        if any(p.requires_grad and id(p) not in self._known for p in self._gradients.parameters()):
            self._build_reducer()  # a layer has been unfrozen or added
        if self._reducer is None:
            yield
            return
        self._lane.group.refuse_in_guard("backward() through a wrapped model")
        # A rank counts as waiting only once its backward pass is over, and until the reducer has
        # finished. Otherwise the watchdog could not tell which rank is the late one.
        with contextlib.ExitStack() as wait, self._reducer.averaging():
            yield
            wait.enter_context(self._lane.syncing(GRADIENT_SYNC))
        # DDP has given each parameter a gradient. With one of zeros, weight decay would move it.
        for index in unused_everywhere(self._lane, GRADIENT_SYNC, self._reducer.unused_here):
            self._reducer.parameters[index].grad = None

    @collective
    def _build_reducer(self) -> None:
        """Build one over all that has ever been trained, so that freezing needs no new one."""
        known = {id(p) for p in self.model.parameters() if p.requires_grad or id(p) in self._known}
        named = {name: p for name, p in shared_parameters(self.model).items() if id(p) in known}
        with Call(self._group, f"DDP over {objects.describe_tensors(named)}") as call:
            call.exchange()
            process_group = self._lane.process_group()
        sparse = set(map(id, sparse_parameters(self.model)))
        self._sparse = [p for p in named.values() if id(p) in sparse]
        self.release()
        self._known = known
        if dense := [p for p in named.values() if id(p) not in sparse]:
            options = {**self._options, "process_group": process_group}
            self._reducer = Reducer(dense, options, self._comm_hook, self._static_graph)

    @eager
    def _follow(self, output: Any) -> None:
        hook_outputs(output, self._backward_began)

    def _backward_began(self, gradient: torch.Tensor) -> None:
        backward_id = autograd_private.backward_id()
        if not self._in_own_backward and backward_id != self._backward_id:
            self._backward_id = backward_id
            if self._reducer and autograd_private.accumulates_into(self._reducer.parameters):
                autograd_private.after_backward(self._share_plain_backward)

    def _share_plain_backward(self) -> None:
        if self._reducer and self._reducer.has_unshared_gradients:
            self.share_gradients()
