"""Collectives that send picklable values between ranks, or compare them."""

from __future__ import annotations

import collections
import hashlib
import io
import operator
import pickle
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

import torch

from distctx._adapters import dtensors, opaque
from distctx._internal import nested
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.errors import CollectiveMismatch, UsageError
from distctx.health import reports
from distctx.health.reports import RankStatus
from distctx.timeouts import seconds
from distctx.transport import packing
from distctx.transport.packing import (
    INLINE,
    HoldsDTensor,
    Packet,
    dense,
    dtype_name,
    pack,
    raw_view,
    unpack,
)

# How many bytes all ranks' values together may add to a message. Larger ones are sent separately.
_GATHERED_INLINE = 256 * 1024
_HOLDS_A_DTENSOR = f"the value holds a DTensor. {dtensors.ADVICE}"


@collective
def barrier(group: Group, timeout: float | timedelta | None, tag: object) -> None:
    """Implement `ctx.barrier`."""
    limit = None if timeout is None else seconds(timeout, "timeout")
    with Call(group, "barrier()", tag, limit=limit) as call:
        call.exchange()


@collective
def named_barrier(group: Group, what: str, patient: bool = False) -> None:
    """A barrier that checks that every rank has reached `what`. See `Call` for `patient`."""
    with Call(group, what, patient=patient) as call:
        call.exchange()


@collective
def vote(group: Group, what: str, flag: object, every: bool, tag: object = None) -> bool:
    """Whether `flag` is true on all ranks if `every` is set, or else on any rank."""
    problem, mine = None, False
    try:
        mine = bool(flag)
    except (RuntimeError, ValueError) as error:
        problem = f"the flag is neither true nor false ({error}). Reduce it to one value first."
    with Call(group, what, tag, same_line=True) as call:
        return bool(call.exchange(mine, operator.and_ if every else operator.or_, problem))


@collective
def broadcast(group: Group, value: Any, src: int, tag: object) -> Any:
    """Implement `ctx.broadcast`."""
    src = group.check_rank("src", src)
    return broadcast_object(Call(group, f"broadcast(src={src})", tag), value, src)


@collective
def broadcast_object(call: Call, value: Any, src: int) -> Any:
    """Enter `call` and broadcast: `src` gets its own value back, and the others a copy."""
    group = call.group
    sends = group.rank == src
    packets, parts, problem = _pack(
        group, [value] if sends else [], _GATHERED_INLINE if call.patient else INLINE
    )
    with call:
        (packet,) = call.exchange(packets, operator.or_, problem).values()
        tensors = parts[0] if sends else [spec.allocate(group.device) for spec in packet.specs]
        if tensors:
            packing.broadcast(group.links, tensors, src)
        # With one rank, the sender also unpickles the value, so that it fails where receivers
        # would.
        opens = not sends or (group.size == 1 and packet.foreign)
        copies = _unpack(call, [packet], [(packet, tensors)] if opens else [])
    return value if sends else copies[0]


@collective
def gather(group: Group, value: Any, dst: int | None, tag: object) -> list[Any] | None:
    """Implement `ctx.gather`, or `ctx.all_gather` if `dst` is None."""
    what = "all_gather()" if dst is None else f"gather(dst={dst})"
    values = gather_objects(Call(group, what, tag, same_line=True, same_loop=True), value, dst)
    return values if dst in (None, group.rank) else None


@collective
def gather_objects(call: Call, value: Any, dst: int | None = None) -> list[Any]:
    """Enter `call` and gather to `dst`, or to all if that is None. The rest get an empty list."""
    group = call.group
    mine, parts, problem = _pack(group, [value], _limit(call))
    with call:
        packets = call.exchange(list(mine.values()), operator.add, problem)
        specs = [packet.specs for packet in packets]
        tensors = packing.gather(group.links, parts[0], specs, dst) if any(specs) else specs
        receives = dst in (None, group.rank)
        return _unpack(call, packets, zip(packets, tensors, strict=True) if receives else ())


@collective
def scatter(group: Group, values: Iterable[Any] | None, src: int, tag: object) -> Any:
    """Implement `ctx.scatter`."""
    src = group.check_rank("src", src)
    return scatter_objects(Call(group, f"scatter(src={src})", tag), values, src)


