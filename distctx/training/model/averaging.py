"""Averaging the gradients of parameters that neither DDP's reducer nor FSDP manages."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import torch
from torch import nn

from distctx._adapters import dtensors
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.collectives.objects import gather_objects
from distctx.collectives.reduce import reduce


@collective
def unused_everywhere(call: Call, unused_here: set[int]) -> set[int]:
    """Return the indices of the parameters that no rank has used, given those unused on this rank.

    If only some ranks have used a parameter, its gradient counts as zero on the others. If no rank
    has used it, its `grad` must stay None, so that the optimizer skips it as it would in one
    process. The ranks compare this on the host, because an all-reduce of flags on the device would
    make each of them wait for its device to read the result.
    """
    with call:
        unused: set[int] = call.exchange(unused_here, operator.and_)
    return unused


def used_anywhere(call: Call, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the parameters that have a gradient on any rank. This enters `call`.

    Any of them that has no gradient on this rank gets one of zeros.
    """
    unused_here = {index for index, parameter in enumerate(parameters) if parameter.grad is None}
    unused = unused_everywhere(call, unused_here)
    for index in unused_here - unused:
        parameters[index].grad = torch.zeros_like(parameters[index])
    return [parameter for index, parameter in enumerate(parameters) if index not in unused]


def average_by_hand(
    group: Group, model: nn.Module, parameters: Sequence[torch.Tensor], what: str
) -> None:
    """Average the gradients of some of a model's parameters over the ranks. Collective."""
    sparse = set(map(id, sparse_parameters(model)))
    used = used_anywhere(Call(group, what), [p for p in parameters if id(p) not in sparse])
    gradients = [dtensors.local(p.grad) for p in used if p.grad is not None]
    reduce(group, gradients, "mean", None, None, True, what)
    average_sparse_gradients(group, [p for p in parameters if id(p) in sparse])


def sparse_parameters(model: nn.Module) -> list[torch.Tensor]:
    """The weights of the embeddings that have `sparse=True`, each once."""
    layers = (m for m in model.modules() if isinstance(m, (nn.Embedding, nn.EmbeddingBag)))
    return list({id(layer.weight): layer.weight for layer in layers if layer.sparse}.values())


def average_sparse_gradients(group: Group, parameters: Sequence[torch.Tensor]) -> None:
    """Average sparse gradients by gathering them, because NCCL cannot all-reduce them.

    This is collective, unless `parameters` is empty.
    """
    if not parameters:
        return
    own = [parameter.grad for parameter in parameters]
    every = gather_objects(Call(group, "sharing sparse gradients"), own)
    for parameter, gradients in zip(parameters, zip(*every, strict=True), strict=True):
        # A tied weight's gradient may be dense on some ranks, and torch adds only sparse to dense.
        given = sorted((g for g in gradients if g is not None), key=lambda g: g.is_sparse)
        if given:
            parameter.grad = functools.reduce(torch.add, given) / group.size
