"""`engine.export`: the leader writes, and asks all ranks for each tensor when it needs it."""

from __future__ import annotations

import operator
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
from distctx.export import folder, pretrained
from distctx.training.model.holders import Holders
from distctx.training.state import parts
from distctx.training.state.deferred import Deferred, Held, whole
from distctx.training.state.named_state import once_for_tied

_EXPORT = "engine.export()"


@collective
def export(
    holders: Holders,
    model: nn.Module,
    weights: Mapping[str, Any],
    location: Location,
    dtype: torch.dtype | None,
    max_shard_size: int | str,
    storage_options: Mapping[str, Any] | None,
) -> None:
    """See `Engine.export`. `weights` are those of `Strategy.weights`."""
    group, max_size = holders.group, folder.parse_size(max_shard_size)
    objects.meet(group, _EXPORT, patient=True)
    with files.reporting(f"export to {location}"):
        parts.check_names(holders, weights)
        parts.check_ties(holders, weights)
    outlines = once_for_tied(lambda name, value: _outline(value), weights)
    with Call(group, _EXPORT, patient=True) as call:
        of_parts = call.exchange(outlines if holders.owners else {}, operator.or_)

    def tell(message: str | RemoteError | None) -> Any:
        """Pass on the leader's next word: a tensor's name, its error, or None when it is done."""
        return objects.broadcast_object(Call(group, _EXPORT, patient=True), message, 0)

    def bring_to_leader(name: str) -> Any:
        if min(holders.owners.get(name, group.members)) == group.members[0]:
            return whole(weights.get(name))
        return parts.from_owner(holders, weights, name, _EXPORT)

    def on_request(name: str, value: Any) -> Any:
        if isinstance(value, (Deferred, Held)) or dtensors.is_dtensor(value):
            return Deferred(value.shape, value.dtype, lambda: bring_to_leader(tell(name)))
        return value

    if group.rank != 0:
        while isinstance(message := tell(None), str):
            bring_to_leader(message)
        if message:
            raise message.rebuild()
        return
    every = {**of_parts, **weights}
    every.update({name: every[source] for name, source in holders.ties.items() if source in every})
    try:
        with files.reporting(f"export to {location}"):
            storage = files.storage_at(location, storage_options, group.state)
            tensors = folder.as_deferred(once_for_tied(on_request, every), dtype)
            _write(storage, model, tensors, max_size)
    except Exception as error:
        if group.state.failure.error is None:
            tell(RemoteError.capture(error, group.state.rank))
        raise
    tell(None)


def _outline(value: Any) -> Held | None:
    """What the leader must know of another part's tensor. Nothing else can be exported."""
    return Held(value.shape, value.dtype, None) if isinstance(value, torch.Tensor) else None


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
