"""`distctx checkpoints` and `distctx export`."""

from __future__ import annotations

import json
import sys
from typing import Any, BinaryIO, cast

import torch
from tqdm import tqdm

from distctx.checkpoint import files, locations
from distctx.checkpoint.directory import Directory, Entry, pin_holders
from distctx.checkpoint.manifest import Damaged, Manifest
from distctx.checkpoint.weights import PROGRESS_DELAY, read_weights
from distctx.cli.tables import table
from distctx.errors import CheckpointError, UsageError


def show(location: str, as_json: bool) -> int:
    """List a directory's checkpoints. The exit status is 1 if any is damaged, or there is none."""
    with files.reporting(f"list {location}"):
        directory = Directory(locations.open_storage(location, None))
        entries = directory.entries()[::-1]
        manifests = directory.manifests(entries)
        holders = pin_holders(manifests)
        total = sum(map(_size, manifests.values()))
        with tqdm(total=total, unit="B", unit_scale=True, delay=PROGRESS_DELAY) as progress:
            rows = [_examine(directory, entry, holders, progress) for entry in entries]
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        print(table([("step", "size", "ranks", "pins", "state"), *map(_as_text, rows)]))
    else:
        print(f"there is no checkpoint in {location}", file=sys.stderr)
    return 0 if rows and all(row["whole"] for row in rows) else 1


def export(location: str, out: str, name: str | None, step: str | None) -> int:
    """Write one model's whole weights to the file `out`."""
    if not out.endswith((".safetensors", ".pt", ".pth", ".bin")):
        raise UsageError(f"{out} says no format. End it with .safetensors or .pt.")
    weights = read_weights(location, name, step=int(step) if step and step.isdecimal() else step)
    total = sum(value.nbytes for value in weights.values() if isinstance(value, torch.Tensor))

    def produce(file: BinaryIO) -> None:
        with tqdm.wrapattr(file, "write", total=total, delay=PROGRESS_DELAY) as counted:
            if out.endswith(".safetensors"):
                counted.write(_as_safetensors(weights))
            else:
                files.write(weights, cast(BinaryIO, counted))

    files.write_whole(out, None, None, produce)
    print(f"wrote {len(weights)} tensors to {out}")
    return 0


def _as_safetensors(weights: dict[str, Any]) -> bytes:
    """The format cannot tie, so a tied weight is written under each name, and loads anywhere."""
    from safetensors.torch import save

    tensors, seen = {}, set()
    for name, value in weights.items():
        if not isinstance(value, torch.Tensor):
            raise CheckpointError(f"{name} is no tensor, which safetensors needs. Export to .pt")
        address = value.untyped_storage().data_ptr()
        tensors[name] = (value.clone() if address in seen else value).contiguous()
        seen.add(address)
    return save(tensors, metadata={"format": "pt"})


def _size(manifest: Manifest) -> int:
    return sum(size for size, _ in manifest.files.values())


def _examine(
    directory: Directory, entry: Entry, holders: dict[str, Entry], progress: tqdm[Any]
) -> dict[str, Any]:
    row: dict[str, Any] = {"step": entry.step, "folder": entry.name, "whole": False}
    row.update(bytes=None, world_size=None, pinned=False, nan=None, problem=None)
    row["pins"] = sorted(name for name, holder in holders.items() if holder == entry)
    try:
        manifest = directory.manifest(entry)
        row.update(bytes=_size(manifest), world_size=manifest.world_size)
        row.update(pinned=manifest.pinned, nan=manifest.nan)
        for name, (size, _) in manifest.files.items():
            directory.verify(entry, manifest, [name])
            progress.update(size)
    except (Damaged, CheckpointError) as problem:
        return {**row, "problem": str(problem)}
    return {**row, "whole": True}


def _as_text(row: dict[str, Any]) -> tuple[str, ...]:
    size = "?" if row["bytes"] is None else tqdm.format_sizeof(row["bytes"], "B")
    pins = ", ".join(["pinned", *row["pins"]] if row["pinned"] else row["pins"]) or "-"
    state = "whole" if row["whole"] else f"damaged: {row['problem']}"
    if row["nan"]:
        state += f", with NaN in {row['nan']}"
    return str(row["step"]), size, str(row["world_size"] or "?"), pins, state
