"""`engine.export`: the leader writes the files, and requests each tensor from the other ranks."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import shutil
import tempfile
from collections.abc import Mapping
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
from distctx.errors import CheckpointError
from distctx.export import folder, pretrained
from distctx.training.model.holders import Holders
from distctx.training.model.wrappers import plain_name
from distctx.training.state import conventions, parts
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
    """Carry out `Engine.export`. `weights` is the result of `Strategy.weights`."""
    group, max_size = holders.group, folder.parse_size(max_shard_size)
    objects.named_barrier(group, _EXPORT, patient=True)
    with files.reporting(f"export to {location}"):
        parts.check_names(holders, weights)
        parts.check_ties(holders, weights)
    # The leader must know the shape and dtype of the tensors that only other ranks hold.
    outlines = once_for_tied(
        lambda _, each: Held(each.shape, each.dtype, None) if torch.is_tensor(each) else None,
        weights,
    )
    with Call(group, _EXPORT, patient=True) as call:
        of_parts = call.exchange(outlines if holders.owners else {}, operator.or_)

    def tell(message: str | RemoteError | None) -> Any:
        """Broadcast the leader's next message: a tensor's name, an error, or None when done."""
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
            dtype_of = conventions.casting_to(dtype, conventions.of_model(model))
            tensors = folder.as_deferred(once_for_tied(on_request, every), dtype_of)
            _write(storage, model, tensors, max_size)
    except Exception as error:
        if group.state.failure.error is None:
            tell(RemoteError.capture(error, group.state.rank))
        raise
    tell(None)


def _write(storage: Storage, model: nn.Module, tensors: dict[str, Deferred], max_size: int) -> None:
    """On the leader, write the export, and check that it has every trainable parameter."""
    written: set[int] = set()

    def tracked(name: str, tensor: Deferred) -> Deferred:
        def fetch() -> torch.Tensor:
            written.add(id(tensor))
            return tensor.fetch()

        return Deferred(tensor.shape, tensor.dtype, fetch)

    def check() -> None:
        named = model.named_parameters()
        for name in (plain_name(model, name) for name, p in named if p.requires_grad):
            if name in tensors and id(tensors[name]) not in written and name not in ignored:
                raise CheckpointError(
                    f"{name} is trained, but the model's save_pretrained leaves it out, so the "
                    "folder would lack it. Freeze it if it is not trained. For an adapter, list "
                    "it in modules_to_save. Or save engine.full_state_dict()"
                )

    ignored = pretrained.left_out_on_purpose(model)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        local = Path(name)
        with pretrained.as_plain(model):
            by_stem, can_shard = pretrained.save(model, once_for_tied(tracked, tensors), local)
        is_base = pretrained.has_adapters(model) and pretrained.is_base_of(storage.locate(), model)
        if "README.md" in storage.names():  # the user may have written the model's card
            (local / "README.md").unlink(missing_ok=True)
        every = _copies_of(local)
        for stem, own in by_stem.items():
            size = max_size if can_shard else math.inf
            every |= stack.enter_context(folder.weight_files(folder.without_ties(own), size, stem))
        folder.publish(storage, every, is_base, check)


def _copies_of(local: Path) -> folder.Files:
    """For each file in the local folder, a function that copies it into the export."""

    def copy(path: Path, file: BinaryIO) -> None:
        with path.open("rb") as source:
            shutil.copyfileobj(source, file)

    paths = (path for path in sorted(local.rglob("*")) if path.is_file())
    return {path.relative_to(local).as_posix(): functools.partial(copy, path) for path in paths}
