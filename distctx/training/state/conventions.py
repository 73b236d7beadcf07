"""What a model's library expects of its exported weights.

A checkpoint stores these conventions too, so that `distctx export` can follow them.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from distctx._adapters import marks, opaque
from distctx.errors import CheckpointError
from distctx.training.model.wrappers import plain_name, unwrap

#: Gives the dtype in which to write a tensor, from its name and its own dtype.
DtypeOf = Callable[[str, torch.dtype], torch.dtype]


def of_model(model: nn.Module) -> dict[str, Any]:
    """Return the model's conventions as plain data, which is empty if it has none.

    "library" names the package whose `save_pretrained` writes the model. "uncast" lists fragments
    of the names of the tensors that keep their own dtype in an export. It has one list for each
    dtype that an export may ask for, and one under "any" that applies to all.
    """
    plain = unwrap(model)
    savers = (kind for kind in reversed(type(plain).__mro__) if "save_pretrained" in vars(kind))
    library = next((kind.__module__.partition(".")[0] for kind in savers), None)
    packed = [plain_name(model, n) for n, p in model.named_parameters() if opaque.is_opaque(p)]
    uncast = {"any": packed, **marks.kept_in_fp32(model)}
    found = {
        "library": "peft" if getattr(plain, "peft_config", None) else library,
        "uncast": {dtype: parts for dtype, parts in uncast.items() if parts},
    }
    return {key: value for key, value in found.items() if value}


def casting_to(wanted: torch.dtype | None, conventions: Mapping[str, Any]) -> DtypeOf:
    """Return a function that gives floats the `wanted` dtype, unless `conventions` exempt them."""
    uncast = conventions.get("uncast", {})
    parts = [*uncast.get("any", ()), *uncast.get(str(wanted), ())]
    kept = re.compile("|".join(re.escape(part).replace(r"\*", ".*") for part in parts) or "^$")
    return lambda name, own: (
        wanted if wanted and own.is_floating_point and not kept.search(name) else own
    )


def cast(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Cast `tensor` to `dtype`, and raise `CheckpointError` if a value would overflow.

    bfloat16 is not checked. It has the range of fp32, and only an extreme such as a mask's lowest
    value is rounded to infinity.
    """
    result = tensor.to(dtype)
    narrows = result is not tensor and 2 * torch.finfo(dtype).max < torch.finfo(tensor.dtype).max
    # A finite sum is the quickest proof. A sum can overflow by itself, so check each value then.
    if narrows and not (result.element_size() > 1 and result.sum().isfinite()):
        lost = result.float().isfinite().logical_not_().logical_and_(tensor.isfinite())
        if lost.any():
            raise CheckpointError(
                f"{name} has the value {tensor[lost][0].item():g}, which is too large for {dtype}. "
                "Choose bfloat16 or float32"
            )
    return result
