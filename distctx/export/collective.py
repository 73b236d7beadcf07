"""`engine.export`: the leader writes, and asks all ranks for each tensor when it needs it."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import nn

from distctx._adapters import dtensors
from distctx._internal.remote_error import RemoteError
from distctx.checkpoint import files
from distctx.checkpoint.locations import Location
from distctx.checkpoint.storage import Storage
from distctx.collectives import objects
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.errors import UsageError
from distctx.export import folder, pretrained
from distctx.training.state.deferred import Deferred, whole
from distctx.training.state.named_state import once_for_tied

_EXPORT = "engine.export()"


@collective
def export(
    group: Group,
    model: nn.Module,
    weights: Mapping[str, Any],
    location: Location,
    dtype: torch.dtype | None,
    max_shard_size: int | str,
    storage_options: Mapping[str, Any] | None,
) -> None:
    """See `Engine.export`. `weights` are those of `Strategy.weights`."""
    max_size = folder.parse_size(max_shard_size)
    for name, value in weights.items():
        ranks = value.device_mesh.mesh.flatten().tolist() if dtensors.is_dtensor(value) else ()
        if not set(ranks) <= set(group.members):
            raise UsageError(
                f"{name} is tensor-parallel, so several engines hold the model together. Save a "
                "checkpoint through the whole job's context, and run `distctx export` on it."
            )
    objects.meet(group, _EXPORT, patient=True)

    def tell(message: str | RemoteError | None) -> Any:
        """Pass on the leader's next word: a tensor's name, its error, or None when it is done."""
        return objects.broadcast_object(Call(group, _EXPORT, patient=True), message, 0)

    def fetch(name: str) -> Any:
        return whole(weights[tell(name)])

    def on_request(name: str, value: Any) -> Any:
        if isinstance(value, Deferred) or dtensors.is_dtensor(value):
            return Deferred(value.shape, value.dtype, functools.partial(fetch, name))
        return value

    if group.rank != 0:
        while isinstance(message := tell(None), str):
            whole(weights[message])
        if message:
            raise message.rebuild()
        return
    try:
        with files.reporting(f"export to {location}"):
            storage = files.storage_at(location, storage_options, group.state)
            tensors = folder.as_deferred(once_for_tied(on_request, weights), dtype)
            _write(storage, model, tensors, max_size)
    except Exception as error:
        if group.state.failure.error is None:
            tell(RemoteError.capture(error, group.state.rank))
        raise
    tell(None)


def _write(storage: Storage, model: nn.Module, tensors: dict[str, Deferred], max_size: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        local = Path(name)
        if pretrained.has_adapters(model):
            pretrained.save_adapters(model, tensors, local)
            if "README.md" in storage.names():  # the user may have written the model's card
                (local / "README.md").unlink(missing_ok=True)
            is_base = pretrained.is_base_of(storage.locate(), model)
            folder.publish(storage, _copies_of(local), is_base)
            return
        if pretrained.is_transformers_model(model):
            pretrained.save_configs(model, tensors, local)
            tensors = pretrained.as_on_disk(model, tensors)
        with folder.weight_files(folder.without_ties(tensors), max_size) as weights:
            folder.publish(storage, {**_copies_of(local), **weights})


def _copies_of(local: Path) -> folder.Files:
    def copier(path: Path) -> Callable[[BinaryIO], object]:
        return lambda file: file.write(path.read_bytes())

    paths = (path for path in sorted(local.rglob("*")) if path.is_file())
    return {path.relative_to(local).as_posix(): copier(path) for path in paths}