@collective
def scatter_objects(call: Call, values: Any, src: int) -> Any:
    """Enter `call` and scatter: each rank gets a copy of its item of `src`'s values."""
    group, problem = call.group, None
    if group.rank != src:
        values = []
    elif isinstance(values, (str, Mapping)) or not hasattr(values, "__len__"):
        problem = f"it was given {type(values).__name__}. Pass a list with one value per rank."
    elif len(values) != group.size:
        problem = f"it has {len(values)} values for {group.size} ranks. Pass one value per rank."
    mine, parts, unpicklable = _pack(group, [] if problem else values, _limit(call))
    with call:
        packets = list(call.exchange(mine, operator.or_, problem or unpicklable).values())
        specs = [packet.specs for packet in packets]
        tensors = packing.scatter(group.links, parts, specs, src) if any(specs) else []
        return _unpack(call, packets, [(packets[group.rank], tensors)])[0]


@collective
def sync_params(group: Group, source: Any, src: int, tag: object) -> None:
    """Implement `ctx.sync_params`."""
    src = group.check_rank("src", src)
    named = named_tensors(source)
    if any(map(dtensors.is_dtensor, named.values())):
        raise UsageError(
            "sync_params got a DTensor, whose shards are meant to differ. Call it before sharding, "
            "or use engine.editing()."
        )
    with Call(group, f"sync_params(src={src}) of {describe_tensors(named)}", tag) as call:
        call.exchange()
        for tensor in (piece for each in named.values() for piece in opaque.pieces(each)):
            staged = dense(tensor)
            packing.broadcast(group.links, [staged], src)
            if staged.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(staged)


def named_tensors(source: Any) -> dict[Any, torch.Tensor]:
    """The tensors of a module, mapping or iterable, in the same order on every rank."""
    if isinstance(source, torch.nn.Module):
        return dict([*source.named_parameters(), *source.named_buffers()])
    if isinstance(source, Mapping):
        named = {key: source[key] for key in nested.keys_in_order(source)}
    else:
        many = isinstance(source, Iterable) and not isinstance(source, torch.Tensor)
        named = dict(enumerate(source if many else [source]))
    for value in named.values():
        if not isinstance(value, torch.Tensor):
            raise UsageError(
                f"sync_params got {type(value).__name__}. Pass a module or tensors, or use "
                "ctx.broadcast for other values."
            )
    return named


def describe_tensor(tensor: torch.Tensor) -> str:
    """Describe what ranks must agree on about a tensor, as in "float32[2, 3] on cuda"."""
    place = "" if tensor.is_cpu else f" on {tensor.device.type}"
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}{place}"


def describe_tensors(named: Mapping[Any, torch.Tensor]) -> str:
    """`describe_tensor` for each, by name."""
    return "{" + ", ".join(f"{name}: {describe_tensor(t)}" for name, t in named.items()) + "}"


