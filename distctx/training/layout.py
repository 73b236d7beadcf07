"""Which ranks hold each of a model's parameters.

A job may be split along several axes. *Data-parallel* ranks get different batches. *Peers* compute
the same layers on the same batches, as under tensor parallelism. And the ranks along a mesh axis
that is named "pp" hold the *stages* of a pipeline, each of which has different layers.

All of this is read from what torch already knows: the placements of DTensors, DDP's list of
parameters to ignore, and the names of a mesh's axes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from distctx._adapters import dtensors, marks
from distctx.collectives import objects
from distctx.collectives.call import Call
from distctx.errors import UsageError
from distctx.training.model.wrappers import plain_name

if TYPE_CHECKING:
    from distctx.context import DistributedContext

#: The ranks along an axis of one of these names get different batches, even if a DTensor is sharded
#: along it.
_DATA_AXES = ("dp", "ep")
_ALL_PREPARE = (
    "All ranks that hold a part of a model must call prepare for it: every tensor-parallel rank,\n"
    "and every stage along a mesh's 'pp' axis. For a model that only one stage has, call prepare\n"
    "on a context from ctx.split(...)."
)


class Layout:
    """Describes which ranks hold each parameter and buffer of one model.

    Gradient clipping, skipping updates that are not finite, comparing replicas, checkpoints and
    export all rely on it. All ranks that hold a part of the model must construct it together. Every
    rank number in it is a rank of the whole job.

    Args:
        ctx: The data-parallel ranks, which get different batches.
        model: This rank's model, or its pipeline stage of the model.
        own: The names of the parameters and buffers that belong to this rank alone, such as its
            expert. Those that DDP is told to ignore are included automatically.

    Attributes:
        ranks: All ranks that hold any part of the model.
        stage: The ranks that have the same layers as this rank. Without a pipeline, that is all of
            `ranks`.
        peers: The ranks of `stage` that get the same batches as this rank.
        own: The names of the parameters and buffers that belong to this rank alone.
    """

    def __init__(self, ctx: DistributedContext, model: nn.Module, *, own: Iterable[str] = ()):
        self._scope = scope = ctx._scope("Layout")
        self._rank = scope.group.state.rank
        self.own = _names_of_own(model, set(own))
        placed = {rank for mesh in _meshes_of(model) for rank in dtensors.ranks_of(mesh)}
        with Call(scope.group, "prepare()") as call:
            ranks, stage = call.exchange({*scope.group.members, *placed}, set.union), 0
            for root in _root_meshes(ctx, model):
                ranks = _completed(ranks, root)
                stage = dict(_axes_of(root)).get("pp", [self._rank]).index(self._rank) or stage
            self.ranks = tuple(scope.group_of(ranks).members)
        self.stage = self.ranks
        self.stage = self._with_equal(stage)
        # Under a fake context, the other ranks seem to pass the same value as this one.
        others = set(scope.group.members) - {self._rank}
        self.peers = tuple(r for r in self._with_equal(scope.group.rank) if r not in others)
        self._replicas: dict[Any, tuple[int, ...]] = {}

    def replicated_over(self, name: str, tensor: Any) -> tuple[int, ...]:
        """Return the ranks that hold the same values of a tensor as this rank, itself included.

        For a DTensor, the first call with each combination of mesh and placements is collective.

        Args:
            name: The tensor's name in `named_parameters` or `named_buffers`.
            tensor: The parameter or buffer.
        """
        if name in self.own or marks.differs_by_rank(tensor):
            return (self._rank,)
        if not dtensors.is_dtensor(tensor):
            return self.stage
        if (kind := (tensor.device_mesh, tensor.placements)) not in self._replicas:
            self._replicas[kind] = self._with_equal(dtensors.shard_index(tensor))
        return self._replicas[kind]

    def sharded_over(self, name: str, tensor: Any) -> tuple[int, ...]:
        """Return the ranks whose shards make up one full copy of a tensor, this rank included.

        Args:
            name: The tensor's name in `named_parameters` or `named_buffers`.
            tensor: The parameter or buffer.
        """
        if marks.is_partitioned(tensor):
            return self.stage
        return dtensors.sharded_over(tensor) if dtensors.is_dtensor(tensor) else (self._rank,)

    def _with_equal(self, value: object) -> tuple[int, ...]:
        """The ranks of `stage` that pass the same `value` as this rank. Collective."""
        call = Call(self._scope.group_of(self.stage), "prepare()", advice=_ALL_PREPARE)
        every = objects.gather_objects(call, value)
        return tuple(rank for rank, each in zip(self.stage, every, strict=True) if each == value)


def data_parallel_part(
    ctx: DistributedContext, model: nn.Module, fsdp_meshes: Iterable[Any]
) -> DistributedContext:
    """Return a context over this rank and the ranks of `ctx` that get other batches. Collective.

    Args:
        ctx: The context on which `prepare` was called.
        model: This rank's model.
        fsdp_meshes: The meshes over which FSDP shards the model. Their ranks are data-parallel.
    """
    group = ctx._scope("prepare").group
    rank, members = group.state.rank, set(group.members)
    known = {each for mesh in fsdp_meshes for each in dtensors.ranks_of(mesh)} - {rank}
    axes = (axis for mesh in _meshes_of(model) for axis in _axes_of(mesh))
    lines = [line for name, line in axes if name not in _DATA_AXES and known.isdisjoint(line)]
    lines += [line for root in _root_meshes(ctx, model) for line in _model_axes(root).values()]
    inside = dict.fromkeys(tuple(line) for line in lines if len(members.intersection(line)) > 1)
    if not inside:
        return ctx
    part = ctx.split(tuple(line.index(rank) for line in inside))
    part._mesh = ctx._mesh
    return part


def _names_of_own(model: nn.Module, given: set[str]) -> frozenset[str]:
    """The model's names for this rank's own tensors. `given` may leave out wrappers' prefixes."""
    names = [name for name, _ in (*model.named_parameters(), *model.named_buffers())]
    marked = given | marks.ignored_by_ddp(model)
    plain = {plain_name(model, name): name for name in names} if marked else {}
    if unknown := given.difference(names, plain):
        raise UsageError(
            f"own= has {min(unknown)!r}, which is not a parameter or buffer of the model."
        )
    return frozenset(plain.get(name, name) for name in marked)


