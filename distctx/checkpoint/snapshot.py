"""Taking the snapshot that a save writes."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch import nn

from distctx._adapters import dtensors, opaque
from distctx._internal import accelerator, nested
from distctx._internal.threads import in_parallel
from distctx.checkpoint import files, index
from distctx.checkpoint.differences import Comparison
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.leader import on_every_rank
from distctx.collectives.objects import gather_objects
from distctx.training.state.deferred import Deferred, Held, own_boxes, shard_in
from distctx.training.state.named_state import once_for_tied

# The host memory into which a background save copies the state.


_ALIGNMENT = 64
#: One core cannot saturate the memory's bandwidth, but a few can.
_COPYING_THREADS = 4
_WORTH_A_THREAD = 2**20


@attrs.define(eq=False)
class HostBuffers:
    """Host memory that is reused from one background save to the next.

    Allocating memory costs more than copying into it, and allocating pinned memory far more. torch
    also rounds each pinned allocation up to a power of two, which would waste up to half of it. So
    tensors from a device share *slabs*, whose sizes are powers of two that add up to the expected
    total.
    """

    _kept: list[torch.Tensor] = attrs.Factory(list)
    #: How many of the kept buffers the current save has used.
    _used: int = 0
    #: The unused end of each slab that the current save has allocated.
    _room: list[torch.UntypedStorage] = attrs.Factory(list)
    _expected_bytes: int = 0
    #: The buffer and the source of each large host-to-host copy that `finish` still has to make.
    _pending: list[tuple[torch.Tensor, torch.Tensor]] = attrs.Factory(list)

    def expect(self, sizes: Iterable[int]) -> None:
        """Announce the sizes in bytes of tensors that are about to be copied from a device."""
        self._expected_bytes += sum(map(_aligned, sizes))

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copy `tensor` into the next buffer. The copy may not be complete until `finish`."""
        index, self._used = self._used, self._used + 1
        kept = self._kept[index] if index < len(self._kept) else None
        if kept is None or (kept.shape, kept.dtype) != (tensor.shape, tensor.dtype):
            del kept
            self._kept[index : index + 1] = [torch.empty(0)]  # free the old buffer first
            with torch.inference_mode(False):
                self._kept[index] = self._new_buffer(tensor)
        if not tensor.is_cpu:
            self._expected_bytes -= _aligned(tensor.nbytes)
        elif tensor.nbytes >= _WORTH_A_THREAD and torch.get_num_threads() == 1:
            self._pending.append((self._kept[index], tensor.detach()))
            return self._kept[index]
        return self._kept[index].copy_(tensor.detach(), non_blocking=True)

    def finish(self, device: torch.device) -> None:
        """Wait for the copies, free the buffers that were not used, and reset for the next save."""
        pending, self._pending = self._pending, []

        def copy_every_nth(first: int) -> None:
            for buffer, source in pending[first::_COPYING_THREADS]:
                buffer.copy_(source)

        threads = range(min(len(pending), _COPYING_THREADS))
        for each in [in_parallel(copy_every_nth, first) for first in threads]:
            each.result()
        accelerator.synchronize(device)
        del self._kept[self._used :]
        self._used, self._room, self._expected_bytes = 0, [], 0

    def _new_buffer(self, like: torch.Tensor) -> torch.Tensor:
        if like.is_cpu or not like.numel():
            return torch.empty(like.shape, dtype=like.dtype, device="cpu")
        memory = self._take_pinned(like.nbytes)
        return torch.empty(0, dtype=like.dtype, device="cpu").set_(memory).view(like.shape)

    def _take_pinned(self, size: int) -> torch.UntypedStorage:
        """Take `size` bytes from the first slab with room, as their own storage for saving."""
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


# Detecting a model that has diverged, so that its checkpoint does not replace a good one.


class ModelTensor(NamedTuple):
    """A parameter or buffer, or a shard of one, that a save checks for NaN and infinity.

    Attributes:
        name: The tensor's name in a warning.
        values: The values that are saved.
        is_trained: Whether it is trained. If not, it may be an attention mask, whose infinities are
            intended.
    """

    name: str
    values: torch.Tensor
    is_trained: bool


def first_not_finite(tensors: Iterable[ModelTensor]) -> str | None:
    """The name of the first tensor that holds NaN, or that is trained and holds infinity."""
    for name, tensor, is_trained in tensors:
        if tensor.layout != torch.strided or not tensor.numel() or tensor.is_meta:
            continue
        values = tensor.detach().resolve_conj()
        values = torch.view_as_real(values) if values.is_complex() else values
        if not values.is_floating_point():
            continue
        values = values.float() if values.element_size() == 1 else values
        if values.sum().isfinite():  # the fastest test, but a sum of finite values may overflow
            continue
        extremes = torch.stack([values.amin(), values.amax()])
        if extremes.isnan().any() or (is_trained and extremes.isinf().any()):
            return name
    return None


# The first step of a save: taking what each rank must write. Only this step is collective.


SAVE = "checkpoints.save()"


class Snapshot(NamedTuple):
    """What one rank writes.

    Attributes:
        content: What goes into the state file, or None if this rank is not the writer.
        chunks: This rank's parts of the sharded tensors, in the order of `plan`.
        plan: Which ranks hold each sharded tensor. If it is not empty, all ranks take part in
            writing.
        watched: The tensors in this snapshot that belong to a model.
        nan: The name of a tensor that differs on some other rank, and is not finite there.
    """

    content: dict[str, Any] | None
    chunks: list[torch.Tensor]
    plan: index.Plan
    watched: list[ModelTensor]
    nan: str | None = None


