"""Finding what a rank's state has that the writer's has not, so that each gets its own back.

Nearly all state is the same on every rank, and is written once. But a counter, or an expert that
has the same name on each rank, is not, and nothing says so. So each rank takes a digest of every
part of its state, and compares it with the writer's. Only the parts that differ are saved for it.
"""

from __future__ import annotations

import copy
import io
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from distctx._adapters import dtensors, opaque
from distctx._internal import nested
from distctx._internal.nested import Path
from distctx.checkpoint import files
from distctx.checkpoint.kinds import FREE_FORM
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.leader import on_every_rank
from distctx.collectives.objects import broadcast_object, digest_of, fingerprint
from distctx.training.model.replicas import is_plain
from distctx.training.state.deferred import Deferred, Held, as_own_shard
from distctx.transport.packing import raw_view

COMPARING = "comparing the ranks' state"
# A tensor is summed as a table with this many columns. A prime shares no period with its own rows.
_COLUMNS = 1021
_SMALLEST_SUMMED = 2**16
_ABSENT = object()

#: For each container and each leaf of a state, a text that is equal where they are.
Digests = dict[Path, str]


class Comparison(NamedTuple):
    """One rank's state beside the writer's.

    Attributes:
        own: The largest parts that differ, by path. None lies inside another.
        digests: Those of this rank's state.
        writers: Those of the writer's.
    """

    own: dict[Path, Any]
    digests: Digests
    writers: Digests

    def suffix(self, path: Path) -> str:
        """What tells this rank's sharded tensor at `path` from the writer's, in its key."""
        digest = self.digests.get(path)
        return "" if digest == self.writers.get(path) else f"@{digest_of(str(digest).encode())}"

    def identity(self) -> str:
        """A text that is equal on ranks that differ from the writer in the same way."""
        paths = (leaf for path, part in self.own.items() for leaf, _ in _nodes(part, path))
        return digest_of(repr([(path, self.digests[path]) for path in paths]).encode())


def _digests_of(group: Group, state: Mapping[str, Any]) -> Digests:
    """The digests of this rank's `state`. A DTensor's is as yet that of this rank's shard."""
    digests: Digests = {}
    sums: dict[Path, torch.Tensor] = {}
    for path, node in _nodes(state, ()):
        if (children := nested.children(node)) is not None:
            digests[path] = f"{type(node).__name__} {sorted(repr(key) for key, _ in children)}"
        elif not isinstance(node, (torch.Tensor, Deferred, Held)):
            digests[path] = _digest_of_object(node)
        elif isinstance(node, (Deferred, Held)) or _spans(group, node):  # all hold it together
            digests[path] = f"sharded {node.dtype} {node.shape}"
        elif is_plain(values := dtensors.local(node)) and not values.is_quantized:
            digests[path] = f"{node.dtype} {node.shape}"
            is_learnt = values.is_floating_point() and state[path[0]]["kind"] not in FREE_FORM
            sums[path] = _condensed(values, both_ways=not is_learnt)
        else:
            digests[path] = _digest_of_object(node)
    for path, condensed in sums.items():  # only now, so that a device works through them in a row
        digests[path] += _hash_of_bytes_in(condensed)
    return digests


def digest_of_weight(tensor: torch.Tensor) -> str:
    """A text that is equal where `compare` takes two weights of one shape for equal."""
    return _hash_of_bytes_in(_condensed(tensor, both_ways=not tensor.is_floating_point()))


def compare(group: Group, writer: int, state: Mapping[str, Any]) -> Comparison:
    """Set this rank's `state`, as `kinds.capture` gives it, beside the writer's. Collective."""
    if group.size == 1:
        return Comparison({}, {}, {})
    digests = on_every_rank(group, COMPARING, lambda: _digests_of(group, state))
    by_mesh: dict[Any, list[Path]] = {}
    for path, leaf in nested.leaves(state):
        if dtensors.is_dtensor(leaf) and not _spans(group, leaf):
            by_mesh.setdefault(leaf.device_mesh, []).append(path)
            digests[path] += repr(leaf.placements)
    # Such a tensor equals one on another mesh if all of its shards do.
    for mesh, paths in by_mesh.items():
        if set(dtensors.ranks_of(mesh)) <= set(group.members):  # or else the save is refused
            texts = (f"{digests[path]} {list(mesh.get_coordinate())}".encode() for path in paths)
            shards = torch.tensor([int(digest_of(text), 16) >> 1 for text in texts], device="cpu")
            totals = dtensors.sum_over(mesh, range(mesh.ndim), shards).tolist()
            digests.update(zip(paths, map(str, totals), strict=True))
    writers: Digests = broadcast_object(_call(group), digests, writer)
    own = {} if digests == writers else dict(_unequal(state, (), digests, writers))
    return Comparison(own, digests, writers)