def _meshes_of(model: nn.Module) -> list[Any]:
    """The meshes of the model's DTensors, without duplicates."""
    tensors: Iterable[Any] = filter(dtensors.is_dtensor, model.parameters())
    return list(dict.fromkeys(tensor.device_mesh for tensor in tensors))


def _root_meshes(ctx: DistributedContext, model: nn.Module) -> list[Any]:
    """The meshes that the context and the model's own meshes were sliced from."""
    meshes = [ctx._mesh, marks.mesh_of_transformers(model), *_meshes_of(model)]
    return list(dict.fromkeys(dtensors.root_mesh(mesh) for mesh in meshes if mesh is not None))


def _axes_of(mesh: Any) -> Iterator[tuple[str | None, list[int]]]:
    """The name of each axis, with the ranks that differ from this one only along it."""
    return zip(mesh.mesh_dim_names or [None] * mesh.ndim, dtensors.lines(mesh), strict=True)


def _model_axes(root: Any) -> dict[str | None, list[int]]:
    """The axes that divide the model, whether or not this rank has a DTensor along them.

    One pipeline stage may have tensor-parallel layers while another has none. And transformers,
    whose meshes always have both "pp" and "tp", feeds the same batches along "tp" even if only the
    model's experts are divided.
    """
    axes = dict(_axes_of(root))
    return {name: axes[name] for name in ("pp", "tp") if name in axes and "pp" in axes}


def _completed(ranks: Collection[int], root: Any) -> Collection[int]:
    """Extend `ranks` to the smallest sub-grid of `root` that spans the `_model_axes` in full."""
    grid = root.mesh
    places = torch.isin(grid, torch.tensor(list(ranks), device="cpu")).nonzero()
    if len(places) < len(ranks):
        return ranks
    for axis, (name, _) in enumerate(_axes_of(root)):
        if name not in _model_axes(root):
            grid = grid.index_select(axis, places[:, axis].unique())
    return set(grid.flatten().tolist())
