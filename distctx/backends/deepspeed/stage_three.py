"""ZeRO stage 3."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from distctx._adapters import autograd_private, marks, module_private
from distctx.backends.deepspeed import adapter
from distctx.backends.deepspeed.attachment import Attachment, PartitionedModel
from distctx.backends.deepspeed.config import Config
from distctx.backends.deepspeed.engine_adapter import PartitionedParameters
from distctx.backends.deepspeed.sharded import ShardedStrategy
from distctx.collectives import objects
from distctx.errors import UsageError
from distctx.health import reports
from distctx.training.model import blocks
from distctx.training.model.replacement import cast_to
from distctx.training.model.wrappers import shared_buffers

# Keeping ZeRO-3 from holding a whole model's weights or gradients on a rank.


#: So many elements are not worth more messages.
_SMALL = 2**20


def with_small_buffers(config: Config, model: nn.Module) -> Config:
    """`config`, with the buffers that it leaves open sized by the model's largest block.

    DeepSpeed's defaults are 5e7 to 1e9 elements, which is all of many a model.
    """

    def count(module: nn.Module) -> int:
        return sum(adapter.whole_shape(p).numel() for p in module.parameters())

    block = max([_SMALL, *map(count, blocks.choose(model, None))])
    buffers = ("reduce_bucket_size", "prefetch_bucket_size", "max_reuse_distance")
    sizes = dict.fromkeys(buffers, min(block, 5 * 10**7))
    # Every module that runs prefetches another bucket, and only this stops that from running ahead.
    sizes["max_live_parameters"] = min(2 * block, 10**9)
    section = dict(config["zero_optimization"])
    for name, size in sizes.items():
        if f"stage3_{name}" not in section:
            section.setdefault(name, size)
    return {**config, "zero_optimization": section}


class _Cast(NamedTuple):
    """Stands for a view of a parameter's cast, in what a forward pass has saved."""

    parameter: nn.Parameter
    dtype: torch.dtype
    view: tuple[Any, ...]


class Recasts:
    """Has the backward pass cast weights again, so that the forward pass need not keep its casts.

    Autocast makes a half-precision copy of a gathered weight, which autograd saves. ZeRO-3 frees
    only the original, so by the end of the pass a rank would have the whole model. DeepSpeed
    prevents that for `nn.Linear` alone, and not for `addmm` or a convolution.
    """

    def __init__(self, model: nn.Module) -> None:
        self._by_shape: dict[torch.Size, list[nn.Parameter]] = {}
        for module in model.modules():
            if type(module).forward not in (nn.Linear.forward, nn.Embedding.forward):
                for parameter in module.parameters(recurse=False):
                    if len(shape := adapter.whole_shape(parameter)) > 1:
                        self._by_shape.setdefault(shape, []).append(parameter)

    @contextlib.contextmanager
    def in_forward(self) -> Iterator[None]:
        """Run a forward pass that is under autocast."""
        with contextlib.ExitStack() as stack:
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)  # which would hold the casts too
            if self._by_shape and torch.is_grad_enabled():
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack))
            yield

    def _pack(self, tensor: torch.Tensor) -> Any:
        if isinstance(tensor, nn.Parameter):  # ZeRO-3 swaps its data, which an alias would keep
            return tensor
        base = autograd_private.base_of(tensor)
        for parameter in self._by_shape.get(base.shape, ()):
            if adapter.is_whole(parameter) and _is_cast(base, parameter):
                view = (tensor.shape, tensor.stride(), tensor.storage_offset())
                return _Cast(parameter, tensor.dtype, view)
        return tensor.detach(), autograd_private.version(tensor)


def _is_cast(tensor: torch.Tensor, parameter: nn.Parameter) -> bool:
    is_alike = tensor.requires_grad == parameter.requires_grad and tensor.is_contiguous()
    if tensor.dtype == parameter.dtype or tensor.element_size() != 2 or not is_alike:
        return False
    if tensor.grad_fn is None:  # a frozen one leaves no trace in the graph
        return torch.equal(tensor, parameter.detach().to(tensor.dtype))
    sources = [getattr(node, "variable", None) for node, _ in tensor.grad_fn.next_functions]
    return tensor.grad_fn.name() == "ToCopyBackward0" and sources[0] is parameter


def _unpack(saved: Any) -> Any:
    if isinstance(saved, torch.Tensor):
        return saved
    if isinstance(saved, _Cast):
        return saved.parameter.detach().to(saved.dtype).as_strided(*saved.view)
    tensor, version = saved
    if autograd_private.version(tensor) != version:  # autograd leaves this check to such hooks
        raise RuntimeError(
            "a tensor that is needed for gradient computation has been modified by an inplace "
            "operation. Find it with backend='torch' and torch.autograd.set_detect_anomaly(True)."
        )
    return tensor


# ZeRO stage 3, where the parameters are divided among the ranks too.


