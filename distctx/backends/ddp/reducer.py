"""torch's DDP as a means of averaging gradients, with no part in the forward pass.

DDP expects to see the forward pass, and each parameter to get exactly one gradient in each backward
pass. Real loops call `model.loss(x)`, leave a head unused, unfreeze layers, and recompute a layer
twice. So here DDP wraps a holder of the parameters, whose forward pass does nothing but arm it, and
its hooks are taken off. It is told that a gradient is ready when the first arrives, and of all the
others once the user's pass has ended.

The holder has one parameter of its own, which is always among those others. So DDP never finishes,
and never waits for the other ranks, in the middle of the user's pass. That parameter's gradient is
the rank's loss, which is thus averaged at no cost.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from distctx.backends.ddp import adapter
from distctx.errors import UsageError
from distctx.training.model.gradient_hooks import unfrozen


class _Holder(nn.Module):
    """What DDP wraps. `last` is its parameter 0, and the held ones follow."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.last = nn.Parameter(parameters[0].new_zeros((), dtype=torch.float32))
        self.held = nn.ParameterList(parameters)

    def forward(self) -> None:
        """Nothing: calling DDP is what arms it."""


class _CallInBackward(torch.autograd.Function):
    """Calls a function within a backward pass, at whose end DDP then waits for its all-reduces."""

    @staticmethod
    def forward(ctx: Any, function: Callable[[], None], anchor: torch.Tensor) -> torch.Tensor:
        """A number to call `backward` on."""
        ctx.function = function
        return anchor.new_empty(())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        """Call the function."""
        ctx.function()
        return None, None


class PassReport(NamedTuple):
    """What the ranks must agree on before the averaging ends.

    Attributes:
        unused: The indices of the parameters that have no gradient.
        has_repeats: Whether a parameter has got several gradients in the last backward pass.
    """

    unused: set[int]
    has_repeats: bool

    def merged(self, other: PassReport) -> PassReport:
        """The report of two sets of ranks together."""
        return PassReport(self.unused & other.unused, self.has_repeats or other.has_repeats)


class Reducer:
    """Averages the gradients of a fixed list of dense parameters. All ranks construct it together.

    Averaging overlaps with a backward pass only from the second one on, and only while no pass has
    reached a parameter twice, as then its first gradient would be sent too early.

    Args:
        parameters: Any of them may be frozen, now or later.
        options: For `DistributedDataParallel`.
        comm_hook: DDP's communication hook, or None.
    """

    def __init__(
        self, parameters: Sequence[nn.Parameter], options: dict[str, Any], comm_hook: Any
    ) -> None:
        self._parameters, self._holder = list(parameters), _Holder(parameters)
        self._indices = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._kinds = self._present_kinds()
        with unfrozen(parameters):
            self.ddp = adapter.ddp_without_first_sync(self._holder, options)
        adapter.remove_ddp_hooks(self.ddp)
        if comm_hook is not None:
            self.ddp.register_comm_hook(self.ddp.process_group, comm_hook)
        #: The indices of the parameters that have got a gradient, in the order of the first.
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

    def report(self) -> PassReport:
        """This rank's part of what `finish` needs."""
        unused = {index for index, each in enumerate(self._parameters) if each.grad is None}
        return PassReport(unused, self._has_repeats)

    def finish(self, of_all_ranks: PassReport, loss: torch.Tensor | None) -> torch.Tensor:
        """Make each gradient the mean over the ranks, and return that of `loss`. Collective."""
        self._had_repeats |= of_all_ranks.has_repeats
        if self._is_overlapping and of_all_ranks.has_repeats:
            self._abandon_overlap()
        if not self._is_overlapping:
            self._refuse_changed_parameters()
            self._arm()
        carrier = self._holder.last
        carrier.grad = None if loss is None else loss.to(carrier.device, copy=True)
        self._send_the_rest()
        assert carrier.grad is not None
        mean = carrier.grad.clone() if self.ddp.gradient_as_bucket_view else carrier.grad
        carrier.grad = None
        self._arrived, self._has_repeats = {}, False
        for index in of_all_ranks.unused:  # with DDP's zeros, weight decay would move it
            self._parameters[index].grad = None
        self._syncs += 1
        if self._syncs == 1:  # DDP has now seen the order in which gradients arrive
            adapter.rebuild_buckets(self.ddp)
        return mean

    def _abandon_overlap(self) -> None:
        """Let the all-reduces that have begun end, and go back to this rank's own gradients."""
        if self.ddp.gradient_as_bucket_view:  # so they are being overwritten
            raise UsageError(
                "this backward pass has reached a parameter twice, though earlier ones did not, "
                "and gradient_as_bucket_view=True has lost its first gradient. Leave that out."
            )
        own = [parameter.grad for parameter in self._parameters]
        for parameter in self._parameters:
            parameter.grad = None
        self._send_the_rest()
        for parameter, gradient in zip(self._parameters, own, strict=True):
            parameter.grad = gradient

    def _arm(self) -> None:
        with torch.enable_grad():
            self.ddp()

    def _send_the_rest(self) -> None:
        """Hand DDP all gradients that it does not have yet, and wait for the means."""
        unreached = (i for i in reversed(range(len(self._parameters))) if i not in self._arrived)
        rest = [*(() if self._is_overlapping else self._arrived), *unreached, -1]
        self._is_overlapping = False

        def mark_ready() -> None:
            for index in rest:
                adapter.mark_ready(self.ddp, index + 1)

        with torch.enable_grad():
            _CallInBackward.apply(mark_ready, self._holder.last).backward()

    def _present_kinds(self) -> list[tuple[torch.dtype, torch.device]]:
        return [(parameter.dtype, parameter.device) for parameter in self._parameters]

    def _refuse_changed_parameters(self) -> None:
        if self._present_kinds() != self._kinds:
            raise UsageError(
                "the model was moved or cast after prepare, so its gradients are no longer "
                "shared. Do that before prepare."
            )
