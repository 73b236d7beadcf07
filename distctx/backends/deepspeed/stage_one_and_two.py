"""ZeRO stages 1 and 2, which DeepSpeed also has in one class."""

from __future__ import annotations

import torch

from distctx.backends.deepspeed import engine_adapter
from distctx.backends.deepspeed.adapter import Piece
from distctx.backends.deepspeed.sharded import ShardedStrategy
from distctx.collectives.call import Call, collective
from distctx.collectives.lane import GRADIENT_SYNC
from distctx.errors import UsageError


class StageOneAndTwoStrategy(ShardedStrategy):
    """Every rank has the full model, and one run of each parameter group's master weights.

    Stage 1 averages all gradients at the end of a window's last backward pass. Stage 2, and stage 1
    with `overlap_comm`, pack them in each pass as they arrive, so all ranks must agree on the
    order.
    """

    def _start(self) -> None:
        super()._start()
        overlaps = self._internals.engine.zero_overlap_comm()
        self._reduces_every_pass = bool(self._plan.stage == 2 or overlaps)

    def _master_pieces(self) -> dict[int, Piece]:
        return engine_adapter.flat_masters(self._internals.wrapper)

    def _run_backward(self, loss: torch.Tensor, last: bool) -> None:
        engine_adapter.set_up_buckets(self._internals.wrapper)
        super()._run_backward(loss, last)

    def _before_reduction(self, arrived_earlier: int, last: bool) -> None:
        super()._before_reduction(arrived_earlier, last)
        if self._reduces_every_pass:
            self._check_order(has_ended=True)

    def _reduce_early(self) -> None:
        """Stage 1 reduces only in a window's last pass, and cannot begin anew in the middle."""
        self._check_order(has_ended=False)
        if self._plan.stage == 2:
            super()._reduce_early()
        elif self._internals.engine.is_gradient_accumulation_boundary():
            raise UsageError(
                "this backward pass has reached a parameter twice, and ZeRO 1 with overlap_comm "
                "has already sent its first gradient. Drop overlap_comm, or use backend='fsdp'."
            )

    @collective
    def _check_order(self, has_ended: bool) -> None:
        """Compare what the ranks' backward passes have reached, and whether they have ended."""
        self._lane.end_sync()
        with Call(self._group, GRADIENT_SYNC) as call:
            order = hash((has_ended, *self._arrived))
            agreed = call.exchange(order, lambda a, b: a if a == b else None)
        self._lane.begin_sync(GRADIENT_SYNC)
        if agreed is None:
            raise UsageError(
                "the ranks used different parameters in this batch, or in a different order, and "
                f"ZeRO-{self._plan.stage} would mix up their gradients. Use backend='torch', or "
                "ZeRO 1 without overlap_comm."
            )

    def _agree_on_used(self) -> None:
        if not self._reduces_every_pass:  # or each pass has compared them
            super()._agree_on_used()

    def _step(self, check_finite: bool) -> int | None:
        if check_finite:
            engine_adapter.look_for_overflow(self._internals.wrapper)
        return super()._step(check_finite)

    def discard(self) -> None:
        """Also empty the flat buffers of gradients."""
        super().discard()
        if self.trained:
            engine_adapter.drop_flat_gradients(self._internals.wrapper)
