"""The user's optimizers under ZeRO, which see one parameter at a time instead of flat buffers.

ZeRO steps an optimizer on one flat buffer for each parameter group. A parameter without a gradient
is just zeros in that buffer, so weight decay and momentum still move it, and all parameters share
one step count. Single-process training does neither. So ZeRO is given a `PiecewiseOptimizer`, and
the user's optimizers get a view of this rank's piece of each parameter.

Such a view is part of ZeRO's master weights, which only an update copies into the model. So between
updates the view has a class that passes any write on to the model, such as the writes that a
schedule-free optimizer's `eval()` makes.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from distctx._adapters import autograd_private
from distctx._internal import nested
from distctx.backends.deepspeed import adapter, placeholders
from distctx.backends.deepspeed.adapter import Piece
from distctx.backends.deepspeed.config import Plan
from distctx.backends.deepspeed.engine_adapter import EngineInternals
from distctx.backends.deepspeed.shards import ShardedOptimizerState, Shards
from distctx.errors import CheckpointError, UsageError
from distctx.training.model import probe
from distctx.training.model.averaging import sparse_parameters
from distctx.training.model.replacement import cast_to
from distctx.training.model.wrappers import plain_name
from distctx.training.options import parameters_of
from distctx.training.state import named_state
from distctx.training.state.named_state import NamedOptimizer
from distctx.training.strategy import Scope


class _WatchedPiece(torch.Tensor):
    """A view in the user's optimizer, between two updates. Writing to one is collective."""

    #: The parameter that it stands for, and where the pieces of that are.
    owner: tuple[torch.nn.Parameter, Shards]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_write = placeholders.writes(getattr(func, "__name__", ""))
        written = (leaf for _, leaf in nested.leaves(args[0] if is_write else ()))
        owners = [leaf.owner for leaf in written if isinstance(leaf, cls)]
        with autograd_private.without_subclass_dispatch():
            for parameter, shards in owners:
                shards.adopt_write(parameter)
            result = func(*args, **(kwargs or {}))
            for parameter, shards in owners:
                shards.publish(parameter)
        if func in placeholders.ALIASES:
            result = result.as_subclass(cls)
            result.owner = args[0].owner
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()


class _View(NamedTuple):
    """The tensor that replaces a parameter, given by its `id`, in the user's optimizer."""

    parameter: int
    piece: Piece
    tensor: torch.Tensor


class PiecewiseOptimizer(Optimizer):
    """The optimizer that ZeRO steps. It passes each step on to the user's optimizers.

    Args:
        groups: The parameter groups for ZeRO: one for each of the user's that has anything to
            train, in order.
        sources: For each of `groups`, the user's optimizer, the index of the group in that
            optimizer, and the group's trainable parameters.

    Attributes:
        used: The `id` of each parameter that has a gradient for the next step, on any rank.
    """

    def __init__(
        self, groups: Sequence[dict[str, Any]], sources: Sequence[tuple[Optimizer, int, list[Any]]]
    ) -> None:
        super().__init__(groups, {})
        self.used: set[int] = set()
        self._sources = sources
        #: By the `id` of a flat buffer: the user's optimizer and group index, and the views into
        #: it.
        self._source_of: dict[int, tuple[Optimizer, int]] = {}
        self._views: dict[int, list[_View]] = collections.defaultdict(list)
        #: By a parameter's `id` and a name, the state that is already a view into a flat buffer.
        self._flattened: dict[tuple[int, str], torch.Tensor] = {}

    def make_views(self, shards: Shards) -> dict[int, Piece]:
        """Replace the parameters in the user's optimizers with views of the master weights.

        Returns:
            By the `id` of each parameter, its piece within its view.
        """
        pieces = {}
        for optimizer, index, parameters in self._sources:
            tensors = []
            for parameter in parameters:
                piece = shards.masters[id(parameter)]
                # A rank with no piece still needs the step count, and fused kernels need data.
                tensor = piece.within(piece.buffer) if piece.length else piece.buffer.new_zeros(1)
                tensor.owner, tensor.__class__ = (parameter, shards), _WatchedPiece  # type: ignore[attr-defined]
                tensors.append(tensor)
                self._source_of[id(piece.buffer)] = (optimizer, index)
                self._views[id(piece.buffer)].append(_View(id(parameter), piece, tensor))
                pieces[id(parameter)] = Piece(tensor, 0, piece.start, piece.length)
            optimizer.param_groups[index]["params"] = tensors
        return pieces

    def step(self, closure: Any = None) -> Any:
        """Step the views into whichever buffers ZeRO has put in the groups."""
        every = [view.tensor for views in self._views.values() for view in views]
        for tensor in every:
            tensor.__class__ = torch.Tensor
        try:
            for buffer in [each for group in self.param_groups for each in group["params"]]:
                self._step_buffer(buffer)
        finally:
            for tensor in every:
                tensor.__class__ = _WatchedPiece

    def _step_buffer(self, buffer: torch.Tensor) -> None:
        views = [view for view in self._views[id(buffer)] if view.parameter in self.used]
        if buffer.grad is None or not views:
            return
        optimizer, index = self._source_of[id(buffer)]
        if not adapter.counts_on_last_parameter(optimizer):
            self._step_views(views, buffer.grad.view(-1), optimizer, index)
        else:
            by_count = collections.defaultdict(list)
            for view in views:
                by_count[int(optimizer.state[view.tensor].get("step", 0))].append(view)
            for count, alike in by_count.items():
                self._step_views(alike, buffer.grad.view(-1), optimizer, index)
                for view in alike:
                    optimizer.state[view.tensor]["step"] = count + 1
        self._flatten_state_of(buffer, optimizer)

    def _step_views(
        self, views: Sequence[_View], gradient: torch.Tensor, optimizer: Optimizer, index: int
    ) -> None:
        """Step these views, which are in the group `index` of `optimizer`, and no others."""
        for _, (_, offset, _, length), tensor in views:
            tensor.grad = gradient[offset : offset + length] if length else tensor.new_zeros(1)
        every_group = optimizer.param_groups
        optimizer.param_groups = [every_group[index]]  # some count steps in the group itself
        try:
            optimizer.step()
        finally:
            optimizer.param_groups = every_group
            for view in views:
                view.tensor.grad = None

    def flatten_state(self) -> None:
        """Keep the state in flat buffers, where `safe_get_full_optimizer_state` looks for it."""
        for key, (optimizer, _) in self._source_of.items():
            self._flatten_state_of(self._views[key][0].piece.buffer, optimizer)

    def _flatten_state_of(self, buffer: torch.Tensor, optimizer: Optimizer) -> None:
        """Move the state into flat buffers, and leave views of them, so nothing is held twice."""
        flat = self.state[buffer]
        for parameter, piece, tensor in self._views[id(buffer)]:
            state = optimizer.state.get(tensor, {}) if piece.length else {}
            for name, value in state.items():
                if value is self._flattened.get((parameter, name)):
                    continue
                if getattr(value, "shape", None) == (piece.length,) and value.dtype == buffer.dtype:
                    if name not in flat:
                        flat[name] = torch.zeros_like(buffer)
                    view = piece.within(flat[name]).copy_(value)
                    state[name] = self._flattened[parameter, name] = view


