"""Averaging sparse gradients, which NCCL cannot reduce."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import nn

from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.objects import gather_objects


def sparse_parameters(model: nn.Module) -> list[torch.Tensor]:
    """The weights of the embeddings that have `sparse=True`, each once."""
    layers = (m for m in model.modules() if isinstance(m, (nn.Embedding, nn.EmbeddingBag)))
    return list({id(layer.weight): layer.weight for layer in layers if layer.sparse}.values())


def average_sparse_gradients(group: Group, parameters: Sequence[torch.Tensor]) -> None:
    """Gather every rank's rows, and add them up in rank order. Collective, if there are any."""
    if not parameters:
        return
    own = [parameter.grad for parameter in parameters]
    every = gather_objects(Call(group, "sharing sparse gradients"), own)
    for parameter, gradients in zip(parameters, zip(*every, strict=True), strict=True):
        # A tied weight's gradient may be dense on some ranks, and torch adds only sparse to dense.
        given = sorted((g for g in gradients if g is not None), key=lambda g: g.is_sparse)
        if given:
            parameter.grad = functools.reduce(torch.add, given) / group.size
