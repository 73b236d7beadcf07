"""Getting one model out of a checkpoint, in one process and with no context."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

from distctx._internal import frames, observer, terminal
from distctx.checkpoint import files, locations, sharded
from distctx.checkpoint.candidates import Candidates, check_step, warn
from distctx.checkpoint.directory import Directory
from distctx.checkpoint.files import StateFile
from distctx.checkpoint.history import STATE, Damaged, Entry, Manifest
from distctx.checkpoint.kinds import WEIGHTS_AT, weights_in
from distctx.checkpoint.locations import Location
from distctx.errors import CheckpointError, DivergenceWarning
from distctx.training.state.conventions import DtypeOf, cast
from distctx.training.state.deferred import Deferred, whole
from distctx.training.state.named_state import once_for_tied

#: How many shard files a reader keeps open. This is well within the usual limit of a process.
_MOST_OPEN = 256

T = TypeVar("T")
#: A model's state dict, in which tensors may be `Deferred`. Tied weights are one object.
Weights = Mapping[str, Any]


def read_weights(
    directory_or_url: Location,
    name: str | None = None,
    *,
    step: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Read one model's full state dict from a checkpoint, onto the CPU.

    This needs only one process and no context, whichever backend wrote the checkpoint. The
    optimizer's state is not read.

    Args:
        directory_or_url: The directory that was given to `ctx.checkpoints`, or the folder of one
            checkpoint in it.
        name: The name of the engine or model in the saved state. You can leave it out if the
            checkpoint has only one.
        step: The step, or the name of a pin. The default is what `restore()` would choose.
        storage_options: Passed to fsspec's file system, for a URL.

    Raises:
        CheckpointError: There is no such checkpoint or model, or every such checkpoint is damaged.
    """
    directory_or_url = observer.current.location(directory_or_url, is_read=True)
    with files.reporting(f"read weights from {directory_or_url}"):
        directory = Directory(locations.open_storage(directory_or_url, storage_options))
        return use_weights(directory, name, step, lambda weights, _: read_all(weights))


def use_weights(
    directory: Directory,
    name: str | None,
    step: int | str | None,
    use: Callable[[Weights, Mapping[str, Any]], T],
    needs_all: bool = False,
) -> T:
    """Return `use(weights, conventions)` for one model, whose tensors are read as they are fetched.

    If the checkpoint proves to be damaged, or is pruned in the meantime, `use` is called again with
    the next one. See `read_weights` for `name` and `step`. With `needs_all`, it is an error if the
    checkpoint has left frozen parameters out, or if trained parameters differed between the ranks.
    """
    wanted = step if step is None or isinstance(step, str) else check_step(step)
    candidates = Candidates(directory, wanted)
    while candidate := candidates.next():
        entry, manifest = candidate
        try:
            result = _use_checkpoint(directory, entry, manifest, name, use, needs_all)
        except Exception as error:
            if candidates.should_skip(entry, error):
                continue
            raise
        warn(candidates.nan_warning(manifest))
        return result
    raise CheckpointError("there is no checkpoint")


def _use_checkpoint(
    directory: Directory,
    entry: Entry,
    manifest: Manifest,
    name: str | None,
    use: Callable[[Weights, Mapping[str, Any]], T],
    needs_all: bool,
) -> T:
    """`use_weights` for one checkpoint.

    Verifying the checksums of the files would mean reading all of them, optimizer state included.
    So each tensor's own checksum is verified as the tensor is read.
    """
    storage = directory.storage
    shards = sharded.ShardReader(storage, entry, manifest, verify=True)
    directory.check_sizes(entry, manifest)
    try:
        with contextlib.ExitStack() as stack:
            archive = StateFile(stack.enter_context(storage.open(entry.file(STATE))), verify=True)
            if archive.content.get("seal", "") != manifest.seal:
                raise Damaged(f"{STATE} is not this checkpoint's")
            for each in manifest.shard_files[:_MOST_OPEN]:
                shards.open_files[each] = stack.enter_context(storage.open(entry.file(each)))
            name = _find_model(archive.content["state"], name)
            saved = archive.content["state"][name]
            _check_has_all(saved, needs_all)
            weights = archive.load(weights_in(saved), lambda path: len(path) == 1)
            if keys := archive.content["sharded"]:
                directory.verify(entry, manifest, [shards.index])
            _check_is_one_model(archive.content.get("differences"), name, needs_all)
            weights = shards.put_in(weights, keys, (name, *WEIGHTS_AT[saved["kind"]]))
            return use(weights, saved.get("conventions", {}))
    except (Damaged, CheckpointError, ConnectionError):
        raise
    except Exception:
        directory.verify(entry, manifest, manifest.files)  # damage can raise anything in a parser
        raise


def _check_is_one_model(differences: Mapping[str, Any] | None, name: str, needs_all: bool) -> None:
    if differences and (differences["trained"] or "").startswith(f"{name}/"):
        if needs_all:
            raise CheckpointError(
                f"{differences['trained']} differed between the ranks, so the leader's weights are "
                "not the full model. If they are enough for you, export to a .pt file"
            )
        frames.warn(
            f"{differences['trained']} differed between the ranks, and these weights are the "
            "leader's. To get each rank's own, restore on the same number of ranks.",
            DivergenceWarning,
        )


def _check_has_all(saved: Mapping[str, Any], needs_all: bool) -> None:
    if left_out := saved.get("frozen"):
        problem = f"it was saved with skip_frozen=True, and lacks {len(left_out)} frozen parameters"
        if needs_all:
            raise CheckpointError(f"{problem}. Restore it into its model, and call engine.export")
        frames.warn(f"{problem}. Load the rest into the base model, with strict=False.")


def read_all(weights: Weights, dtype_of: DtypeOf = lambda _, own: own) -> dict[str, Any]:
    """Read all of `weights` into memory, and cast each tensor to what `dtype_of` returns."""
    sizes = {id(value): value.nbytes for value in weights.values() if isinstance(value, Deferred)}
    with terminal.progress("reading weights", sum(sizes.values())) as advance:

        def read(key: str, value: Any) -> Any:
            tensor = whole(value)
            advance(sizes.get(id(value), 0))
            is_tensor = isinstance(tensor, torch.Tensor)
            return cast(key, tensor, dtype_of(key, tensor.dtype)) if is_tensor else tensor

        return once_for_tied(read, weights)


def _find_model(state: Mapping[str, Any], name: str | None) -> str:
    """The name of the model to read: `name`, or by default that of the only model in `state`."""
    models = [key for key, each in state.items() if each["kind"] in WEIGHTS_AT]
    if name is None and len(models) == 1:
        return models[0]
    if name is None or name not in models:
        problem = "no name was given" if name is None else f"{name!r} is not a model"
        raise CheckpointError(f"{problem}, and the models in the checkpoint are {models}")
    return name
