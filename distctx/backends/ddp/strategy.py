"""`DDPStrategy`, which uses torch's DDP only to average gradients, and not in the forward pass.

DDP expects to see the forward pass, and expects each parameter to get exactly one gradient in each
backward pass. Real loops call `model.loss(x)`, leave a head unused, unfreeze layers, and recompute
a layer twice. So here DDP wraps a module that only holds the parameters. Calling that module does
nothing but prepare DDP for a backward pass, and DDP's autograd hooks are removed. We tell DDP that
a parameter is ready when its first gradient arrives, and mark all remaining parameters as ready
once the user's backward pass has ended.

The holder has one extra parameter, which is always among the remaining ones. DDP therefore never
finishes, and never waits for the other ranks, in the middle of the user's backward pass. That
parameter's gradient is set to the rank's loss, so the loss is averaged at no extra cost.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from distctx.backends.ddp import adapter
from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.collectives.lane import GRADIENT_SYNC, Lane
from distctx.errors import UsageError
from distctx.training.model.arrivals import unfrozen
from distctx.training.model.averaging import (
    average_sparse_gradients,
    sparse_parameters,
)
from distctx.training.strategy import Strategy


class _ParameterHolder(nn.Module):
    """The module that DDP wraps. Parameter 0 is the extra one, `last`, and the model's follow."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.last = nn.Parameter(parameters[0].new_zeros((), dtype=torch.float32))
        self.held = nn.ParameterList(parameters)

    def forward(self) -> None:
        """Do nothing. The call only makes DDP prepare for a backward pass."""


class _CallInBackward(torch.autograd.Function):
    """Calls a function within a backward pass, at whose end DDP then waits for its all-reduces."""

    @staticmethod
    def forward(ctx: Any, function: Callable[[], None], anchor: torch.Tensor) -> torch.Tensor:
        """Return a scalar to call `backward` on."""
        ctx.function = function
        return anchor.new_empty(())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        """Call the function."""
        ctx.function()
        return None, None


class BackwardReport(NamedTuple):
    """What the ranks must agree on before the averaging ends.

    Attributes:
        unused: The indices of the parameters that have no gradient.
        has_repeats: Whether a parameter has got several gradients in the last backward pass.
    """

    unused: set[int]
    has_repeats: bool

    def merged(self, other: BackwardReport) -> BackwardReport:
        """Combine the reports of two sets of ranks."""
        return BackwardReport(self.unused & other.unused, self.has_repeats or other.has_repeats)


class Reducer:
    """Averages the gradients of a fixed list of dense parameters. All ranks construct it together.

    The all-reduces overlap with the backward pass from the second sync on. They stop overlapping
    once a backward pass has reached a parameter twice, since that parameter's first gradient would
    be sent too early.

    Args:
        parameters: The parameters. Any of them may be frozen, now or later.
        options: Passed to `DistributedDataParallel`.
        comm_hook: DDP's communication hook, or None.
    """

    def __init__(
        self, parameters: Sequence[nn.Parameter], options: dict[str, Any], comm_hook: Any
    ) -> None:
        self._parameters, self._holder = list(parameters), _ParameterHolder(parameters)
        self._indices = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._kinds = self._present_kinds()
        with unfrozen(parameters):
            self.ddp = adapter.ddp_without_first_sync(self._holder, options)
        adapter.remove_ddp_hooks(self.ddp)
        if comm_hook is not None:
            self.ddp.register_comm_hook(self.ddp.process_group, comm_hook)
        #: The indices of the parameters that have received a gradient, in order of arrival.
        self._arrived: dict[int, None] = {}
        self._has_repeats = self._had_repeats = self._is_overlapping = False
        self._syncs = 0

    def begin_last_pass(self) -> None:
        """Start to average each gradient as it arrives, if that is safe. `finish` must follow."""
        self._refuse_changed_parameters()
        self._arrived, self._has_repeats = {}, False
        if self._syncs and not self._had_repeats:
            self._arm()
            self._is_overlapping = True

    def note_arrival(self, parameter: torch.Tensor) -> None:
        """Note that a gradient has been added to `parameter`."""
        if (index := self._indices.get(id(parameter))) is None:
            return
        if index in self._arrived:
            self._has_repeats = True
            return
        self._arrived[index] = None
        if self._is_overlapping:
            adapter.mark_ready(self.ddp, index + 1)

    def finish(self, lane: Lane, loss: torch.Tensor | None) -> torch.Tensor:
        """Average each gradient over the ranks, and return the average of `loss`. Collective."""
        parameters, carrier, was_overlapping = (
            self._parameters,
            self._holder.last,
            self._is_overlapping,
        )
        if not was_overlapping:
            self._refuse_changed_parameters()
            self._arm()
        own = [parameter.grad for parameter in parameters]
        report = BackwardReport(
            {i for i, each in enumerate(own) if each is None}, self._has_repeats
        )
        unreached = (i for i in reversed(range(len(parameters))) if i not in self._arrived)
        rest = [*(() if was_overlapping else self._arrived), *unreached, -1]
        carrier.grad = None if loss is None else loss.to(carrier.device, copy=True)
        self._is_overlapping = False

        def send_the_rest() -> None:
            """The ranks compare their reports while the last all-reduce is on its way."""
            nonlocal report
            for index in rest:
                adapter.mark_ready(self.ddp, index + 1)
            with lane.call(GRADIENT_SYNC) as call:
                report = call.exchange(report, BackwardReport.merged)
            for parameter in parameters if was_overlapping and report.has_repeats else ():
                parameter.grad = None  # or DDP would overwrite it with a mean that lacks the repeat
            waiting.enter_context(lane.syncing(GRADIENT_SYNC))

        with contextlib.ExitStack() as waiting, torch.enable_grad():
            _CallInBackward.apply(send_the_rest, carrier).backward()
        self._had_repeats |= report.has_repeats
        if was_overlapping and report.has_repeats:
            return self._start_over(own, lane, loss)
        assert carrier.grad is not None
        mean = carrier.grad.clone() if self.ddp.gradient_as_bucket_view else carrier.grad
        carrier.grad, self._arrived, self._has_repeats = None, {}, False
        for index in report.unused:  # with DDP's zeros, weight decay would move it
            parameters[index].grad = None
        self._syncs += 1
        if self._syncs == 1:  # DDP has now seen the order in which gradients arrive
            with lane.syncing(GRADIENT_SYNC):
                adapter.rebuild_buckets(self.ddp)
        return mean

    def _start_over(self, own: list[Any], lane: Lane, loss: torch.Tensor | None) -> torch.Tensor:
        """Average this rank's `own` gradients again, since some were sent too early."""
        if self.ddp.gradient_as_bucket_view:  # so they have been overwritten
            raise UsageError(
                "this backward pass has reached a parameter twice, though earlier ones did not, "
                "and gradient_as_bucket_view=True has lost its first gradient. Call prepare "
                "without that option."
            )
        for parameter, gradient in zip(self._parameters, own, strict=True):
            parameter.grad = gradient
        return self.finish(lane, loss)

    def _arm(self) -> None:
        with torch.enable_grad():
            self.ddp()

    def _present_kinds(self) -> list[tuple[torch.dtype, torch.device]]:
        return [(parameter.dtype, parameter.device) for parameter in self._parameters]

    def _refuse_changed_parameters(self) -> None:
        if self._present_kinds() != self._kinds:
            raise UsageError(
                "the model was moved or cast after prepare, so DDP can no longer average its "
                "gradients. Do that before prepare."
            )


