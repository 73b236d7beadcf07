"""Checking that every rank holds the same value."""

from __future__ import annotations

import collections
import hashlib
import io
import pickle
import types
from collections.abc import Iterator
from typing import Any

import torch

from distctx._adapters import dtensors
from distctx._internal import nested
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.collectives.objects import describe_tensor
from distctx.errors import CollectiveMismatch
from distctx.health import reports
from distctx.health.reports import RankStatus
from distctx.transport.packing import Sharded, raw_view

_SHOWN = 3


@collective
def assert_same(group: Group, value: Any, tag: object) -> None:
    """`ctx.assert_same`. Ranks compare one digest, and the details only if that differs."""
    mine, problem = {}, None
    try:
        mine = dict(_parts(value, "value"))
    except Sharded:
        problem = f"the value holds a DTensor. {dtensors.ADVICE}"
    except Exception as error:
        problem = f"the value cannot be compared ({error!r}). Pass plain data or tensors."
    digest = _digest(repr(sorted(mine.items())).encode())
    with Call(group, "assert_same()", tag, one_line=True) as call:
        if call.exchange(digest, lambda low, high: low if low == high else None, problem):
            return
        agreed = call.exchange(mine, _agreement)
        places = sorted(place for place, text in agreed.items() if text is None)
        lines = [f"ranks hold different values, in {len(places)} of {len(agreed)} places"]
        state = group.state
        for place in places[:_SHOWN]:
            status = RankStatus(1 << state.rank, state.host, mine.get(place, "missing"), call.line)
            lines += [f"{place}:", reports.table(call.exchange([status], reports.merge_statuses))]
    lines.append("Make the value on one rank and share it with ctx.broadcast or ctx.from_leader.")
    raise CollectiveMismatch("\n".join(lines))


def fingerprint(value: Any) -> str:
    """A short text that is equal for equal values, in any process."""
    return _digest(repr(sorted(_parts(value, "value"))).encode())


def _agreement(low: dict[str, Any], high: dict[str, Any]) -> dict[str, Any]:
    return {k: low.get(k) if low.get(k) == high.get(k) else None for k in low.keys() | high.keys()}


def _digest(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _parts(value: Any, place: str) -> Iterator[tuple[str, str]]:
    """(where, what) for each leaf. Equal values give equal text, however they were built."""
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
    """One that pickles as its attributes, which equal objects need not do in the same bytes."""
    kind: Any = type(value)
    usual = kind.__reduce_ex__ is object.__reduce_ex__ and kind.__reduce__ is object.__reduce__
    customised = getattr(kind, "__getstate__", None) is not getattr(object, "__getstate__", None)
    return isinstance(value, types.SimpleNamespace) or (
        usual and not customised and kind.__new__ is object.__new__ and hasattr(value, "__dict__")
    )


def _text(leaf: Any) -> str:
    if dtensors.is_dtensor(leaf):
        raise Sharded
    if isinstance(leaf, torch.Tensor):
        plain = leaf.detach().to_dense()
        start = ", ".join(f"{number:.6g}" for number in plain.reshape(-1)[:3].tolist())
        start += ", ..." if plain.numel() > 3 else ""
        digest = _digest(raw_view(plain) if plain.numel() else b"")
        return f"{describe_tensor(plain)} ({start}) #{digest}"
    if isinstance(leaf, (set, frozenset)):
        return "{" + ", ".join(sorted(map(_text, leaf))) + "}"
    if leaf is None or isinstance(leaf, (bool, int, float, complex, str)):
        text = repr(leaf)
        return text if len(text) < 200 else f"{text[:60]}... #{_digest(text.encode())}"
    if hasattr(leaf, "__array_interface__"):
        leaf = leaf.copy()  # in C order
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.fast = True  # no memo, which would tell equal strings from identical ones
    pickler.dump(leaf)
    shown = type(leaf).__name__ if " at 0x" in repr(leaf) else repr(leaf)[:60]
    return f"{' '.join(shown.split())} #{_digest(file.getvalue())}"
