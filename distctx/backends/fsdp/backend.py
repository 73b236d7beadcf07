"""`FSDPBackend`, which chooses the device mesh and the modules that `prepare` shards."""

from __future__ import annotations

import functools
import inspect
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn

from distctx._adapters import dtensors
from distctx.backends.base import Backend
from distctx.backends.fsdp import adapter, sharding
from distctx.backends.fsdp.strategy import FSDPStrategy
from distctx.collectives.group import Group
from distctx.errors import UsageError
from distctx.training.model import blocks
from distctx.training.strategy import Strategy

if TYPE_CHECKING:
    from distctx.context import DistributedContext


class FSDPBackend(Backend):
    """Trains with torch's FSDP2. `prepare` shards the weights, gradients and optimizer state.

    Args:
        wrap: Which modules become FSDP units, whose weights are gathered one unit at a time. Give
            module classes, or a function that takes a module and returns whether it is a unit. The
            default is a Hugging Face model's own transformer layers, or else the members of the
            model's `ModuleList`s and outermost `Sequential`s.
        shard_size: For hybrid sharding: shard within groups of this many ranks, and replicate
            across the groups. "node" makes one group of each node's ranks. The default is to shard
            over all ranks.
        **fully_shard_options: Passed to `torch.distributed.fsdp.fully_shard`.
    """

    name = "fsdp"
    strategy = FSDPStrategy

    def __init__(
        self,
        wrap: blocks.Wrap = None,
        *,
        shard_size: int | Literal["node"] | None = None,
        **fully_shard_options: Any,
    ) -> None:
        if shard_size not in (None, "node") and (type(shard_size) is not int or shard_size < 1):
            raise UsageError(f"shard_size={shard_size!r} is neither 'node' nor a number of ranks.")
        if fully_shard_options:
            from torch.distributed.fsdp import fully_shard

            known = list(inspect.signature(fully_shard).parameters)[1:]
            if unknown := fully_shard_options.keys() - known:
                raise UsageError(
                    f"fully_shard has no option {min(unknown)}=. It takes {', '.join(known)}."
                )
        blocks.as_predicate(wrap)
        self._wrap, self._shard_size, self._options = wrap, shard_size, fully_shard_options

    def _make_strategy(
        self,
        ctx: DistributedContext,
        model: nn.Module,
        optimizers: list[Any],
        options: dict[str, Any],
    ) -> Strategy:
        adapter.check()
        if not dtensors.sharded_modules(model):
            options["shard"] = functools.partial(self._shard, ctx, not optimizers)
        return self.strategy(ctx, model, optimizers, **options)

    def _shard(
        self,
        ctx: DistributedContext,
        is_frozen: bool,
        model: nn.Module,
        apart: set[torch.Tensor],
        dtype: torch.dtype | None,
        half: torch.dtype | None,
    ) -> None:
        chosen = blocks.choose(model, blocks.as_predicate(self._wrap))
        parallel = (p for p in model.parameters() if dtensors.is_dtensor(p) and p not in apart)
        mesh = self._options.get("mesh") or self._mesh(ctx, next(parallel, None))
        if mesh is None:
            return
        options = {**self._options, "mesh": mesh}
        if is_frozen:  # the root would stay gathered for a backward pass that may never come
            options.setdefault("reshard_after_forward", True)
        sharding.shard(ctx._scope("prepare").group, model, chosen, apart, options, dtype, half)

    def _mesh(self, ctx: DistributedContext, parallel: Any) -> Any:
        """Return the mesh to shard over, or None if FSDP has nothing to do.

        `parallel` is one of the model's tensor-parallel parameters, or None if it has none.
        """
        scope = ctx._scope("prepare")
        if parallel is not None and ctx.world_size == 1:
            return None
        if parallel is not None:
            return self._data_parallel_axis(scope.group, parallel.device_mesh)
        if self._shard_size is None:
            return scope.new_mesh(torch.tensor(scope.group.members, device="cpu"), ("shard",))
        rows = self._rows(ctx, scope.group)
        return scope.new_mesh(torch.tensor(rows, device="cpu"), ("replicate", "shard"))

    def _rows(self, ctx: DistributedContext, group: Group) -> list[list[int]]:
        """Return the groups of ranks that each hold one copy of the model under hybrid sharding."""
        if isinstance(self._shard_size, int):
            homes = [index // self._shard_size for index in range(ctx.world_size)]
        else:
            homes = ctx.all_gather(ctx.node_rank, tag="shard_size")
        rows: dict[int, list[int]] = {}
        for rank, home in zip(group.members, homes, strict=True):
            rows.setdefault(home, []).append(rank)
        sizes = [len(row) for row in rows.values()]
        if len(set(sizes)) > 1 or self._shard_size not in ("node", sizes[0]):
            raise UsageError(
                f"shard_size={self._shard_size!r} needs equal groups of that size, but these "
                f"{ctx.world_size} ranks fall into groups of {sizes}. Choose a divisor."
            )
        return list(rows.values())

    def _data_parallel_axis(self, group: Group, parallel_mesh: Any) -> Any:
        """Find the axis to shard along. FSDP and tensor parallelism must be axes of one mesh."""
        root, members = dtensors.root_mesh(parallel_mesh), set(group.members)
        for name, line in zip(root.mesh_dim_names or (), dtensors.lines(root), strict=False):
            is_free = name not in parallel_mesh.mesh_dim_names
            if is_free and set(line) == members and self._shard_size is None:
                return root[name]
        raise UsageError(
            "this model is tensor-parallel, so FSDP must shard it along another axis of the same "
            "mesh, with no shard_size. Make one mesh with both axes, as by ctx.mesh(dp=-1, tp=2), "
            "or apply fully_shard yourself first."
        )
