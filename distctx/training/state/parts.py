"""The state of a model whose ranks hold different parts, such as pipeline stages or experts.

If the parts keep the parameter names of the full model, checkpoints and exports treat them as one
model. What is saved then equals what one process would have saved, so it can be restored under any
other split.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.errors import CheckpointError
from distctx.training.model.holders import Holders
from distctx.training.model.replicas import checksum
from distctx.training.options import as_list
from distctx.training.state.deferred import whole


def own_part(holders: Holders, saved: Mapping[str, Any]) -> Mapping[str, Any]:
    """An engine's saved state, without what belongs to other ranks' parts of the model."""
    if not holders.elsewhere:
        return saved
    elsewhere = holders.elsewhere
    # An optimizer knows a tied weight by the name of its source, which another stage may have.
    renames = {
        s: name for name, s in holders.ties.items() if s in elsewhere and name not in elsewhere
    }

    def own_names(names: Iterable[str]) -> dict[str, str]:
        return {n: renames.get(n, n) for n in names if n in renames or n not in elsewhere}

    def own_optimizer(state: Mapping[str, Any]) -> dict[str, Any]:
        groups = [{**g, "params": list(own_names(g["params"]).values())} for g in state["groups"]]
        by_name = {own: state["state"][name] for name, own in own_names(state["state"]).items()}
        return {**state, "groups": groups, "state": by_name}

    model = {name: value for name, value in saved["model"].items() if name not in elsewhere}
    return {
        **saved,
        "model": model,
        "optimizer": list(map(own_optimizer, as_list(saved["optimizer"]))),
    }


@collective
def from_owner(holders: Holders, weights: Mapping[str, Any], name: str, what: str) -> Any:
    """Broadcast one entry of the full state dict from its owner. All ranks of the model call it."""
    value, members = whole(weights.get(name)), list(holders.group.members)
    owner = members.index(min(holders.owners[name]))
    sent = value.detach() if isinstance(value, torch.Tensor) else value
    call = Call(holders.group, what, patient=True)
    received = objects.broadcast_object(call, sent if holders.group.rank == owner else None, owner)
    return value if name in weights else received


def check_ties(holders: Holders, weights: Mapping[str, Any]) -> None:
    """Raise if weights that the model declares as tied differ between stages. Collective."""
    if name := _first_unequal(holders, weights, holders.ties):
        tied = " and ".join(sorted(each for each in holders.ties if holders.ties[each] == name))
        raise CheckpointError(
            f"the model ties {tied}, but its stages have different values, of which a loader would "
            "keep one. Add up their gradients before each update, or untie them with "
            "tie_word_embeddings=False"
        )


def check_names(holders: Holders, weights: Mapping[str, Any]) -> None:
    """Raise if the model's parts have different parameters under the same name. Collective."""
    if name := _first_unequal(holders, weights, {name: name for name in holders.colliding}):
        raise CheckpointError(
            f"several ranks have a {name} of their own, and a folder can hold only one. Give the "
            "parameters of each stage or expert the names that they have in the full model, as a "
            "ModuleDict does. Or save a checkpoint, which restores each rank's own"
        )


@collective
def _first_unequal(
    holders: Holders, weights: Mapping[str, Any], classes: Mapping[str, str]
) -> str | None:
    """Return the first class whose tensors are not all equal across the ranks, or None.

    `classes` maps the name of each tensor to check to its class: a name for the tensors that should
    be equal.
    """
    if not classes:
        return None
    found = set()
    for name in sorted(classes.keys() & weights.keys()):
        tensor = whole(weights[name])
        found.add((classes[name], tuple(tensor.shape), int(checksum(tensor))))
    with Call(holders.group, "comparing the parts of a model", patient=True) as call:
        kinds = sorted(kind for kind, _, _ in call.exchange(found, operator.or_))
    return next((kind for kind, after in itertools.pairwise(kinds) if kind == after), None)
