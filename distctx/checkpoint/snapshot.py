"""Taking the snapshot that a save writes."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from distctx._adapters import dtensors, opaque
from distctx._adapters.dtensors import Box
from distctx._internal import accelerator, nested
from distctx.checkpoint import files
from distctx.checkpoint.differences import Comparison
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.leader import on_every_rank
from distctx.collectives.objects import gather_objects, scatter_objects, vote
from distctx.errors import CheckpointError
from distctx.training.state.deferred import Deferred, Held, shard_in
from distctx.training.state.named_state import once_for_tied

# The host memory into which a background save copies the state.


_ALIGNMENT = 64


class Buffers:
    """Host memory that is kept from one background save to the next.

    Fresh memory costs more than the copy into it, and pinned memory far more. torch also rounds
    each pinned allocation up to a power of two, which would waste up to half of it. So tensors from
    a device share *slabs*, whose sizes are the powers of two that add up to what is expected.
    """

    def __init__(self) -> None:
        self._kept: list[torch.Tensor] = []
        self._used = 0
        #: The unused end of each slab that this save has begun.
        self._room: list[torch.UntypedStorage] = []
        self._expected_bytes = 0

    def expect(self, sizes: Iterable[int]) -> None:
        """Announce the sizes in bytes of tensors that are about to be copied from a device."""
        self._expected_bytes += sum(map(_aligned, sizes))

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy in the next buffer. One from a device has landed only after `finish`."""
        index, self._used = self._used, self._used + 1
        kept = self._kept[index] if index < len(self._kept) else None
        if kept is None or (kept.shape, kept.dtype) != (tensor.shape, tensor.dtype):
            del kept
            self._kept[index : index + 1] = [torch.empty(0)]  # the old one goes first
            with torch.inference_mode(False):
                self._kept[index] = self._new_buffer(tensor)
        if not tensor.is_cpu:
            self._expected_bytes -= _aligned(tensor.nbytes)
        return self._kept[index].copy_(tensor.detach(), non_blocking=True)

    def finish(self, device: torch.device) -> None:
        """Wait for the copies, drop the buffers that were not needed, and start from the first."""
        accelerator.synchronize(device)
        del self._kept[self._used :]
        self._used, self._room, self._expected_bytes = 0, [], 0

    def _new_buffer(self, like: torch.Tensor) -> torch.Tensor:
        if like.is_cpu or not like.numel():
            return torch.empty(like.shape, dtype=like.dtype, device="cpu")
        memory = self._take_pinned(like.nbytes)
        return torch.empty(0, dtype=like.dtype, device="cpu").set_(memory).view(like.shape)

    def _take_pinned(self, size: int) -> torch.UntypedStorage:
        """A part of the first slab that has room, as a storage of its own for `torch.save`."""
        needed = _aligned(size)
        index = next((i for i, room in enumerate(self._room) if room.nbytes() >= needed), -1)
        if index < 0:
            filled = 1 << max(self._expected_bytes.bit_length() - 1, 0)
            slab_size = max(filled, 1 << (needed - 1).bit_length())
            slab = torch.empty(slab_size, dtype=torch.uint8, device="cpu").pin_memory()
            self._room.append(slab.untyped_storage())
        room = self._room[index]
        self._room[index] = room[needed:]
        part: torch.UntypedStorage = room[:size]
        return part


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


# Finding the values that show a ruined model, so that its checkpoint replaces no good one.


class Watched(NamedTuple):
    """A parameter or buffer, or a part of one.

    Attributes:
        name: What a warning calls it.
        values: What is saved of it.
        is_trained: If not, it may be an attention mask, whose infinities are meant.
    """

    name: str
    values: torch.Tensor
    is_trained: bool


def first_not_finite(tensors: Iterable[Watched]) -> str | None:
    """The name of the first that holds NaN, or that is trained and holds infinity."""
    for name, tensor, is_trained in tensors:
        if tensor.layout != torch.strided or not tensor.numel() or tensor.is_meta:
            continue
        values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
        if not values.is_floating_point():
            continue
        values = values.float() if values.element_size() == 1 else values
        if values.sum().isfinite():  # the quickest look, which a large sum can fail by overflowing
            continue
        extremes = torch.stack([values.amin(), values.amax()])
        if extremes.isnan().any() or (is_trained and extremes.isinf().any()):
            return name
    return None


