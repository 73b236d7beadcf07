"""The user's optimizers under ZeRO."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from distctx.backends.deepspeed.config import Plan
from distctx.backends.deepspeed.engine_adapter import EngineInternals
from distctx.backends.deepspeed.piecewise import PiecewiseOptimizer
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


def is_elementwise(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether ZeRO's flat slices of parameters leave what the optimizer computes as it is."""
    if type(optimizer).__module__.startswith("deepspeed."):  # their state is outside Python
        from deepspeed.runtime.zero.utils import is_zero_supported_optimizer

        return bool(is_zero_supported_optimizer(optimizer))
    return probe.is_elementwise(optimizer, device)


_OTHER_BACKEND = "Use backend='torch', or zero=0."


class ZeroOptimizers:
    """The optimizers of one model under ZeRO. Make it before DeepSpeed starts, and then `bind` it.

    They are stepped piecewise where possible. DeepSpeed's offloading optimizers, NVMe, and stage 0
    in half precision depend on the flat buffers, so there DeepSpeed gets the optimizer itself.

    Args:
        model: The plain model.
        given: The user's optimizers, or none if the config defines one.
        plan: The config.
        dtype: What the parameters are being cast to.
        device: Where they are being moved to.

    Attributes:
        for_deepspeed: The optimizer to start DeepSpeed with.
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
        self._piecewise: PiecewiseOptimizer | None = None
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
            self._members, groups, sources = [], [], []
            for optimizer in given:
                for index, group in enumerate(optimizer.param_groups):
                    if trainable := [p for p in group["params"] if p.requires_grad]:
                        self._members.append(trainable)
                        groups.append({**group, "params": list(trainable)})
                        sources.append((optimizer, index))
            self.for_deepspeed = self._piecewise = PiecewiseOptimizer(groups, sources)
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
                self._members = [[self._parameters[name] for name in names]]
                self._piecewise = PiecewiseOptimizer([dict(built.param_groups[0])], [(built, 0)])
                internals.replace_optimizer(self._piecewise)
        if self._piecewise:
            pieces = self._piecewise.make_views(self._members, shards)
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

    def step_only(self, used: set[int]) -> bool:
        """Have the next update pass over all but the parameters with these `id`s, if it can."""
        if self._piecewise:
            self._piecewise.used = used
        return self._piecewise is not None

    def note_loaded(self) -> None:
        """The optimizers' state has been replaced."""
        if self._piecewise:
            self._piecewise.flatten_state()

    def check_unchanged(self) -> None:
        """ZeRO lays its buffers out once, so it cannot take on further parameters."""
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
                f"{_OTHER_BACKEND}"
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
                    f"{type(optimizer).__name__} needs whole parameters, and ZeRO {stage} would "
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
