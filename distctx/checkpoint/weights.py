"""Getting one model out of a checkpoint, in one process and with no context."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tqdm import tqdm

from distctx._internal import nested
from distctx.checkpoint import files, locations, sharded
from distctx.checkpoint.archive import Archive
from distctx.checkpoint.candidates import Candidates, check_step, warn
from distctx.checkpoint.directory import Directory, Entry, entry_named
from distctx.checkpoint.locations import Location
from distctx.checkpoint.manifest import STATE, Damaged, Manifest
from distctx.errors import CheckpointError
from distctx.training.state.deferred import Deferred, whole
from distctx.training.state.named_state import once_for_tied

#: Work that is over sooner than this, in seconds, shows no progress bar.
PROGRESS_DELAY = 2.0


def read_weights(
    directory_or_url: Location,
    name: str | None = None,
    *,
    step: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """One model's state dict, whole and on the CPU, whatever wrote the checkpoint.

    It needs one process and no context. The optimizer's state is not read.

    Args:
        directory_or_url: What `ctx.checkpoints` was given, or one checkpoint's own folder.
        name: The name of the engine or model in the state. It may be left out if there is one.
        step: The step, or the name of a pin. The default is what `restore()` would choose.
        storage_options: Passed to fsspec's file system, for a URL.

    Raises:
        CheckpointError: There is no such checkpoint or model, or none that is whole.
    """
    wanted: int | str | Entry | None = step
    if step is not None and not isinstance(step, str):
        wanted = check_step(step)
    location, (parent, last) = directory_or_url, locations.split(directory_or_url)
    if step is None and (entry := entry_named(last)):
        location, wanted = parent, entry
    with files.reporting(f"read weights from {directory_or_url}"):
        directory = Directory(locations.open_storage(location, storage_options))
        candidates = Candidates(directory, wanted)
        while candidate := candidates.next():
            try:
                weights = _read(directory, *candidate, name)
            except Damaged as damage:
                candidates.reject(candidate[0], damage)
                continue
            warn(candidates.about_nan(candidate[1]))
            return weights
        raise CheckpointError("there is no checkpoint")


def _read(
    directory: Directory, entry: Entry, manifest: Manifest, name: str | None
) -> dict[str, Any]:
    """The files' checksums would need all of them read, so each tensor's own is checked."""
    directory.check_sizes(entry, manifest)
    with directory.storage.open(entry.file(STATE)) as file:
        archive = Archive(file)
        path, weights = _find_model(archive.content["state"], name)
        weights = archive.load(weights, lambda path: len(path) == 1)
        keys = archive.content["sharded"]
        if keys:
            directory.verify(entry, manifest, [sharded.INDEX])
        weights = sharded.put_in(weights, keys, directory.storage, entry.name, path, verify=True)
        sizes = {id(value): _size(value) for value in weights.values()}
        total = sum(sizes.values())
        with tqdm(total=total, unit="B", unit_scale=True, delay=PROGRESS_DELAY) as progress:

            def read(key: str, value: Any) -> Any:
                tensor = whole(value)
                progress.update(sizes[id(value)])
                return tensor

            return once_for_tied(read, weights)


def _find_model(state: Mapping[str, Any], name: str | None) -> tuple[nested.Path, Any]:
    models = [key for key, each in state.items() if each["kind"] in ("engine", "model")]
    if name is None and len(models) == 1:
        (name,) = models
    if name not in models:
        problem = "no name was given" if name is None else f"{name!r} is no model"
        raise CheckpointError(f"{problem}, and the models in it are {models}")
    assert name is not None
    value = state[name]["value"]
    if state[name]["kind"] == "engine":
        return (name, "value", "model"), value["model"]
    return (name, "value"), value


def _size(value: Any) -> int:
    return value.shape.numel() * value.dtype.itemsize if isinstance(value, Deferred) else 0
