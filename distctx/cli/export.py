"""`distctx export`."""

from __future__ import annotations

import functools
from pathlib import PurePath

import torch

from distctx.checkpoint import files, locations
from distctx.checkpoint.directory import Directory
from distctx.checkpoint.storage import without_passwords
from distctx.checkpoint.weights import Weights, progress_bar, read_all, use_weights
from distctx.cli.tables import printable
from distctx.errors import UsageError
from distctx.export import folder

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def run(
    location: str, out: str, name: str | None, step: str | None, dtype: str | None, size: str
) -> int:
    """Write one model's whole weights to `out`, which is a folder or one file."""
    max_size, wanted = folder.parse_size(size), _DTYPES[dtype] if dtype else None
    path = locations.local_path(out)
    is_pickle = out.endswith((".pt", ".pth", ".bin"))
    if is_pickle or out.endswith(".safetensors"):
        write = functools.partial(_to_pickle if is_pickle else _to_one_file, out, wanted)
    elif out.endswith("/") or not PurePath(out).suffix or (path and path.is_dir()):
        write = functools.partial(_to_folder, out, wanted, max_size)
    else:
        raise UsageError(
            f"{out} says no format. End it with .safetensors or .pt, or with / for a folder."
        )
    with files.reporting(f"export {location}"):
        directory = Directory(locations.open_storage(location, None))
        chosen = int(step) if step and step.isdecimal() else step
        count = use_weights(directory, name, chosen, write, needs_all=not is_pickle)
    print(printable(f"wrote {count} tensors to {without_passwords(out)}"))
    return 0


def _to_folder(out: str, dtype: torch.dtype | None, max_size: int, weights: Weights) -> int:
    tensors = folder.without_ties(folder.as_deferred(weights, dtype))
    with folder.weight_files(tensors, max_size) as written:
        folder.publish(locations.open_storage(out, None), written)
    return len(tensors)


def _to_one_file(out: str, dtype: torch.dtype | None, weights: Weights) -> int:
    """A tied weight is written under each name, so that `load_state_dict` takes the file."""
    tensors = folder.as_deferred(weights, dtype)
    with progress_bar(sum(tensor.nbytes for tensor in tensors.values())) as progress:
        files.write_whole(
            out, None, None, lambda file: folder.write_safetensors(tensors, file, progress.update)
        )
    return len(tensors)


def _to_pickle(out: str, dtype: torch.dtype | None, weights: Weights) -> int:
    """`torch.save` needs all tensors at once."""
    state = read_all(weights, dtype)
    files.write_whole(out, None, None, functools.partial(files.write, state))
    return len(state)
