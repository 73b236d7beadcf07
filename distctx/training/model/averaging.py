"""Averaging the gradients of parameters that neither DDP's reducer nor FSDP looks after."""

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
    """The indices of the parameters that no rank has used, given those that this one has not.

    A parameter that only some ranks have used counts as zero on the others. One that no rank has
    used must keep no gradient, so that the optimizer passes over it, as it would in one process.
    The host knows which it has used, so the ranks compare that between their hosts. An all-reduce
    of flags on the device would make each of them wait for its device to read the result.
    """
    with call:
        unused: set[int] = call.exchange(unused_here, operator.and_)
    return unused


def used_anywhere(call: Call, parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Those that have a gradient on any rank, which they then have here too. It enters `call`."""
    unused_here = {index for index, parameter in enumerate(parameters) if parameter.grad is None}
    unused = unused_everywhere(call, unused_here)
    for index in unused_here - unused:
        parameters[index].grad = torch.zeros_like(parameters[index])
    return [parameter for index, parameter in enumerate(parameters) if index not in unused]


def average_by_hand(
    group: Group, model: nn.Module, parameters: Sequence[torch.Tensor], what: str
) -> None:
    """Make the gradients of some of a model's parameters the means over the ranks. Collective."""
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
    """Gather every rank's rows, which NCCL cannot reduce, and add them up. Collective, if any."""
    if not parameters:
        return
    own = [parameter.grad for parameter in parameters]
    every = gather_objects(Call(group, "sharing sparse gradients"), own)
    for parameter, gradients in zip(parameters, zip(*every, strict=True), strict=True):
        # A tied weight's gradient may be dense on some ranks, and torch adds only sparse to dense.
        given = sorted((g for g in gradients if g is not None), key=lambda g: g.is_sparse)
        if given:
            parameter.grad = functools.reduce(torch.add, given) / group.size
