"""Finding where a rank's state differs from the writer's, so that each rank gets its own back.

Nearly all state is the same on every rank, and is written once. But a counter, or an expert that
has the same name on each rank, differs without being marked in any way. So each rank takes a digest
of every part of its state, and compares it with the writer's digest. Only the parts that differ are
saved for that rank.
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
# A tensor is summed as a table with this many columns. A prime does not line up with its real rows.
_COLUMNS = 1021
_SMALLEST_SUMMED = 2**16
_ABSENT = object()

#: For each container and each leaf of a state, a digest that is equal for equal values.
Digests = dict[Path, str]


class Comparison(NamedTuple):
    """How one rank's state compares with the writer's.

    Attributes:
        own: By path, the outermost parts of this rank's state that differ. None lies inside
            another.
        digests: The digests of this rank's state.
        writers: The digests of the writer's state.
    """

    own: dict[Path, Any]
    digests: Digests
    writers: Digests

    def suffix(self, path: Path) -> str:
        """The ending that keeps the key of a sharded tensor apart from the writer's, if needed."""
        digest = self.digests.get(path)
        return "" if digest == self.writers.get(path) else f"@{digest_of(str(digest).encode())}"

    def identity(self) -> str:
        """A digest that is equal on ranks that differ from the writer in the same way."""
        paths = (leaf for path, part in self.own.items() for leaf, _ in _nodes(part, path))
        return digest_of(repr([(path, self.digests[path]) for path in paths]).encode())


def _digests_of(group: Group, state: Mapping[str, Any]) -> Digests:
    """The digests of this rank's `state`.

    That of a DTensor on a smaller mesh covers only the local shard, until `compare` combines them.
    """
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
    for path, condensed in sums.items():  # afterwards, so that the device is not left idle
        digests[path] += _hash_of_bytes_in(condensed)
    return digests


def digest_of_weight(tensor: torch.Tensor) -> str:
    """A digest that is equal for two weights of one shape if `compare` considers them equal."""
    return _hash_of_bytes_in(_condensed(tensor, both_ways=not tensor.is_floating_point()))


def compare(group: Group, writer: int, state: Mapping[str, Any]) -> Comparison:
    """Compare this rank's `state`, as `kinds.capture` gives it, with the writer's. Collective."""
    if group.size == 1:
        return Comparison({}, {}, {})
    digests = on_every_rank(group, COMPARING, lambda: _digests_of(group, state))
    by_mesh: dict[Any, list[Path]] = {}
    for path, leaf in nested.leaves(state):
        if dtensors.is_dtensor(leaf) and not _spans(group, leaf):
            by_mesh.setdefault(leaf.device_mesh, []).append(path)
            digests[path] += repr(leaf.placements)
    # A DTensor on a smaller mesh equals one on another mesh if all of their shards are equal.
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
    """Replace each quantized DTensor in `state` with this rank's shard of it. Collective.

    Each shard has its own scales, so it is not a slice of a full tensor. It is therefore saved as a
    value that differs between the ranks.
    """
    sharded = (pair for pair in nested.leaves(state) if dtensors.is_dtensor(pair[1]))
    own = {path for path, leaf in sharded if len(opaque.pieces(leaf)) > 1}
    with _call(group) as call:
        paths = call.exchange(own, set.union)
    if paths:
        state = nested.map_leaves(lambda p, leaf: as_own_shard(leaf) if p in paths else leaf, state)
    return state


def with_own(value: Any, own: Mapping[Path, Any]) -> Any:
    """The inverse of `compare`: the writer's state `value`, with a rank's `own` parts put in."""
    above = {path[:length] for path in own for length in range(len(path))}

    def replace(node: Any, path: Path) -> Any:
        if path not in above:
            return own.get(path, node)
        children = nested.children(node) or ()
        return nested.remake(node, [replace(child, (*path, key)) for key, child in children])

    return replace(value, ())


def free_form_paths(state: Mapping[str, Any], own: Mapping[Path, Any]) -> set[Path]:
    """The paths in the user's dicts and objects at which a rank's `own` parts differ from `state`.

    Only dicts are compared key by key. A list counts as one value, because its length may differ.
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


def with_built_values(
    saved: Mapping[str, Any], built: Mapping[str, Any], paths: Collection[Path]
) -> Any:
    """The `saved` state, but with the values that a new rank has `built` at the given `paths`.

    The paths come from `free_form_paths`. If the rank has no value at one of them, a listed dict
    goes without that key. An object could not load a state that lacks a key, so it gets the
    writer's value.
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
    """Reduce a large tensor to a small one for hashing, on its device and in a single read.

    The result holds the sum of the bit patterns in each row. Values that have only changed places,
    as in a permutation or a mask, may leave those sums unchanged. `both_ways` therefore adds the
    sums of the columns. They take three times as long, and are not needed for the floats of a model
    or an optimizer.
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
    except Exception:  # fall back to comparing the bytes that would be written
        file = io.BytesIO()
        files.write(value, file)
        return digest_of(file.getbuffer())


def _hash_of_bytes_in(tensor: torch.Tensor) -> str:
    return digest_of(raw_view(tensor.cpu()) if tensor.numel() else b"")