def take(
    group: Group,
    writer: int,
    state: dict[str, Any],
    comparison: Comparison,
    watched: Mapping[nested.Path, bool],
    buffers: HostBuffers | None,
) -> Snapshot:
    """Decide what each rank writes of a captured state, and return this rank's part. Collective.

    Args:
        group: The ranks that save.
        writer: The rank that writes everything that is not sharded.
        state: This rank's state.
        comparison: How `state` differs from the writer's.
        watched: The paths of the models' tensors in `state`, and whether each is trained.
        buffers: Where to copy everything so that training can go on, or None if training waits for
            the save.
    """
    leaves = dict(nested.leaves(state))
    sharded = {
        path: leaf
        for path, leaf in leaves.items()
        if isinstance(leaf, (Deferred, Held)) or dtensors.is_dtensor(leaf)
    }
    keys = once_for_tied(lambda path, _: name_of(path) + comparison.suffix(path), sharded)
    plan, chunks = _own_chunks(group, {keys[path]: leaf for path, leaf in sharded.items()})
    if buffers:
        whole = [leaf for path, leaf in leaves.items() if path not in keys and group.rank == writer]
        tensors = {id(t): t for t in (*whole, *(data for _, data in chunks)) if torch.is_tensor(t)}
        buffers.expect(t.numel() * t.element_size() for t in tensors.values() if not t.is_cpu)
        chunks = [(key, buffers.copy(data)) for key, data in chunks]
    is_trained = {keys[path]: watched[path] for path in keys.keys() & watched.keys()}
    named = [ModelTensor(key, data, is_trained[key]) for key, data in chunks if key in is_trained]

    def without_shards(part: Any, path: nested.Path) -> Any:
        return nested.map_leaves(lambda p, leaf: None if p in keys else _resolved(leaf), part, path)

    own = {path: without_shards(part, path) for path, part in comparison.own.items()}
    differences, nan = _gather_differences(group, writer, own, keys, comparison.identity(), watched)
    content = None
    if group.rank == writer:
        state = without_shards(state, ())
        state = _copy_of(state, buffers) if buffers else state
        content = {"state": state, "sharded": keys, **differences}
        named += _watched_in({(): state}, watched)
    return Snapshot(content, [data for _, data in chunks], plan, named, nan)


def _gather_differences(
    group: Group,
    writer: int,
    own: Mapping[nested.Path, Any],
    keys: Mapping[nested.Path, str],
    identity: str,
    watched: Mapping[nested.Path, bool],
) -> tuple[dict[str, Any], str | None]:
    """Gather each rank's `own` parts on the writer. Ranks with equal parts send only one copy.

    Returns:
        On the writer, the entries to add to the state file, and the name of any tensor among the
        parts that is not finite.
    """
    identities = gather_objects(_call(group), identity if own else None)
    if not any(identities):
        return {}, None
    first_with = {each: rank for rank, each in reversed(list(enumerate(identities)))}

    def pack() -> Any:
        if not own or first_with[identity] != group.rank:
            return None
        paths = [leaf for path, part in own.items() for leaf, _ in nested.leaves(part, path)]
        trained = next((name_of(path) for path in paths if watched.get(path)), None)
        files.check_loadable(own)
        sharded = {path: keys[path] for path in paths if path in keys}
        data = files.as_bytes({"parts": files.unpacked(own), "sharded": sharded})
        return data, list(map(name_of, own)), trained, first_not_finite(_watched_in(own, watched))

    packed = gather_objects(_call(group), on_every_rank(group, SAVE, pack), writer)
    if group.rank != writer:
        return {}, None
    _, names, trained, nans = zip(*filter(None, packed), strict=True)
    differences = {
        "ranks": [each and packed[first_with[each]][0] for each in identities],
        "names": list(dict.fromkeys(name for own_names in names for name in own_names)),
        "trained": next(filter(None, trained), None),
    }
    return {"differences": differences}, next(filter(None, nans), None)


def _resolved(leaf: Any) -> Any:
    """Materialize a view that is only flagged as conjugated or negated."""
    return leaf.resolve_conj().resolve_neg() if type(leaf) is torch.Tensor else leaf


def _call(group: Group) -> Call:
    return Call(group, SAVE, patient=True)


def _watched_in(
    parts: Mapping[nested.Path, Any], watched: Mapping[nested.Path, bool]
) -> list[ModelTensor]:
    leaves = (pair for path, part in parts.items() for pair in nested.leaves(part, path))
    return [
        ModelTensor(name_of(path), leaf, watched[path])
        for path, leaf in leaves
        if path in watched and isinstance(leaf, torch.Tensor)
    ]


def name_of(path: nested.Path) -> str:
    """A tensor's name: its path, without the "value" key that `kinds.capture` puts second."""
    return "/".join(map(str, (*path[:1], *path[2:])))


def _copy_of(state: Any, buffers: HostBuffers) -> Any:
    """A deep copy of `state`, whose plain tensors are in `buffers`."""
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


def _own_chunks(
    group: Group, tensors: Mapping[str, Any]
) -> tuple[index.Plan, list[tuple[str, torch.Tensor]]]:
    """Return the plan of all ranks, and the key and data of each chunk that this rank writes.

    No shard moves between ranks. If several ranks have the same shard, one of them writes it.
    """
    views = {key: own_boxes(tensor) for key, tensor in tensors.items()}
    outlines = {
        key: index.Outline(tuple(tensor.shape), tensor.dtype, tuple(views[key]))
        for key, tensor in tensors.items()
    }
    with _call(group) as call:
        holdings = call.exchange(index.holdings_of(group.rank, outlines), index.merge)
    plan = on_every_rank(group, SAVE, lambda: index.plan(holdings, outlines))
    return plan, [(key, views[key][box]) for key, box in index.share_of(group.rank, plan, outlines)]
