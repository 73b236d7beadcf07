"""What `save_pretrained` would write for a transformers or PEFT model, without all of its weights.

Both libraries decide on names from a state dict. They are given one with no values, from which it
is learnt which tensors they want, and how they rename, split or join them.
"""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from distctx._adapters import transformers_private
from distctx.errors import CheckpointError
from distctx.training.state.deferred import Deferred

Tensors = Mapping[str, Deferred]
_Convert = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]


def is_transformers_model(model: nn.Module) -> bool:
    """Whether it is a `PreTrainedModel`. This imports nothing."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(model, kind)


def has_adapters(model: nn.Module) -> bool:
    """Whether its `save_pretrained` writes only PEFT adapters."""
    if isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ())):
        return True
    return is_transformers_model(model) and transformers_private.has_loaded_adapters(model)


def save_adapters(model: Any, tensors: Tensors, folder: Path) -> None:
    """Have PEFT write the adapters, which are small, into a local folder."""
    from peft import get_peft_model_state_dict

    state = _without_values(tensors)
    wanted = {
        id(tensor)
        for adapter in model.peft_config
        for tensor in get_peft_model_state_dict(model, dict(state), adapter).values()
    }
    for name, tensor in tensors.items():
        # By its name too, since some kinds of adapter are rearranged as they are saved.
        if id(state[name]) in wanted or model.peft_config.keys() & set(name.split(".")):
            state[name] = tensor.fetch().to("cpu", tensor.dtype)
    model.save_pretrained(folder, state_dict=state)


def is_base_of(folder: str, model: Any) -> bool:
    """Whether an adapter's config names `folder` as where its base model is."""
    bases = (each.base_model_name_or_path for each in model.peft_config.values())
    return any(base and Path(base).resolve() == Path(folder).resolve() for base in bases)


def save_configs(model: Any, tensors: Tensors, folder: Path) -> None:
    """Write a transformers model's configs, and any code of its own, into a local folder."""
    if getattr(model, "is_quantized", False):
        raise CheckpointError("the model is quantized. Call its save_pretrained in evaluating()")
    config = copy.deepcopy(model.config)
    dtypes = (each.dtype for each in tensors.values() if each.dtype.is_floating_point)
    config.dtype = str(next(dtypes, torch.float32)).removeprefix("torch.")
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    transformers_private.save_own_code(model, config, folder)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def as_on_disk(model: Any, tensors: Tensors) -> dict[str, Deferred]:
    """The tensors that transformers would write: each tied one once, and in the files' own form."""
    stand_ins = {id(tensor): torch.zeros(1) for tensor in tensors.values()}
    kept = transformers_private.names_to_save(
        model, {name: stand_ins[id(tensor)] for name, tensor in tensors.items()}
    )
    empty = _without_values({name: tensors[name] for name in kept})
    convert = functools.partial(transformers_private.as_on_disk, model)
    written, name_of = convert(dict(empty)), {id(tensor): name for name, tensor in empty.items()}
    renamed = {new: name_of[id(each)] for new, each in written.items() if id(each) in name_of}
    result = {new: tensors[old] for new, old in renamed.items()}

    unchanged = set(renamed.values())
    sources = {name: each for name, each in empty.items() if name not in unchanged}
    shapes = {name: each.shape for name, each in written.items() if name not in renamed}
    last_group: dict[str, torch.Tensor] = {}

    def fetch(name: str, group: list[str]) -> torch.Tensor:
        if name not in last_group:
            last_group.clear()
            last_group.update(convert({each: tensors[each].fetch().cpu() for each in group}))
        return last_group.pop(name)

    for group, outputs in _groups(sources, shapes, convert):
        for name, each in outputs.items():
            result[name] = Deferred(each.shape, each.dtype, functools.partial(fetch, name, group))
    return result


def _groups(
    sources: dict[str, torch.Tensor], shapes: Mapping[str, torch.Size], convert: _Convert
) -> Iterator[tuple[list[str], dict[str, torch.Tensor]]]:
    """The smallest sets of `sources` that can be converted apart, each with what it becomes.

    A conversion may join the tensors of a module, or of its children. So each tensor is tried
    alone, then those of each module, and so on up, until the results have the wanted `shapes`.
    """
    for levels in range(max((name.count(".") for name in sources), default=0) + 2):
        groups: dict[str, list[str]] = {}
        for name in sources:
            groups.setdefault(f".{name}".rsplit(".", levels)[0], []).append(name)
        try:
            results = [convert({name: sources[name] for name in each}) for each in groups.values()]
        except Exception:  # a conversion lacked one of its tensors, which can raise anything
            continue
        found = [(name, each.shape) for result in results for name, each in result.items()]
        if sorted(found) == sorted(shapes.items()):
            return zip(groups.values(), results, strict=True)
    raise CheckpointError("transformers does not convert the model's tensors alike each time")


def _without_values(tensors: Tensors) -> dict[str, torch.Tensor]:
    """A tensor on the `meta` device for each name."""
    return {n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in tensors.items()}
