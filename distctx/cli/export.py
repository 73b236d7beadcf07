"""`distctx export`: write the weights of a model in a checkpoint to a folder or a file."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import torch

from distctx._internal import terminal
from distctx.checkpoint import files, locations
from distctx.checkpoint.directory import Directory
from distctx.checkpoint.storage import without_passwords
from distctx.checkpoint.weights import Weights, read_all, use_weights
from distctx.cli.tables import printable
from distctx.errors import CheckpointError, UsageError
from distctx.export import folder
from distctx.training.state import conventions
from distctx.training.state.conventions import DtypeOf

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def run(
    location: str, out: str, name: str | None, step: str | None, dtype: str | None, size: str
) -> int:
    """Write one model's full weights to `out`, which is a folder or a single file."""
    max_size, wanted = folder.parse_size(size), _DTYPES[dtype] if dtype else None
    path = locations.local_path(out)
    is_pickle = out.endswith((".pt", ".pth", ".bin"))
    if is_pickle or out.endswith(".safetensors"):
        write = functools.partial(_to_pickle if is_pickle else _to_one_file, out)
    elif out.endswith("/") or not PurePath(out).suffix or (path and path.is_dir()):
        write = functools.partial(_to_folder, out, max_size)
    else:
        raise UsageError(
            f"{out} says no format by its ending. End it with .safetensors or .pt for one file, or "
            "with / for a folder."
        )

    def use(weights: Weights, found: Mapping[str, Any]) -> int:
        if write.func is _to_folder:
            _check_needs_no_library(weights, found)
        return write(conventions.casting_to(wanted, found), weights)

    with files.reporting(f"export {location}"):
        directory = Directory(locations.open_storage(location, None))
        chosen = int(step) if step and step.isdecimal() else step
        count = use_weights(directory, name, chosen, use, needs_all=not is_pickle)
    print(printable(f"wrote {count} tensors to {without_passwords(out)}"))
    return 0


def _check_needs_no_library(weights: Weights, found: Mapping[str, Any]) -> None:
    """Raise if the model's library could not load a plain folder of safetensors files.

    Of the libraries that have a `save_pretrained`, only transformers can.
    """
    # Checkpoints of earlier releases do not name their library.
    has_adapter = any(".base_layer." in name for name in weights)
    library = found.get("library", "peft" if has_adapter else "transformers")
    if library != "transformers":
        raise CheckpointError(
            f"the model is one of {library}, which would not load such a folder. Restore the "
            "checkpoint into the model, and call engine.export. Or export its state dict to one "
            ".safetensors file"
        )


def _to_folder(out: str, max_size: int, dtype_of: DtypeOf, weights: Weights) -> int:
    tensors = folder.without_ties(folder.as_deferred(weights, dtype_of))
    with folder.weight_files(tensors, max_size) as written:
        folder.publish(locations.open_storage(out, None), written)
    return len(tensors)


def _to_one_file(out: str, dtype_of: DtypeOf, weights: Weights) -> int:
    """Write one safetensors file, with a tied weight under each name for `load_state_dict`."""
    tensors = folder.as_deferred(weights, dtype_of)
    with terminal.progress("exporting", sum(each.nbytes for each in tensors.values())) as advance:
        files.write_whole(
            out, None, None, lambda file: folder.write_safetensors(tensors, file, advance)
        )
    return len(tensors)


def _to_pickle(out: str, dtype_of: DtypeOf, weights: Weights) -> int:
    """Write one file with `torch.save`, which needs all tensors in memory at once."""
    state = read_all(weights, dtype_of)
    files.write_whole(out, None, None, functools.partial(files.write, state))
    return len(state)
