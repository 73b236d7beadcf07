"""State that no one rank holds, in torch.distributed.checkpoint's format.

Its planner and writer are driven by our own collectives, which are checked and watched.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from distctx._internal import torch_private
from distctx.checkpoint import directory
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.leader import from_rank, on_every_rank
from distctx.collectives.objects import gather_objects, scatter_objects
from distctx.errors import CheckpointError
from distctx.training.named_state import Deferred

_METADATA = ".metadata"


def need_shared(group: Group, path: Path) -> None:
    """Refuse to go on if this rank cannot see `path`."""
    if not path.is_dir():
        raise CheckpointError(
            f"rank {group.state.rank} ({group.state.host}) cannot see {path}. Sharded state (ZeRO "
            "or FSDP) needs a directory that all ranks share"
        )


def write(
    group: Group, leader: int, what: str, partial: Path, tensors: Mapping[str, Any]
) -> directory.Listing:
    """Have every rank write its part of `tensors` below `partial`. `leader` gets the listing."""
    on_every_rank(group, what, lambda: need_shared(group, partial))
    mine = _tensors_to_write(group, tensors)
    folder, leads = partial / directory.SHARDS, group.rank == leader
    planner: Any = dcp.DefaultSavePlanner(flatten_state_dict=False)
    writer: Any = dcp.FileSystemWriter(folder)

    def plan() -> Any:
        planner.set_up_planner(state_dict=mine, is_coordinator=leads)
        writer.set_up_storage_writer(leads)
        return writer.prepare_local_plan(planner.create_local_plan())

    plans = gather_objects(
        Call(group, what, patient=True), on_every_rank(group, what, plan), leader
    )
    metadata = None
    if leads:
        plans, metadata = planner.create_global_plan(plans)
        plans = writer.prepare_global_plan(plans)
    final = planner.finish_plan(scatter_objects(Call(group, what, patient=True), plans, leader))

    def write_own() -> tuple[Any, directory.Listing]:
        results = writer.write_data(final, planner).wait()
        names = {f"{directory.SHARDS}/{result.storage_data.relative_path}" for result in results}
        return results, {name: directory.fingerprint(partial / name) for name in names}

    written = gather_objects(
        Call(group, what, patient=True), on_every_rank(group, what, write_own), leader
    )
    listing = {name: mark for _, files in written for name, mark in files.items()}

    def finish() -> None:
        writer.finish(metadata, [results for results, _ in written])
        for path in folder.iterdir():  # the index, and the empty files of ranks with no share
            if (name := f"{directory.SHARDS}/{path.name}") not in listing:
                listing[name] = directory.seal(path)

    from_rank(group, leader, what, finish)
    return listing


def _tensors_to_write(group: Group, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """FSDP2's shards stay where they are. ZeRO's are joined one by one, and given out whole."""
    mine = {key: value for key, value in tensors.items() if not isinstance(value, Deferred)}
    sizes = {
        key: value.shape.numel() * value.dtype.itemsize
        for key, value in tensors.items()
        if isinstance(value, Deferred)
    }
    loads = [0] * group.size
    for key in sorted(sizes, key=lambda key: (-sizes[key], key)):
        owner = loads.index(min(loads))
        loads[owner] += sizes[key]
        tensor = tensors[key].fetch()
        if owner == group.rank:
            mine[key] = tensor.cpu()
        del tensor
    return mine


class _MetadataUnpickler(pickle.Unpickler):
    """torch reads its index with plain pickle, which would run whatever is in it."""

    def find_class(self, module: str, name: str) -> Any:
        """Only what an index is made of."""
        if not torch_private.belongs_in_dcp_metadata(module, name):
            raise CheckpointError(
                f"the index of its shards names {module}.{name}, which could run code"
            )
        return super().find_class(module, name)


def read(folder: Path) -> dict[str, Deferred]:
    """Each stored tensor by name, to be read when it is needed."""
    with (folder / _METADATA).open("rb") as file:
        metadata = _MetadataUnpickler(file).load()
    reader: Any = dcp.FileSystemReader(folder)
    reader.set_up_storage_reader(metadata, True)

    def fetch(key: str, stored: Any) -> torch.Tensor:
        target = {key: torch.empty(stored.size, dtype=stored.properties.dtype, device="cpu")}
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner(target, metadata, True)
        reader.read_data(planner.create_local_plan(), planner).wait()
        return target[key]

    return {
        key: Deferred(stored.size, stored.properties.dtype, functools.partial(fetch, key, stored))
        for key, stored in metadata.state_dict_metadata.items()
    }