def _limit(call: Call) -> int:
    """How many bytes of one rank's value may travel in a message that holds every rank's.

    Checkpoints make patient calls, which are rare and carry each rank's random state. A long
    message costs them less than a bulk transfer would, because a job on GPUs must first connect all
    pairs of ranks for that.
    """
    if call.patient:
        return 2 * INLINE
    return max(min(INLINE, _GATHERED_INLINE // call.group.size), 256)


def _pack(
    group: Group, values: Iterable[Any], limit: int
) -> tuple[dict[int, Packet], list[packing.Tensors], str | None]:
    """Return the packets by index, each value's tensors, and the problem if pickling fails."""
    packets, parts = {}, []
    try:
        for index, value in enumerate(values):
            packets[index], tensors = pack(value, group.device, limit)
            parts.append(tensors)
    except HoldsDTensor:
        return {}, [], _HOLDS_A_DTENSOR
    except Exception as error:
        return {}, [], _cannot("pickled", error)
    return packets, parts, None


def _unpack(
    call: Call, every: Sequence[Packet], mine: Iterable[tuple[Packet, Sequence[Any]]]
) -> list[Any]:
    """Unpickle the values in `mine`. If that fails on any rank, all ranks raise."""
    values, problem = [], None
    try:
        values = [unpack(packet, tensors) for packet, tensors in mine]
    except Exception as error:
        problem = _cannot("unpickled", error)
    # Only a class from outside Python, torch and NumPy can be missing on some ranks alone.
    if any(packet.foreign for packet in every):
        call.exchange(problem=problem)
    elif problem:
        raise UsageError(f"{call.what} failed: {problem}")
    return values


def _cannot(verb: str, error: Exception) -> str:
    return (
        f"the value cannot be {verb} ({type(error).__name__}: {error}). Send plain data, or "
        "instances of classes that every rank can import."
    )


# Checking that every rank holds the same value.


_SHOWN = 3


@collective
def assert_same(group: Group, value: Any, tag: object) -> None:
    """Implement `ctx.assert_same`. Ranks compare a digest, and the details only if it differs."""
    mine, problem = {}, None
    try:
        mine = dict(_parts(value, "value"))
    except HoldsDTensor:
        problem = _HOLDS_A_DTENSOR
    except Exception as error:
        problem = f"the value cannot be compared ({error!r}). Pass plain data or tensors."
    digest = digest_of(repr(sorted(mine.items())).encode())
    with Call(group, "assert_same()", tag, same_line=True) as call:
        if call.exchange(digest, lambda low, high: low if low == high else None, problem):
            return
        agreed = call.exchange(mine, _agreement)
        places = sorted(place for place, text in agreed.items() if text is None)
        lines = [f"ranks hold different values, in {len(places)} of {len(agreed)} places"]
        state = group.state
        for place in places[:_SHOWN]:
            status = RankStatus(1 << state.rank, state.host, mine.get(place, "missing"), call.line)
            lines += [f"{place}:", reports.table(call.exchange([status], reports.merge_statuses))]
    lines.append("Compute the value on one rank and send it with ctx.broadcast or ctx.from_leader.")
    raise CollectiveMismatch("\n".join(lines))


def fingerprint(value: Any) -> str:
    """A short text that is equal for equal values, in any process."""
    return digest_of(repr(sorted(_parts(value, "value"))).encode())


def _agreement(low: dict[str, Any], high: dict[str, Any]) -> dict[str, Any]:
    return {k: low.get(k) if low.get(k) == high.get(k) else None for k in low.keys() | high.keys()}


def digest_of(data: bytes | memoryview) -> str:
    """A short hash of `data`."""
    return hashlib.sha256(data).hexdigest()[:16]


def _parts(value: Any, place: str) -> Iterator[tuple[str, str]]:
    """Yield each leaf's path and description. Equal values give equal text, however built."""
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    elif isinstance(value, collections.deque):
        value = list(value)
    children = list(nested.children(value) or ())
    if not children and _is_plain_object(value):
        yield place, type(value).__name__
        children = list(vars(value).items())
    elif not children:
        yield place, _text(value)
    for key, child in children:
        yield from _parts(child, f"{place}[{key!r}]")


def _is_plain_object(value: Any) -> bool:
    """Whether `value` pickles as its attributes. Equal objects may then pickle differently."""
    kind: Any = type(value)
    usual = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    customised = getattr(kind, "__getstate__", None) is not getattr(object, "__getstate__", None)
    return isinstance(value, types.SimpleNamespace) or (
        usual and not customised and kind.__new__ is object.__new__ and hasattr(value, "__dict__")
    )


def _text(leaf: Any) -> str:
    if dtensors.is_dtensor(leaf):
        raise HoldsDTensor
    if opaque.is_wrapper(leaf):
        return f"{type(leaf).__name__} of {', '.join(map(_text, opaque.pieces(leaf)))}"
    if isinstance(leaf, torch.Tensor):
        plain = leaf.detach().to_dense()
        start = ", ".join(f"{number:.6g}" for number in plain.reshape(-1)[:3].tolist())
        start += ", ..." if plain.numel() > 3 else ""
        digest = digest_of(raw_view(plain) if plain.numel() else b"")
        return f"{describe_tensor(plain)} ({start}) #{digest}"
    if isinstance(leaf, (set, frozenset)):
        return "{" + ", ".join(sorted(map(_text, leaf))) + "}"
    if leaf is None or isinstance(leaf, (bool, int, float, complex, str)):
        text = repr(leaf)
        return text if len(text) < 200 else f"{text[:60]}... #{digest_of(text.encode())}"
    if hasattr(leaf, "__array_interface__"):
        leaf = leaf.copy()  # in C order
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.fast = True  # no memo, which would tell equal strings from identical ones
    pickler.dump(leaf)
    shown = type(leaf).__name__ if " at 0x" in repr(leaf) else repr(leaf)[:60]
    return f"{' '.join(shown.split())} #{digest_of(file.getvalue())}"
