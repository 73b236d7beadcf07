"""torch's DDP as a means of averaging gradients, with no part in the forward pass.

DDP expects to see the forward pass, and every parameter to get a gradient in each backward pass.
Real loops call `model.loss(x)`, leave a head unused, and unfreeze layers. So here DDP wraps a
holder of the parameters, whose forward pass does nothing but arm it. After the user's backward
pass, a second, empty pass reaches each parameter that the first did not, so that DDP can finish.

The holder has one parameter of its own, which only that second pass reaches. So DDP never finishes,
and never waits for the other ranks, in the middle of the user's pass.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from distctx._adapters import autograd_private, ddp_private
from distctx.errors import UsageError
from distctx.training.loop.gradient_hooks import unfrozen


class _Holder(nn.Module):
    """What DDP wraps."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.last = nn.Parameter(parameters[0].new_zeros(1))
        self.held = nn.ParameterList(parameters)

    def forward(self) -> None:
        """Nothing: calling DDP is what arms it."""


class _ReachWithoutGradient(torch.autograd.Function):
    """Reaches parameters without giving them a gradient."""

    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> torch.Tensor:
        """A number to call `backward` on."""
        ctx.count = len(parameters)
        return parameters[0].new_empty(())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        """None for each."""
        return (None,) * ctx.count


class _Arrivals:
    """Which parameters autograd has reached, in order. Their hooks refer to this alone."""

    def __init__(self) -> None:
        self.indices: list[int] = []
        self.any_gradient = False

    def note(self, index: int, inputs: Any, gradients: Sequence[torch.Tensor | None]) -> None:
        """The hook on the accumulator of parameter `index`."""
        self.indices.append(index)
        if gradients[0] is not None:
            self.any_gradient = True


class Reducer:
    """Averages the gradients of a fixed list of dense parameters. All ranks construct it together.

    Args:
        parameters: Any of them may be frozen, now or later.
        options: For `DistributedDataParallel`.
        comm_hook: DDP's communication hook, or None.
        probe: Whether a parameter may get several gradients in one pass, as with reentrant
            activation checkpointing. DDP refuses that, so the first pass is watched for it.

    Attributes:
        unused_here: The indices of the parameters that had no gradient on this rank, before the
            last averaging gave them one.
    """

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        options: dict[str, Any],
        comm_hook: Any,
        probe: bool,
    ) -> None:
        self.parameters = list(parameters)
        self._holder = _Holder(parameters)
        with unfrozen(parameters):
            self.ddp = ddp_private.ddp_without_first_sync(self._holder, options)
            # The same nodes that DDP hooks. It keeps them alive, so every graph ends in them.
            nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in parameters]
        if comm_hook is not None:
            self.ddp.register_comm_hook(self.ddp.process_group, comm_hook)
        self.unused_here: set[int] = set()
        self._arrivals = _Arrivals()
        self._handles = [
            node.register_hook(functools.partial(self._arrivals.note, index))
            for index, node in enumerate(nodes)
        ]
        self._overlaps = not probe
        self._syncs = 0
        self._rebuilt = False

    @property
    def has_unshared_gradients(self) -> bool:
        """Whether any gradient has arrived since the last averaging."""
        return self._arrivals.any_gradient

    @contextlib.contextmanager
    def averaging(self) -> Iterator[None]:
        """Average the gradients, beginning while the backward pass in the body still runs."""
        arrived = self._arrivals.indices
        arrived.clear()
        if self._overlaps:
            self._arm()
            yield
        else:
            yield
            order = list(dict.fromkeys(arrived))
            self._overlaps = self._syncs == 0 and len(order) == len(arrived)
            arrived.clear()
            self._arm()
            if self._syncs == 0:  # DDP orders its buckets by what it sees in its first pass
                for index in order:
                    self._reach_without_gradient([self.parameters[index]])
        self._finish()

    def note_local_backward(self) -> None:
        """Forget the arrivals of a pass that was not averaged, so that the list does not grow."""
        self._arrivals.indices.clear()

    @property
    def buckets_are_due(self) -> bool:
        """Whether the buckets are yet to be put in the order that DDP saw in its first pass."""
        return self._syncs > 0 and not self._rebuilt

    def rebuild_buckets(self) -> None:
        """Put the buckets in the order in which the gradients arrived. Collective."""
        ddp_private.rebuild_buckets(self.ddp)
        self._rebuilt = True

    def close(self) -> None:
        """Take the hooks off the parameters."""
        ddp_private.remove_ddp_hooks(self.ddp)
        for handle in self._handles:
            handle.remove()

    def _arm(self) -> None:
        with torch.enable_grad():
            self.ddp()

    def _finish(self) -> None:
        parameters = self.parameters
        reached = set(self._arrivals.indices)
        unreached = [p for index, p in enumerate(parameters) if index not in reached]
        self.unused_here = {index for index, p in enumerate(parameters) if p.grad is None}
        self._reach_without_gradient([*unreached, self._holder.last])
        if len(set(self._arrivals.indices)) < len(parameters):
            raise UsageError(
                "the model was moved or cast after prepare, so its gradients are no longer "
                "shared. Do that before prepare."
            )
        self._arrivals.any_gradient = False
        self._syncs += 1

    def _reach_without_gradient(self, parameters: Sequence[nn.Parameter]) -> None:
        with unfrozen(parameters), autograd_private.tensor_hooks_muted(parameters):
            _ReachWithoutGradient.apply(*parameters).backward()
