"""Joining the states of a model's stages into the state of one model, without moving tensors.

Every rank gets the same tree, with an entry for each name that any stage has. A `Held` stands in
for each tensor, and the snapshot treats it as sharded, so one of the ranks that have the tensor
writes it. Only names that collide between stages are left for `differences` to deal with.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch

from distctx._adapters import dtensors
from distctx._internal import nested
from distctx._internal.stateful import Stateful
from distctx.checkpoint import differences
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.objects import fingerprint
from distctx.training.model.holders import Holders
from distctx.training.model.replicas import is_plain
from distctx.training.options import as_list
from distctx.training.state import parts
from distctx.training.state.deferred import Held


def joined(group: Group, held: Mapping[str, Stateful], state: Mapping[str, Any]) -> dict[str, Any]:
    """Join each model in a captured `state` whose stages are all in `group`. Collective."""
    result = dict(state)
    for name, each in held.items():
        holders = each.holders
        if holders and holders.names_differ and set(holders.layout.ranks) <= set(group.members):
            parts.check_ties(holders, state[name]["value"]["model"])
            result[name] = _StageJoiner(holders, state[name]).entry
    return result


class _StageJoiner:
    """Joins one engine's `entry` of a captured state with the entries of the other stages."""

    def __init__(self, holders: Holders, entry: Mapping[str, Any]) -> None:
        self._holders, value = holders, entry["value"]
        comparison = differences.compare(holders.stage, 0, {"": entry})
        writers = comparison.writers
        #: The paths at which this rank differs from its stage's first rank, as buffers may.
        self._differing = {p for p, own in comparison.digests.items() if writers.get(p, own) != own}
        self._wrapped: dict[int, Held] = {}
        self._outlines: dict[int, Held] = {}
        is_list = isinstance(value["optimizer"], list)
        optimizers = [
            self._optimizer(each, ("", "value", "optimizer", *[index] * is_list))
            for index, each in enumerate(as_list(value["optimizer"]))
        ]
        model = self._table(value["model"], ("", "value", "model"), {})
        optimizer = optimizers if is_list else next(iter(optimizers), None)
        self.entry = {**entry, "value": {**value, "model": model, "optimizer": optimizer}}
        if "frozen" in entry:
            self.entry["frozen"] = self._table(entry["frozen"], ("", "frozen"), {})

    def _optimizer(self, state: Mapping[str, Any], path: nested.Path) -> dict[str, Any]:
        """Join one optimizer's state.

        If the stages' parameter groups have different settings, each stage keeps its own groups,
        which are then saved as a difference between the ranks.
        """
        ties, groups = self._holders.ties, state["groups"]
        settings = fingerprint([{**group, "params": None} for group in groups])
        names = [dict.fromkeys(ties.get(n, n) for n in group["params"]) for group in groups]
        if agreed := self._exchange(path, (settings, names), _with_both_names):
            groups = [{**g, "params": list(n)} for g, n in zip(groups, agreed[1], strict=True)]
        by_name = self._table(state["state"], (*path, "state"), ties)
        return {**state, "groups": groups, "state": by_name}

    def _table(
        self, own: Mapping[str, Any], path: nested.Path, renames: Mapping[str, str]
    ) -> dict[str, Any]:
        """Join a dict whose keys are parameter names, so that it has the entries of all stages."""
        holders, mine, offered = self._holders, {}, {}
        for name, value in own.items():
            leaves = [leaf for _, leaf in nested.leaves(value) if isinstance(leaf, torch.Tensor)]
            is_single = len(holders.owners.get(name, ())) == 1 or name in holders.ties
            if is_single and all(is_plain(dtensors.local(leaf)) for leaf in leaves):
                outline = nested.map_leaves(self._outline, value)
                offered[renames.get(name, name)] = (holders.stage.members[0], outline)
                value = nested.map_leaves(self._held, value, (*path, name))
            mine[renames.get(name, name)] = value
        # Of a tie that several stages have under one name, the first stage's copy is written.
        every = self._exchange(path, offered, lambda low, high: {**low, **high, **low})
        theirs = {
            n: value for n, (stage, value) in every.items() if offered.get(n, [-1])[0] != stage
        }
        return {**dict.fromkeys(every), **mine, **theirs}

    def _outline(self, path: nested.Path, leaf: Any) -> Any:
        """What other stages get in place of a leaf. Tied tensors stay one object."""
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return self._outlines.setdefault(id(leaf), Held(leaf.shape, leaf.dtype, None))

    def _held(self, path: nested.Path, leaf: Any) -> Any:
        """What this rank keeps in place of a leaf. Tied tensors stay one object."""
        is_own = path in self._differing and not dtensors.is_dtensor(leaf)
        if is_own or not isinstance(leaf, torch.Tensor):
            return leaf
        return self._wrapped.setdefault(id(leaf), Held(leaf.shape, leaf.dtype, leaf))

    def _exchange(self, path: nested.Path, payload: Any, merge: Any) -> Any:
        with Call(self._holders.group, f"joining the stages' {path[-1]}", patient=True) as call:
            return call.exchange(payload, merge)


def _with_both_names(low: Any, high: Any) -> Any:
    """Merge two stages' group settings and parameter names. None if the settings differ."""
    if low and high and low[0] == high[0]:
        return low[0], list(map(operator.or_, low[1], high[1]))
    return None
