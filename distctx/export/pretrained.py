"""Writing what a model's own `save_pretrained` would, without holding all weights in memory.

Libraries choose names and files from a state dict. So they are given a state dict without the real
values. The result shows which tensors they want, and how they rename, split or join them.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import shutil
import statistics
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from distctx._adapters import dtensors, transformers_private
from distctx._internal.patches import Patches
from distctx.errors import CheckpointError
from distctx.training.model.wrappers import outermost_wrappers
from distctx.training.state.deferred import Deferred
from distctx.training.state.named_state import once_for_tied

Tensors = Mapping[str, Deferred]
_Convert = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]


#: A stand-in tensor holds this value and its number, so that no real tensor is mistaken for one.
_MARK = 0x64697374637478


def save(model: Any, tensors: Tensors, folder: Path) -> tuple[dict[str, Tensors], bool]:
    """Write all of the model's files into a local folder, except for its large weights.

    Returns:
        The weights that are still to be written, by the name of their file without its suffix, and
        whether such a file may be split into shards.
    """
    if has_adapters(model):
        _save_adapters(model, tensors, folder)
        return {}, False
    if not hasattr(type(model), "save_pretrained"):
        return {"model": tensors}, True
    if is_transformers_model(model) and not getattr(model, "is_quantized", False):
        _save_configs(model, tensors, folder)
        return {"model": _as_on_disk(model, tensors)}, True
    by_stem = _learn_files(model, tensors, folder)
    if not by_stem:  # the method needs the real values, so the leader must hold all of them
        shutil.rmtree(folder)
        _call_own_save(model, once_for_tied(lambda _, each: each.fetch().cpu(), tensors), folder)
    return by_stem, "max_shard_size" in inspect.signature(type(model).save_pretrained).parameters


@contextlib.contextmanager
def as_plain(model: nn.Module) -> Iterator[None]:
    """Temporarily remove wrappers and FSDP's subclasses, because libraries save class names."""
    inside = {outer: inner for inner, outer in outermost_wrappers(model).items()}
    with contextlib.ExitStack() as stack:
        for _, module in dtensors.sharded_modules(model):
            stack.callback(setattr, module, "__class__", type(module))
            module.__class__ = type(module).__bases__[-1]
        for parent in list(model.modules()):
            for name, child in list(parent.named_children()):
                if child in inside:
                    stack.callback(setattr, parent, name, child)
                    setattr(parent, name, inside[child])
        yield


def _learn_files(model: Any, tensors: Tensors, folder: Path) -> dict[str, Tensors]:
    """Let the model save a numbered stand-in for each tensor, and see which file each ends up in.

    The result is empty unless the stand-ins that are saved reach safetensors files unchanged.
    """
    every = list(tensors.values())
    numbers = {id(tensor): number for number, tensor in enumerate(every)}
    stand_ins = once_for_tied(lambda _, each: torch.tensor([_MARK, numbers[id(each)]]), tensors)
    by_stem: dict[str, Tensors] = {}
    try:
        _call_own_save(model, stand_ins, folder)
        for path in folder.rglob("*.safetensors"):
            found = {name: each.tolist() for name, each in load_file(path).items()}
            if any(mark != _MARK for mark, _ in found.values()):
                return {}
            stem = path.relative_to(folder).with_suffix("").as_posix()
            by_stem[stem] = {name: every[number] for name, (_, number) in found.items()}
            path.unlink()
    except Exception:  # the method has computed with the stand-ins, which can raise anything
        return {}
    placed = {id(tensor) for own in by_stem.values() for tensor in own.values()}
    others = (path for path in folder.rglob("*.*") if path.suffix not in (".json", ".md"))
    # A tensor that is in no safetensors file may be in one of those other files.
    return {} if placed != numbers.keys() and any(others) else by_stem


def _call_own_save(model: Any, state: Mapping[str, torch.Tensor], folder: Path) -> None:
    """Call `save_pretrained` while the model and its submodules seem to have the given `state`."""

    def save(module: Any, own: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        method = type(module).save_pretrained
        if "state_dict" in inspect.signature(method).parameters:
            kwargs = {**kwargs, "state_dict": kwargs.get("state_dict") or dict(own)}
        return method(module, *args, **kwargs)

    folder.mkdir(exist_ok=True)
    patches = Patches()
    try:
        for name, module in model.named_modules():
            if hasattr(type(module), "save_pretrained"):
                prefix = f"{name}.".lstrip(".")
                own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
                patches.set_attribute(module, "state_dict", lambda *_, own=own, **__: dict(own))
                patches.set_attribute(
                    module, "save_pretrained", functools.partial(save, module, own)
                )
        model.save_pretrained(str(folder))
    finally:
        patches.undo()


def left_out_on_purpose(model: nn.Module) -> Collection[str]:
    """The names that a transformers model says not to save."""
    return transformers_private.ignored_on_save(model) if is_transformers_model(model) else ()


def is_transformers_model(model: nn.Module) -> bool:
    """Whether `model` is a `PreTrainedModel`. This does not import transformers."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(model, kind)


def has_adapters(model: nn.Module) -> bool:
    """Whether the model's `save_pretrained` writes only PEFT adapters."""
    if isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ())):
        return True
    return is_transformers_model(model) and transformers_private.has_loaded_adapters(model)


def _save_adapters(model: Any, tensors: Tensors, folder: Path) -> None:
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
            state[name] = tensor.fetch().cpu()
    model.save_pretrained(folder, state_dict=state)
    if not all(map(load_file, folder.rglob("*.safetensors"))):
        raise CheckpointError("PEFT has found no tensors of an adapter in the model's state")


def is_base_of(folder: str, model: Any) -> bool:
    """Whether an adapter's config names `folder` as the location of its base model."""
    bases = (each.base_model_name_or_path for each in model.peft_config.values())
    return any(base and Path(base).resolve() == Path(folder).resolve() for base in bases)


def _save_configs(model: Any, tensors: Tensors, folder: Path) -> None:
    """Write a transformers model's configs, and any code of its own, into a local folder."""
    config = copy.deepcopy(model.config)
    dtypes = [each.dtype for each in tensors.values() if each.dtype.is_floating_point]
    config.dtype = str(statistics.mode(dtypes or [torch.float32])).removeprefix("torch.")
    config.architectures = [type(model).__name__]
    transformers_private.save_own_code(model, config, folder)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def _as_on_disk(model: Any, tensors: Tensors) -> dict[str, Deferred]:
    """The tensors that transformers would write, in its on-disk form and with tied ones once."""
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
    """The smallest sets of `sources` that can be converted separately, each with its results.

    A conversion may join the tensors of a module, or of its children. So each tensor is tried
    alone, then the tensors of each module together, and so on upwards, until the results have the
    wanted `shapes`.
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
    raise CheckpointError("transformers converts the model's tensors differently each time")


def _without_values(tensors: Tensors) -> dict[str, torch.Tensor]:
    """A tensor on the `meta` device for each name."""
    return {n: torch.empty(t.shape, dtype=t.dtype, device="meta") for n, t in tensors.items()}