def is_elementwise(optimizer: Optimizer, device: torch.device) -> bool:
    """Return whether the optimizer computes the same on flat slices as on full parameters."""
    if type(optimizer).__module__.startswith("deepspeed."):  # their state is outside Python
        from deepspeed.runtime.zero.utils import is_zero_supported_optimizer

        return bool(is_zero_supported_optimizer(optimizer))
    return probe.is_elementwise(optimizer, device)


class ZeroOptimizers:
    """The optimizers of one model under ZeRO. Create this before DeepSpeed starts, then `bind` it.

    They are stepped through a `PiecewiseOptimizer` where possible. DeepSpeed's offloading
    optimizers, NVMe, and stage 0 in half precision depend on the flat buffers, so in those cases
    DeepSpeed gets the user's optimizer itself.

    Args:
        model: The plain model.
        given: The user's optimizers. There are none if the config defines one.
        plan: The config.
        dtype: The dtype that the parameters are being cast to, or None.
        device: The device that they are being moved to.

    Attributes:
        for_deepspeed: The optimizer to start DeepSpeed with, or None if the config defines it.
        piecewise: The `PiecewiseOptimizer`, if one is used.
    """

    def __init__(
        self,
        model: nn.Module,
        given: Sequence[Optimizer],
        plan: Plan,
        dtype: torch.dtype | None,
        device: torch.device,
    ) -> None:
        self._plan, self._dtype, self._device = plan, dtype, device
        self._parameters = {plain_name(model, name): p for name, p in model.named_parameters()}
        self.piecewise: PiecewiseOptimizer | None = None
        self._states: list[ShardedOptimizerState] = []
        self._named = [
            NamedOptimizer.of(each, named_state.parameter_names(model)) for each in given
        ]
        # ZeRO would lose what they have already, such as a state dict that the user has loaded.
        self._earlier_state = [each.capture()["state"] for each in self._named]
        self._frozen = [
            p for p in parameters_of(given) or model.parameters() if not p.requires_grad
        ]
        self._refuse_what_cannot_be_sharded(model, given)

        self.for_deepspeed: Optimizer | None = None
        if given and self._can_step_piecewise(given):
            groups, sources = [], []
            for optimizer in given:
                for index, group in enumerate(optimizer.param_groups):
                    if trainable := [p for p in group["params"] if p.requires_grad]:
                        groups.append({**group, "params": list(trainable)})
                        sources.append((optimizer, index, trainable))
            self.for_deepspeed = self.piecewise = PiecewiseOptimizer(groups, sources)
        elif given:
            self.for_deepspeed = _only_optimizer(given)

    def bind(
        self,
        scope: Scope,
        optimizers: Sequence[Optimizer],
        internals: EngineInternals,
        shards: Shards,
    ) -> None:
        """Connect the optimizers, which the config may just have made, to ZeRO's buffers."""
        pieces = shards.masters
        if not self._named:
            (built,) = optimizers
            names = [name for name, p in self._parameters.items() if id(p) in pieces]
            self._named, self._earlier_state = [NamedOptimizer(built, [names])], [{}]
            is_plain = len(built.param_groups) == 1 and is_elementwise(built, self._device)
            if self._can_step_piecewise(optimizers) and is_plain:
                source = (built, 0, [self._parameters[name] for name in names])
                self.piecewise = PiecewiseOptimizer([dict(built.param_groups[0])], [source])
                internals.replace_optimizer(self.piecewise)
        if self.piecewise:
            pieces = self.piecewise.make_views(shards)
        self._sizes = self._group_sizes()
        if not self._plan.stage or "nvme" in self._plan.offload_devices:
            return
        for named, earlier in zip(self._named, self._earlier_state, strict=True):
            state = ShardedOptimizerState(named, self._parameters, pieces, shards)
            state.give_back_at_exit(scope)
            self._states.append(state)
            if earlier:
                state.load_tensors(earlier)
        self._earlier_state = []

    def check_unchanged(self) -> None:
        """Refuse parameters that were unfrozen or added, as ZeRO lays out its buffers once."""
        unfrozen = next((p for p in self._frozen if p.requires_grad), None)
        if unfrozen is not None:
            name = next(name for name, p in self._parameters.items() if p is unfrozen)
            change = f"{name} was unfrozen"
        elif self._group_sizes() != self._sizes:
            change = "a parameter group was added"
        else:
            return
        raise UsageError(
            f"{change} after prepare, and ZeRO cannot train more than it started with. Call "
            "prepare again with a new optimizer, or use backend='torch'."
        )

    def states(self) -> list[ShardedOptimizerState]:
        """The state of each optimizer, for a checkpoint."""
        if "nvme" in self._plan.offload_devices:
            raise CheckpointError("optimizer state that is offloaded to NVMe cannot be read")
        if not self._plan.stage:
            raise CheckpointError(
                "DeepSpeed's own fp16 and bf16 modes hide the optimizer's state at stage 0. Use "
                "a ZeRO stage from 1, or precision= in place of those config sections"
            )
        self.check_unchanged()
        return self._states

    def _group_sizes(self) -> list[int]:
        return [len(named.optimizer.param_groups) for named in self._named]

    def _can_step_piecewise(self, optimizers: Sequence[Optimizer]) -> bool:
        offload = self._plan.offload_devices
        from_deepspeed = any(type(each).__module__.startswith("deepspeed.") for each in optimizers)
        return bool(self._plan.stage) and "nvme" not in offload and not (offload and from_deepspeed)

    def _refuse_what_cannot_be_sharded(self, model: nn.Module, given: Sequence[Optimizer]) -> None:
        stage = self._plan.stage
        if not any(p.requires_grad for p in parameters_of(given) or model.parameters()):
            raise UsageError("this model has nothing to train. Call prepare with no optimizer.")
        if stage and any(p.requires_grad for p in sparse_parameters(model)):
            raise UsageError(
                f"an embedding has sparse=True, and ZeRO {stage} cannot shard sparse gradients. "
                "Use backend='torch', or zero=0."
            )
        dtypes = {cast_to(p, self._dtype) for p in model.parameters() if p.requires_grad}
        if stage and len(dtypes) > 1 and not self._plan.half:
            raise UsageError(
                f"the model trains parameters of {' and '.join(sorted(map(str, dtypes)))}, and "
                f"ZeRO {stage} keeps them in buffers of one dtype. Cast the model to one, and use "
                "precision= to compute in another. Or use backend='torch'."
            )
        for optimizer in given if stage else ():
            if not is_elementwise(optimizer, self._device):
                raise UsageError(
                    f"{type(optimizer).__name__} needs full parameters, and ZeRO {stage} would "
                    "give it flat slices and wrong results. Use SGD, Adam or RMSprop, or "
                    "backend='fsdp', backend='torch' or zero=0."
                )


def _only_optimizer(given: Sequence[Optimizer]) -> Optimizer:
    if len(given) > 1:
        raise UsageError(
            "with this config DeepSpeed takes only one optimizer. Give it several parameter "
            "groups, or use backend='torch'."
        )
    groups = given[0].param_groups
    if any(
        group["params"] and not any(p.requires_grad for p in group["params"]) for group in groups
    ):
        raise UsageError(
            "with this config DeepSpeed cannot take a parameter group that is all frozen. Leave "
            "it out of the optimizer, or use backend='torch'."
        )
    return given[0]
