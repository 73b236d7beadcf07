"""Averaging the gradients of parameters that neither DDP's reducer nor FSDP looks after."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from distctx._adapters import dtensors
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.objects import gather_objects


def used_anywhere(parameters: Sequence[nn.Parameter], process_group: Any) -> list[nn.Parameter]:
    """Those that have a gradient on any rank, which they then have here too. Collective.

    One that only some ranks have used counts as zero on the others. One that no rank has used keeps
    no gradient, so that the optimizer passes over it, as it would in one process.
    """
    here = [parameter.grad is not None for parameter in parameters]
    flags = torch.tensor(here, dtype=torch.int32, device="cpu")
    flags = flags.to(parameters[0].device, non_blocking=True)
    dist.all_reduce(flags, group=process_group)
    if all(here):  # so there is no need to wait for the device
        return list(parameters)
    used = list(itertools.compress(parameters, flags.tolist()))
    for parameter in used:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    return used


def average_gradients(parameters: Sequence[nn.Parameter], process_group: Any) -> None:
    """Replace each one's dense gradient with the mean over the ranks, in one all-reduce."""
    gradients = [dtensors.local(p.grad) for p in parameters if p.grad is not None]
    if gradients and process_group.size() > 1:
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
        dist.all_reduce(flat.div_(process_group.size()), group=process_group)
        parts = flat.split([gradient.numel() for gradient in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view(gradient.shape))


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
