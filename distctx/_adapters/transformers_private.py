"""The parts of transformers' `save_pretrained` that it does not export."""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from typing import Any

import torch

from distctx._adapters.versions import require, require_in_source

_MODELING = "transformers.modeling_utils"


@functools.cache
def check() -> None:
    """Refuse a transformers that lacks what this module needs."""
    require(
        f"{_MODELING}:PreTrainedModel._auto_class",
        f"{_MODELING}:PreTrainedModel._keys_to_ignore_on_save",
        f"{_MODELING}:custom_object_save",
        f"{_MODELING}:remove_tied_weights_from_state_dict",
        f"{_MODELING}:revert_weight_conversion",
    )
    require_in_source(_MODELING, "_hf_peft_config_loaded")


def has_loaded_adapters(model: Any) -> bool:
    """Whether `add_adapter` or `load_adapter` has been called on the model."""
    check()
    return bool(getattr(model, "_hf_peft_config_loaded", False))


def save_own_code(model: Any, config: Any, folder: Path) -> None:
    """Copy the code of a model that is not one of transformers' own, and name it in `config`."""
    check()
    if model._auto_class is not None:
        importlib.import_module(_MODELING).custom_object_save(model, folder, config=config)


def ignored_on_save(model: Any) -> list[str]:
    """The names of the tensors that the model leaves out of its files."""
    check()
    return list(model._keys_to_ignore_on_save or ())


def names_to_save(model: Any, state: dict[str, torch.Tensor]) -> list[str]:
    """Return the keys of `state`, without those that the model ignores or that duplicate a tie."""
    ignored = ignored_on_save(model)
    state = {name: tensor for name, tensor in state.items() if name not in ignored}
    return list(
        importlib.import_module(_MODELING).remove_tied_weights_from_state_dict(state, model)
    )


def as_on_disk(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Undo the renaming, joining and splitting that `from_pretrained` does to a file's tensors."""
    check()
    return dict(importlib.import_module(_MODELING).revert_weight_conversion(model, state))
