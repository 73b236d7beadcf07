"""ZeRO stage 0, where nothing is sharded."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from distctx.backends.deepspeed.base import DeepSpeedStrategy
from distctx.backends.deepspeed.engine_adapter import EngineInternals
from distctx.collectives.lane import GRADIENT_SYNC
from distctx.errors import UsageError
from distctx.training.model.averaging import (
    average_sparse_gradients,
    sparse_parameters,
    used_anywhere,
)
from distctx.training.options import CombinedOptimizer
from distctx.training.strategy import Strategy, Update


class StageZeroStrategy(DeepSpeedStrategy):
    """DeepSpeed all-reduces the gradients, and `Strategy` makes the update."""

    _internals: EngineInternals | None = None
    #: Frozen parameters, which an optimizer that the config defines has not been given.
    _left_out: Sequence[torch.Tensor] = ()

    def _start(self) -> None:
        """Give DeepSpeed an optimizer that does nothing, since `Strategy` makes the update."""
        idle = CombinedOptimizer([], list(self.model.parameters()))
        config = {**self._plan.config, "gradient_clipping": 0.0}
        if self.optimizers:
            Strategy.setup(self)
            self._internals = self._initialize(idle, config)
        else:
            self._take_leaders_model()  # it also checks that the ranks' models agree
            self._internals = self._initialize(None, config)
            self._internals.replace_optimizer(idle)
            self._left_out = [p for p in self.model.parameters() if not p.requires_grad]
            Strategy.setup(self)
        self._sparse = sparse_parameters(self.model)
        self._patches.add(self.release)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model through DeepSpeed's timers and profiler, while the block is open."""
        with self.autocast():
            return (self._internals.forward if self._internals else self.model)(*args, **kwargs)

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        """Make the pass through DeepSpeed, and keep that from averaging the gradients yet."""
        assert self._internals
        if any(parameter.requires_grad for parameter in self._left_out):
            raise UsageError(
                "a parameter was unfrozen after prepare, and the config's optimizer does not have "
                "it. Give prepare an optimizer of your own, or call prepare again."
            )
        self._internals.backward(self.scaler.scale(loss) if self.scaler else loss, False)

    def share_gradients(self) -> None:
        """Have DeepSpeed average the dense gradients that any rank has, and no others."""
        assert self._internals
        sparse = set(map(id, self._sparse))
        dense = [p for p in self.parameters() if id(p) not in sparse]
        used = set(map(id, used_anywhere(self._lane.call(GRADIENT_SYNC), dense)))
        self._internals.engine.set_gradient_accumulation_boundary(True)
        # DeepSpeed goes by `requires_grad`, and would invent any gradient that is missing.
        with contextlib.ExitStack() as undo, self._lane.syncing(GRADIENT_SYNC):
            for p in self.parameters():
                if p.requires_grad != (id(p) in used):
                    undo.callback(p.requires_grad_, p.requires_grad)
                    p.requires_grad_(id(p) in used)
            self._internals.engine.allreduce_gradients()
        average_sparse_gradients(self._group, self._sparse)

    def update(self, *, skip_nonfinite: bool) -> Update:
        """Also take DeepSpeed's own step, which keeps its counters and monitors going."""
        assert self._internals
        update = super().update(skip_nonfinite=skip_nonfinite)
        gradients = self.gradients()
        self._internals.step()
        for parameter, gradient in gradients:  # it has cleared them, which is the engine's to do
            parameter.grad = gradient
        return update

    def release(self) -> None:
        """Let DeepSpeed's engine go, and with it the process groups."""
        if self._internals:
            self._internals.destroy()
        self._internals = None
