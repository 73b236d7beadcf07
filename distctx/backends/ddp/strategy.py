"""The strategy over DDP."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from distctx.backends.ddp import adapter
from distctx.backends.ddp.reducer import PassReport, Reducer
from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.collectives.lane import GRADIENT_SYNC
from distctx.errors import UsageError
from distctx.training.model.averaging import (
    average_sparse_gradients,
    sparse_parameters,
)
from distctx.training.model.wrappers import shared_parameters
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
    "static_graph",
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
        **options: Any,
    ) -> None:
        if refused := _REFUSED.keys() & options.keys():
            raise UsageError(_REFUSED[min(refused)])
        self._comm_hook, self._init_sync = comm_hook, init_sync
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
        self._mean_loss: torch.Tensor | None = None
        super().__init__(*args, precision=precision, clip_norm=clip_norm)

    def setup(self) -> None:
        """Also build the reducer, and have it released when the block ends."""
        super().setup()
        self._init_sync = True  # the option is for the start only; `engine.editing` always shares
        self._patches.add(self.release)
        self._build_reducer()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Have a compiled model's graph split at DDP's buckets, as under DDP itself."""
        if self._reducer is None or not torch.is_grad_enabled():
            return super().forward(*args, **kwargs)
        with adapter.compiling_for_ddp(self._reducer.ddp):
            return super().forward(*args, **kwargs)

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """In the window's last backward pass, averaging begins as the gradients arrive."""
        if last and (reducer := self._current_reducer()):
            reducer.begin_last_pass()
        super().backward(loss, last=last)

    @collective
    def share_gradients(self) -> None:
        """Average all that the backward pass has not begun to, and wait for the result."""
        if reducer := self._current_reducer():
            with self._lane.call(GRADIENT_SYNC) as call:
                report = call.exchange(reducer.report(), PassReport.merged)
            with self._lane.syncing(GRADIENT_SYNC):
                self._mean_loss = reducer.finish(report, self.own_loss)
        average_sparse_gradients(self._group, self._sparse)

    def average_loss(self) -> torch.Tensor:
        """It has come with the gradients, but a communication hook may have compressed it."""
        mean, self._mean_loss = self._mean_loss, None
        return super().average_loss() if mean is None or self._comm_hook else mean

    def share_weights(self) -> None:
        """Give every rank the leader's weights, unless `init_sync` has said not to at the start."""
        if self._init_sync:
            super().share_weights()

    def _overwrites_weights(self) -> bool:
        return self._init_sync

    def release(self) -> None:
        """Hold no process group any more."""
        self._reducer = None

    def _current_reducer(self) -> Reducer | None:
        self._group.refuse_in_guard("backward() through a wrapped model")
        if any(p.requires_grad and id(p) not in self._known for p in self._gradients.parameters()):
            self._build_reducer()  # a layer has been unfrozen or added
        return self._reducer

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
            self._reducer = Reducer(dense, options, self._comm_hook)
            self._arrivals.listen(self._reducer.note_arrival)