# These options of DDP say how it calls the module or when it reduces. It decides neither here.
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
    """Every rank holds the full model, and gradients are averaged during the backward pass.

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
        shares = broadcast_buffers and options.get("forward_sync_buffers") is not False
        self._options = {k: value for k, value in options.items() if k not in _WITHOUT_EFFECT}
        self._reducer: Reducer | None = None
        #: The parameters whose gradients are sparse, which neither DDP on NCCL nor a bucket takes.
        self._sparse: list[nn.Parameter] = []
        #: The `id` of each parameter that has ever been trainable.
        self._known: set[int] = set()
        self._is_broken = False
        super().__init__(
            *args, precision=precision, clip_norm=clip_norm, dtype=dtype, broadcast_buffers=shares
        )

    def setup(self) -> None:
        """Also build the reducer, and have it released when the `with` block ends."""
        super().setup()
        self._init_sync = True  # `engine.editing` always broadcasts, whatever the option says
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
        try:
            super().backward(loss, last=last)
        except BaseException:
            self._is_broken |= last  # DDP would wait forever for the rest of this pass
            raise

    def note_gradient(self, parameter: torch.Tensor) -> None:
        """Tell the reducer. See `Strategy.note_gradient`."""
        if self._reducer and not self._is_broken:
            self._reducer.note_arrival(parameter)

    @collective
    def share_gradients(self) -> None:
        """Average the gradients that the backward pass has not sent, and wait for them all."""
        if reducer := self._current_reducer():
            mean_loss = reducer.finish(self._lane, self.own_loss)
            self._mean_loss = None if self._comm_hook else mean_loss  # a hook may compress it
        average_sparse_gradients(self._group, self._sparse)

    def share_weights(self) -> None:
        """Give every rank the leader's weights. `init_sync=False` skips this during `prepare`."""
        if self._init_sync:
            super().share_weights()

    def _overwrites_weights(self) -> bool:
        return self._init_sync

    def release(self) -> None:
        """Drop the reducer, and with it the reference to its process group."""
        self._reducer = None

    def _current_reducer(self) -> Reducer | None:
        self._group.refuse_in_guard("backward() through a wrapped model")
        trained = (id(p) for p in self.parameters() if p.requires_grad)
        if self._is_broken or not self._known.issuperset(trained):  # a layer was unfrozen or added
            self._build_reducer()
        return self._reducer

    @collective
    def _build_reducer(self) -> None:
        """Build a reducer over all parameters ever trained, so freezing needs no rebuild."""
        known = {id(p) for p in self.model.parameters() if p.requires_grad or id(p) in self._known}
        named = {
            name: p for name, p in self._replicated(self._named.named()).items() if id(p) in known
        }
        with Call(self._group, f"DDP over {objects.describe_tensors(named)}") as call:
            call.exchange()
            process_group = self._lane.process_group()
        sparse = set(map(id, sparse_parameters(self.model)))
        self._sparse = [p for p in named.values() if id(p) in sparse]
        self.release()
        self._known, self._is_broken = known, False
        if dense := [p for p in named.values() if id(p) not in sparse]:
            options = {**self._options, "process_group": process_group}
            self._reducer = Reducer(dense, options, self._comm_hook)