# The first step of a save: taking what each rank must write. Only this step is collective.


SAVE = "checkpoints.save()"
# A smaller tensor is not worth dividing among the ranks.
_SMALLEST_DIVIDED = 2**16

Shapes = dict[str, tuple[torch.Size, torch.dtype]]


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
        sharded: The shape and dtype of each sharded tensor, by key. The writer knows all.
        watched: Those of its tensors that belong to a model.
        is_sharded: Whether any rank has a sharded tensor, so that all take part in writing.
        nan: A tensor of another rank's own that is known not to be finite.
    """

    content: dict[str, Any] | None
    chunks: list[Chunk]
    sharded: Shapes
    watched: list[Watched]
    is_sharded: bool
    nan: str | None = None


def take(
    group: Group,
    writer: int,
    state: dict[str, Any],
    comparison: Comparison,
    watched: Mapping[nested.Path, bool],
    buffers: Buffers | None,
) -> Snapshot:
    """Divide a captured state among the ranks. Collective.

    Args:
        group: The ranks that save.
        writer: The one that writes all that is not sharded.
        state: This rank's state.
        comparison: How it differs from the writer's.
        watched: The paths of the models' tensors in `state`, and whether each is trained.
        buffers: Where to copy everything, so that training can go on. None if it waits.
    """
    leaves = dict(nested.leaves(state))
    sharded = {
        path: leaf
        for path, leaf in leaves.items()
        if isinstance(leaf, (Deferred, Held)) or dtensors.is_dtensor(leaf)
    }
    keys = once_for_tied(lambda path, _: name_of(path) + comparison.suffix(path), sharded)
    tensors = {keys[path]: leaf for path, leaf in sharded.items()}
    if buffers:
        whole = [leaf for path, leaf in leaves.items() if path not in keys]
        buffers.expect(_bytes_on_device(group, tensors.values(), whole * (group.rank == writer)))
    keep = buffers.copy if buffers else torch.Tensor.detach
    chunks, shapes = _own_shards(group, writer, tensors, keep)
    chunks += _own_rows(group, tensors, buffers.copy if buffers else _copy_to_host)
    shapes.update({key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()})
    is_trained = {keys[path]: watched[path] for path in keys.keys() & watched.keys()}
    named = [Watched(c.key, c.data, is_trained[c.key]) for c in chunks if c.key in is_trained]

    def without_shards(part: Any, path: nested.Path) -> Any:
        return nested.map_leaves(lambda p, leaf: None if p in keys else leaf, part, path)

    own = {path: without_shards(part, path) for path, part in comparison.own.items()}
    differences = _gather_differences(group, writer, own, keys, comparison.identity(), watched)
    if group.rank != writer:
        return Snapshot(None, chunks, shapes, named, differences.is_sharded)

    state = without_shards(state, ()) if keys else state
    state = _copy_of(state, buffers) if buffers else state
    content = {"state": state, "sharded": keys, **differences.content}
    named += _watched_in({(): state}, watched)
    return Snapshot(content, chunks, shapes, named, differences.is_sharded, differences.nan)


class _Differences(NamedTuple):
    """What the ranks' own parts add to a snapshot. See `Snapshot`."""

    content: dict[str, Any]
    is_sharded: bool
    nan: str | None = None


def _gather_differences(
    group: Group,
    writer: int,
    own: Mapping[nested.Path, Any],
    keys: Mapping[nested.Path, str],
    identity: str,
    watched: Mapping[nested.Path, bool],
) -> _Differences:
    """Bring each rank's `own` parts to the writer, once for all ranks that have the same."""
    every = gather_objects(_call(group), (identity if own else None, bool(keys)))
    identities, is_sharded = [each for each, _ in every], any(has for _, has in every)
    if not any(identities):
        return _Differences({}, is_sharded)
    first_with = {each: rank for rank, each in reversed(list(enumerate(identities)))}

    def pack() -> Any:
        if not own or first_with[identity] != group.rank:
            return None
        paths = [leaf for path, part in own.items() for leaf, _ in nested.leaves(part, path)]
        trained = next((name_of(path) for path in paths if watched.get(path)), None)
        files.check_loadable(own)
        data = files.as_bytes({"parts": own, "sharded": keys})
        return data, list(map(name_of, own)), trained, first_not_finite(_watched_in(own, watched))

    packed = gather_objects(_call(group), on_every_rank(group, SAVE, pack), writer)
    if group.rank != writer:
        return _Differences({}, is_sharded)
    _, names, trained, nans = zip(*filter(None, packed), strict=True)
    differences = {
        "ranks": [each and packed[first_with[each]][0] for each in identities],
        "names": list(dict.fromkeys(name for own_names in names for name in own_names)),
        "trained": next(filter(None, trained), None),
    }
    return _Differences({"differences": differences}, is_sharded, next(filter(None, nans), None))


