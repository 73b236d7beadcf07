"""The first step of a save: taking what each rank must write. Only this step is collective."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from distctx._adapters import dtensors
from distctx._adapters.dtensors import Box
from distctx._internal import nested
from distctx.checkpoint.buffers import Buffers
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.objects import gather_objects, scatter_objects
from distctx.errors import CheckpointError
from distctx.training.state.deferred import Deferred
from distctx.training.state.named_state import once_for_tied

SAVE = "checkpoints.save()"
# A smaller tensor is not worth dividing among the ranks.
_SMALLEST_DIVIDED = 2**16


class Chunk(NamedTuple):
    """A part of a sharded tensor, for this rank to write."""

    key: str
    box: Box
    data: torch.Tensor


class Snapshot(NamedTuple):
    """What one rank writes.

    Attributes:
        content: What goes into the state file, or None if this rank is not the writer.
        chunks: Its parts of the sharded tensors.
        sharded: The shape and dtype of each sharded tensor, by key.
        parameters: Those of its tensors that are parameters, each with its name.
    """

    content: dict[str, Any] | None
    chunks: list[Chunk]
    sharded: dict[str, tuple[torch.Size, torch.dtype]]
    parameters: list[tuple[str, torch.Tensor]]


def take(
    group: Group,
    writer: int,
    content: dict[str, Any],
    parameters: Collection[nested.Path],
    buffers: Buffers | None,
) -> Snapshot:
    """Divide a captured state among the ranks. Collective.

    Args:
        group: The ranks that save.
        writer: The one that writes all that is not sharded.
        content: The `state`, and on the writer what the `ranks` have of their own.
        parameters: The paths of the parameters in `state`.
        buffers: Where to copy everything, so that training can go on. None if it waits.
    """
    leaves = dict(nested.leaves(content["state"]))
    sharded = {
        path: leaf
        for path, leaf in leaves.items()
        if isinstance(leaf, Deferred) or dtensors.is_dtensor(leaf)
    }
    keys = once_for_tied(lambda path, _: _name(path), sharded)
    tensors = {keys[path]: leaf for path, leaf in sharded.items()}
    if buffers:
        whole = [leaf for path, leaf in leaves.items() if path not in keys]
        buffers.expect(_bytes_on_device(group, tensors.values(), whole * (group.rank == writer)))
    chunks = _own_shards(group, writer, tensors, buffers.copy if buffers else torch.Tensor.detach)
    chunks += _own_rows(group, tensors, buffers.copy if buffers else _copy_to_host)
    of_parameters = {keys[path] for path in keys.keys() & parameters}
    named = [(chunk.key, chunk.data) for chunk in chunks if chunk.key in of_parameters]
    shapes = {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
    if group.rank != writer:
        return Snapshot(None, chunks, shapes, named)

    state = content["state"]
    if keys:
        state = nested.map_leaves(lambda path, leaf: None if path in keys else leaf, state)
    if buffers:
        state = _copy_of(state, buffers)
    copies = ((path, leaf) for path, leaf in nested.leaves(state) if path in parameters)
    named += [(_name(path), leaf) for path, leaf in copies if leaf is not None]
    return Snapshot({**content, "state": state, "sharded": keys}, chunks, shapes, named)


def _bytes_on_device(group: Group, sharded: Iterable[Any], whole: list[Any]) -> list[int]:
    """About how much of each tensor this rank will copy from its device."""
    if group.device.type == "cpu":
        return []
    tensors = {id(leaf): leaf for leaf in whole if isinstance(leaf, torch.Tensor)}.values()
    sizes = [each.numel() * each.element_size() for each in tensors if not each.is_cpu]
    for each in sharded:
        if isinstance(each, Deferred) or not dtensors.local(each).is_cpu:
            sizes.append(each.shape.numel() * each.dtype.itemsize // group.size)
    return sizes


def _name(path: nested.Path) -> str:
    """A tensor's name: its path, less the "value" key that `stateful.capture` puts second."""
    return "/".join(map(str, (path[0], *path[2:])))


def _copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True)


def _copy_of(state: Any, buffers: Buffers) -> Any:
    """A deep copy, whose plain tensors are in `buffers`."""
    copies: dict[int, Any] = {}
    for _, leaf in nested.leaves(state):
        is_plain = type(leaf) in (torch.Tensor, nn.Parameter) and leaf.layout == torch.strided
        if is_plain and not (leaf.is_quantized or leaf.is_meta) and id(leaf) not in copies:
            data = buffers.copy(leaf)
            is_parameter = type(leaf) is nn.Parameter
            copies[id(leaf)] = nn.Parameter(data, leaf.requires_grad) if is_parameter else data
    return copy.deepcopy(state, copies)


def _own_shards(
    group: Group,
    writer: int,
    tensors: Mapping[str, Any],
    keep: Callable[[torch.Tensor], torch.Tensor],
) -> list[Chunk]:
    """DTensors' shards stay where they are. Of the ranks that have the same one, one writes it."""
    held = {key: _summed(each) for key, each in tensors.items() if dtensors.is_dtensor(each)}
    if not held:
        return []
    boxes = {key: dtensors.box_of(tensor) for key, tensor in held.items()}
    every = gather_objects(Call(group, SAVE, patient=True), boxes, writer)
    shares = _share_out(every, {key: each.numel() for key, each in held.items()}) if every else None
    mine = scatter_objects(Call(group, SAVE, patient=True), shares, writer)
    if isinstance(mine, str):
        raise CheckpointError(
            f"{mine} is sharded over ranks that are not in this context, so a part would be "
            "missing. Save through the whole job's context: ctx.checkpoints(...)"
        )
    return [Chunk(key, boxes[key], keep(dtensors.local(held[key]))) for key in mine]


def _summed(tensor: Any) -> Any:
    """A DTensor may be a sum that is still to be taken."""
    if not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    return tensor.redistribute(placements=placements)


def _share_out(every: list[dict[str, Box]], sizes: Mapping[str, int]) -> list[Any]:
    """The keys that each rank writes; or, for all of them, the key of a tensor that has a gap."""
    shares: list[list[str]] = [[] for _ in every]
    loads = [0] * len(every)
    for key, size in sizes.items():
        holders: dict[Box, list[int]] = {}
        for rank, boxes in enumerate(every):
            if key in boxes and 0 not in boxes[key].sizes:
                holders.setdefault(boxes[key], []).append(rank)
        counts = [math.prod(box.sizes) for box in holders]
        if sum(counts) != size:
            return [key] * len(every)
        for box, ranks in holders.items():
            rank = min(ranks, key=loads.__getitem__)
            shares[rank].append(key)
            loads[rank] += math.prod(box.sizes)
    return shares


def _own_rows(
    group: Group, tensors: Mapping[str, Any], keep: Callable[[torch.Tensor], torch.Tensor]
) -> list[Chunk]:
    """ZeRO's shards are not rectangular, so each tensor is gathered and divided anew by rows."""
    chunks = []
    deferred = {key: each for key, each in tensors.items() if isinstance(each, Deferred)}
    for index, key in enumerate(sorted(deferred)):
        tensor = deferred[key].fetch()
        box = Box.whole(tensor.shape)
        is_mine = index % group.size == group.rank
        if tensor.nbytes >= _SMALLEST_DIVIDED:
            rows = math.ceil(len(tensor) / group.size)
            start = group.rank * rows
            count = min(rows, len(tensor) - start)
            box, is_mine = Box((start, *box.offsets[1:]), (count, *box.sizes[1:])), count > 0
        if is_mine:
            chunks.append(Chunk(key, box, keep(box.of(tensor))))
        del tensor
    return chunks