class StageThreeStrategy(ShardedStrategy):
    """Each parameter is empty, but for while its module runs or the model is made whole."""

    _attachment: PartitionedModel

    def _start(self) -> None:
        super()._start()
        # Exit hooks run last first, and the optimizer's state must follow the model to its device.
        self._attachment.give_back_at_exit()

    def _attach(self, model: nn.Module) -> Attachment:
        if module_private.behind_compile(self.model) is not None:
            raise UsageError(
                "ZeRO-3 cannot take what torch.compile(model) returns. Call model.compile() and "
                "pass the model itself, or use ZeRO 2 or backend='torch'."
            )
        own_attributes, partition = None, None
        config = with_small_buffers(self._plan.config, model)
        if not any(map(marks.is_partitioned, model.parameters())):
            own_attributes = {id(p): set(vars(p)) for p in model.parameters()}
            partition = functools.partial(self._partition, model, config)
        elif self._dtype and any(cast_to(p, self._dtype) != p.dtype for p in model.parameters()):
            raise UsageError("zero.Init has partitioned this model already. Give that the dtype.")
        internals = self._initialize(self._optimizers.for_deepspeed, config, partition)
        self._recasts = Recasts(model) if self.precision != "fp32" else None
        assert isinstance(internals, PartitionedParameters)
        return PartitionedModel(self._scope, model, internals, self._lane, own_attributes)

    def _partition(self, model: nn.Module, config: Config) -> None:
        """Give each rank its part of the leader's parameters, with one at a time whole.

        By itself DeepSpeed would move the whole model to the device, and write to all of it. The
        given weights may be a mapped file, so only the leader reads them, and no rank writes them:
        each written page would become its own.
        """
        group, device = self._group, self.ctx.device
        named = dict(model.named_parameters())
        objects.meet(group, f"prepare() of {objects.describe_tensors(named)}", patient=True)

        def staged() -> Iterator[nn.Parameter]:
            for p in named.values():
                dtype = cast_to(p, self._plan.half or self._dtype)
                given, p.data = p.data, torch.empty(p.shape, dtype=dtype, device=device)
                if group.rank == 0:
                    p.data.copy_(given)
                yield p

        with self._lane.syncing("prepare()"):
            adapter.partition(staged(), config)
        model.to(device)
        objects.sync_params(group, shared_buffers(model) if self._shares_buffers else {}, 0, None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model. That gathers weights, so it counts as a sync."""
        attachment = self._attachment
        with self.autocast():
            if not attachment.is_attached or attachment.is_whole:
                return self.model(*args, **kwargs)
            syncing = self._lane.syncing_checked("a ZeRO-3 forward pass")
            recasting = self._recasts.in_forward() if self._recasts else contextlib.nullcontext()
            with self._working(), syncing, attachment.empty.in_forward(), recasting:
                return attachment.internals.forward(*args, **kwargs)

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """Make a backward pass. ZeRO-3 gathers a graph's weights for only one of them."""
        attachment = self._attachment
        try:
            super().backward(loss, last=last)
        except RuntimeError as error:
            is_other = reports.is_symptom(error) or isinstance(error, torch.OutOfMemoryError)
            if is_other or not attachment.had_other_backward:
                raise
            raise UsageError(
                "ZeRO-3 cannot make two backward passes through one forward pass, as a gradient "
                "penalty does. Use ZeRO 2, or backend='torch'."
            ) from error
        finally:
            attachment.had_other_backward = False

    def whole_weights(self) -> contextlib.AbstractContextManager[Any]:
        """Gather the weights into the model."""
        if not self._attachment.is_attached:
            return contextlib.nullcontext()
        with self._working():  # which refuses an assignment to `.data` that was made meanwhile
            return self._attachment.made_whole()

    def naming_weights(self) -> contextlib.AbstractContextManager[Any]:
        """Allow `state_dict()`, which is otherwise refused because its tensors are empty."""
        return self._attachment.state_guard.suspended()

    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Also wait for any gather in flight, which would deliver the old values."""
        if self._attachment.is_attached and not self._attachment.is_whole:
            with self._working():
                self._attachment.internals.finish_prefetching()
        super().load_weights(weights)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        with self._attachment.empty.unguarded(), super()._working():
            if not self._attachment.is_whole:
                self._attachment.empty.check_not_replaced()
            yield

    def _check_can_train(self) -> Attachment:
        if self._attachment.is_whole:
            raise UsageError(
                "ZeRO-3 cannot train inside engine.evaluating() or engine.editing(). Leave that "
                "block first, or use backend='torch'."
            )
        return super()._check_can_train()

    def _adopt_writes(self) -> None:
        if self._attachment.is_whole:
            self._attachment.shards.keep_whole_values(self._gradients.parameters())
        super()._adopt_writes()

    def _before_reduction(self, last: bool) -> None:
        """Do nothing: each module's gradients were checked and sent as the pass went through it."""