def _call(group: Group) -> Call:
    return Call(group, SAVE, patient=True)


def _watched_in(
    parts: Mapping[nested.Path, Any], watched: Mapping[nested.Path, bool]
) -> list[Watched]:
    leaves = (pair for path, part in parts.items() for pair in nested.leaves(part, path))
    return [
        Watched(name_of(path), leaf, watched[path])
        for path, leaf in leaves
        if path in watched and isinstance(leaf, torch.Tensor)
    ]


def _bytes_on_device(group: Group, sharded: Iterable[Any], whole: list[Any]) -> list[int]:
    """About how much of each tensor this rank will copy from its device."""
    if group.device.type == "cpu":
        return []
    tensors = {id(leaf): leaf for leaf in whole if isinstance(leaf, torch.Tensor)}.values()
    sizes = [each.numel() * each.element_size() for each in tensors if not each.is_cpu]
    for each in map(_value_of, sharded):
        if isinstance(each, Deferred) or (each is not None and not dtensors.local(each).is_cpu):
            sizes.append(each.shape.numel() * each.dtype.itemsize // group.size)
    return sizes


def _value_of(sharded: Any) -> Any:
    return sharded.value if isinstance(sharded, Held) else sharded


def name_of(path: nested.Path) -> str:
    """A tensor's name: its path, less the "value" key that `stateful.capture` puts second."""
    return "/".join(map(str, (*path[:1], *path[2:])))


def _copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", copy=True)


def _copy_of(state: Any, buffers: Buffers) -> Any:
    """A deep copy, whose plain tensors are in `buffers`."""
    copies: dict[int, Any] = {}
    for _, leaf in nested.leaves(state):
        leaf = leaf if (shard := shard_in(leaf)) is None else shard
        is_plain = type(leaf) in (torch.Tensor, nn.Parameter) and leaf.layout == torch.strided
        if opaque.is_wrapper(leaf):
            copies[id(leaf)] = opaque.mapped(leaf, buffers.copy)
        elif is_plain and not (leaf.is_quantized or leaf.is_meta) and id(leaf) not in copies:
            data = buffers.copy(leaf)
            is_parameter = type(leaf) is nn.Parameter
            copies[id(leaf)] = nn.Parameter(data, leaf.requires_grad) if is_parameter else data
    return copy.deepcopy(state, copies)


def _own_shards(
    group: Group,
    writer: int,
    tensors: Mapping[str, Any],
    keep: Callable[[torch.Tensor], torch.Tensor],
) -> tuple[list[Chunk], Shapes]:
    """This rank's chunks of the DTensors and `Held` ones, and on the writer the shapes of all.

    Shards stay where they are. Of the ranks that have the same one, one writes it.
    """
    values = {key: _value_of(each) for key, each in tensors.items()}
    held = {
        key: dtensors.in_boxes(each) if dtensors.is_dtensor(each) else each
        for key, each in values.items()
        if isinstance(each, torch.Tensor)
    }
    if not vote(group, SAVE, held, every=False):
        return [], {}
    boxes = {key: dtensors.box_of(tensor) for key, tensor in held.items()}
    shapes = {key: (tensor.shape, tensor.dtype) for key, tensor in held.items()}
    shares = None
    if every := gather_objects(_call(group), (boxes, shapes), writer):
        shapes = {key: shape for _, own in every for key, shape in own.items()}
        sizes = {key: shape.numel() for key, (shape, _) in shapes.items()}
        shares = _share_out([own for own, _ in every], sizes)
    mine = scatter_objects(_call(group), shares, writer)
    if isinstance(mine, str):
        raise CheckpointError(
            f"{mine} is sharded over ranks that are not in this context, so a part would be "
            "missing. Save through the whole job's context: ctx.checkpoints(...)"
        )
    return [Chunk(key, boxes[key], keep(dtensors.local(held[key]))) for key in mine], shapes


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