def with_own_shards(group: Group, state: dict[str, Any]) -> dict[str, Any]:
    """`state`, with each quantized DTensor as a value that differs by rank. Collective.

    A shard of one has scales of its own, and so is no box of a whole tensor.
    """
    sharded = (pair for pair in nested.leaves(state) if dtensors.is_dtensor(pair[1]))
    own = {path for path, leaf in sharded if len(opaque.pieces(leaf)) > 1}
    with _call(group) as call:
        paths = call.exchange(own, set.union)
    if paths:
        state = nested.map_leaves(lambda p, leaf: as_own_shard(leaf) if p in paths else leaf, state)
    return state


def with_own(value: Any, own: Mapping[Path, Any]) -> Any:
    """The inverse of `compare`: the writer's state `value`, with a rank's `own` parts in it."""
    above = {path[:length] for path in own for length in range(len(path))}

    def replace(node: Any, path: Path) -> Any:
        if path not in above:
            return own.get(path, node)
        children = nested.children(node) or ()
        return nested.remake(node, [replace(child, (*path, key)) for key, child in children])

    return replace(value, ())


def free_form_paths(state: Mapping[str, Any], own: Mapping[Path, Any]) -> set[Path]:
    """Where a rank's `own` parts differ from the writer's `state`, in the user's dicts and objects.

    Only a dict is looked into, key by key. A list is one value, since its length may differ.
    """

    def unequal(writers: Any, theirs: Any, path: Path) -> Iterator[Path]:
        if isinstance(writers, Mapping) and isinstance(theirs, Mapping):
            for key in {*writers, *theirs}:
                yield from unequal(
                    writers.get(key, _ABSENT), theirs.get(key, _ABSENT), (*path, key)
                )
        elif writers is not theirs and _digest_of_object(writers) != _digest_of_object(theirs):
            yield path

    names = {name for name, *_ in own if state[name]["kind"] in FREE_FORM}
    changed = with_own(state, own)
    return {path for name in names for path in unequal(state[name], changed[name], (name,))}


def keeping(saved: Mapping[str, Any], built: Mapping[str, Any], paths: Collection[Path]) -> Any:
    """The `saved` state, with what a new rank has `built` at these `free_form_paths`.

    Where it has nothing, a dict goes without the key. An object could not load such a state, and
    gets the writer's value.
    """
    above = {path[:length] for path in paths for length in range(len(path))}

    def merged(value: Any, own: Any, path: Path) -> Any:
        if path in paths:
            return value if own is _ABSENT and saved[path[0]]["kind"] != "dict" else own
        if path not in above:
            return value
        result, own = copy.copy(value), own if isinstance(own, Mapping) else {}
        for key in dict.fromkeys([*value, *own]):
            result[key] = merged(value.get(key, _ABSENT), own.get(key, _ABSENT), (*path, key))
            if result[key] is _ABSENT:
                del result[key]
        return result

    return merged(saved, built, ())


def _call(group: Group) -> Call:
    return Call(group, COMPARING, patient=True)


def _nodes(value: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Each container and each leaf, with its path."""
    yield path, value
    for key, child in nested.children(value) or ():
        yield from _nodes(child, (*path, key))


def _unequal(value: Any, path: Path, own: Digests, other: Digests) -> Iterator[tuple[Path, Any]]:
    if own[path] != other.get(path):
        yield path, value
    else:
        for key, child in nested.children(value) or ():
            yield from _unequal(child, (*path, key), own, other)


def _spans(group: Group, tensor: Any) -> bool:
    """Whether `tensor` is a DTensor whose mesh has as many ranks as the group."""
    return dtensors.is_dtensor(tensor) and tensor.device_mesh.size() >= group.size


def _condensed(tensor: torch.Tensor, both_ways: bool) -> torch.Tensor:
    """A small tensor that stands for a large one, made on its device at the speed of one read.

    It has the sums of the bit patterns in each row. Values that have only changed places, as in a
    permutation or a mask, may leave those as they were. `both_ways` adds the sums of the columns,
    which take three times as long, and which a model's or optimizer's floats can do without.
    """
    data = opaque.bytes_of(tensor)
    if len(data) < _SMALLEST_SUMMED:
        return data
    if data.storage_offset() % 4:
        data = data.clone()
    length = len(data) - len(data) % (4 * _COLUMNS)
    table = data[:length].view(torch.int32).view(-1, _COLUMNS)
    sums = [table.sum(axis, dtype=torch.int32) for axis in ((0, 1) if both_ways else (1,))]
    return torch.cat([*(each.view(torch.uint8) for each in sums), data[length:]])


def _digest_of_object(value: Any) -> str:
    if value is None or type(value) in (bool, int, float):
        return repr(value)
    if type(value) is files.Packed:
        return digest_of(value.data)
    try:
        return fingerprint(value)
    except Exception:  # then it counts as equal where it would be written in the same bytes
        file = io.BytesIO()
        files.write(value, file)
        return digest_of(file.getbuffer())


def _hash_of_bytes_in(tensor: torch.Tensor) -> str:
    return digest_of(raw_view(tensor.cpu()) if tensor.numel() else b"")
