"""Saving a run's whole state at a step, and resuming from the newest one."""

from __future__ import annotations

import functools
import io
import logging
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from distctx._internal import nested, random_state
from distctx._internal.stateful import Stateful
from distctx.checkpoint import directory, files
from distctx.checkpoint.stateful import pick, statefuls
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.collectives.leader import from_rank, on_every_rank
from distctx.collectives.objects import gather_objects, scatter_objects
from distctx.errors import CheckpointError, UsageError
from distctx.training import divergence
from distctx.training.named_state import Deferred, is_dtensor, once_for_tied
from distctx.transport.packing import raw_bytes

logger = logging.getLogger("distctx")

_SAVE, _RESTORE = "checkpoints.save()", "checkpoints.restore()"


class Checkpoints:
    """Saves a run's state in one directory, and resumes from it. `ctx.checkpoints` makes one."""

    def __init__(
        self,
        group: Group,
        root: str | os.PathLike[str],
        state: Mapping[str, Any],
        per_rank: Mapping[str, Any],
        keep: int | None,
        writer: int,
    ) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise UsageError(f"keep={keep!r} would keep nothing. Give 1 or more, or None for all.")
        for objects in (state, per_rank):
            statefuls(objects)
        self._group, self._root = group, Path(root).expanduser().absolute()
        self._state, self._per_rank, self._keep = state, per_rank, keep
        #: The rank that reads and writes everything but shards.
        self._writer = writer
        self._damaged: set[Path] = set()
        self._warned_of_later = False

    @collective
    def save(self, step: int, *, pin: bool = False) -> None:
        """Write a checkpoint, which is whole on disk when this returns. Collective.

        Args:
            step: Names the checkpoint, and orders it among the others. Usually `engine.updates`.
            pin: Never prune this checkpoint.

        Raises:
            CheckpointError: It could not be written. Earlier checkpoints are as they were.
        """
        group, step = self._group, _check_step(step)
        with Call(group, f"checkpoints.save({step}) of {self._names()}", patient=True) as call:
            call.exchange()
        with files.reporting(f"save step {step} in {self._root}"):
            state, own = on_every_rank(group, _SAVE, self._capture, alone=False)
            self._compare_weights(step)
            ranks = gather_objects(Call(group, _SAVE, patient=True), own, self._writer)
            sharded = {
                path: leaf
                for path, leaf in nested.leaves(state)
                if isinstance(leaf, Deferred) or is_dtensor(leaf)
            }
            partial = self._on_writer(_SAVE, lambda: directory.begin(self._root))
            try:
                listing: directory.Listing = {}
                keys = _keys(sharded)
                if sharded:
                    from distctx.checkpoint import sharded as shards  # a slow import

                    tensors = {keys[path]: leaf for path, leaf in sharded.items()}
                    listing = shards.write(group, self._writer, _SAVE, partial, tensors)
                    state = nested.map_leaves(lambda p, leaf: None if p in keys else leaf, state)
                content = {"state": state, "sharded": keys, "ranks": ranks}
                self._on_writer(_SAVE, lambda: self._commit(partial, step, pin, content, listing))
            except BaseException:
                if group.rank == self._writer:
                    shutil.rmtree(partial, ignore_errors=True)
                raise

    @collective
    def restore(self, step: int | None = None) -> int | None:
        """Load a checkpoint into the objects of the state, in place. Collective.

        Args:
            step: The checkpoint to load. The default is the newest one that is whole.

        Returns:
            The step that was loaded, or None if there is no checkpoint at all.

        Raises:
            CheckpointError: Every checkpoint is damaged, or the chosen one does not fit the state.
        """
        group = self._group
        step = None if step is None else _check_step(step)
        with Call(group, f"checkpoints.restore({step}) of {self._names()}", patient=True) as call:
            call.exchange()
        ranks: list[Any] = []
        with files.reporting(f"restore from {self._root}"):
            found = self._on_writer(_RESTORE, lambda: self._read(step, ranks))
        if found is None:
            return None
        entry, content, saved_size = found
        padded = (ranks + [None] * group.size)[: group.size]
        own = scatter_objects(Call(group, _RESTORE, patient=True), padded, self._writer)
        with files.reporting(f"restore {entry.path}"):
            loads = on_every_rank(
                group, _RESTORE, lambda: self._fit(entry, content, own, saved_size)
            )
            on_every_rank(group, _RESTORE, lambda: [load() for load in loads], alone=False)
        return int(entry.step)

    def _names(self) -> str:
        return str(sorted([*self._state, *self._per_rank]))

    def _on_writer(self, what: str, work: Callable[[], Any]) -> Any:
        return from_rank(self._group, self._writer, what, work)

    def _compare_weights(self, step: int) -> None:
        """Only the leader's weights are saved, so say so if the others have different ones."""
        for stateful in statefuls(self._state).values():
            if stateful.model is not None and self._group.size > 1:
                names, sums = divergence.checksums(stateful.model)
                when = f"at the save of step {step}"
                divergence.compare(self._group, stateful.model, when, names, sums)

    def _capture(self) -> tuple[dict[str, Any], torch.Tensor]:
        own = io.BytesIO()
        per_rank = _capture(statefuls(self._per_rank))
        torch.save({"random": random_state.capture(self._group.device), "state": per_rank}, own)
        if per_rank:
            files.load(io.BytesIO(own.getvalue()), map_location="cpu")
        data = torch.frombuffer(bytearray(own.getbuffer()), dtype=torch.uint8)
        return _capture(statefuls(self._state)), data

    def _commit(
        self, partial: Path, step: int, pin: bool, content: Any, listing: directory.Listing
    ) -> None:
        path = partial / directory.STATE
        with path.open("wb") as file:
            files.write(content, file)
        # Reading it back refuses now what a restore would refuse later.
        mark = directory.seal(path, lambda: files.load(path, map_location="cpu", mmap=True))
        self._group.state.failure.check()
        details = {"world_size": self._group.size, "pinned": bool(pin)}
        entry = directory.commit(partial, step, {directory.STATE: mark, **listing}, details)
        directory.prune(entry, self._keep, self._damaged)
        later = [
            e for e in directory.entries(self._root) if e > entry and e.path not in self._damaged
        ]
        if later and not self._warned_of_later:
            self._warned_of_later = True
            logger.warning(
                "saved step %d, but %s is later, and is what restore() would choose. Remove it, "
                "or use another directory for this run.",
                step,
                later[0].path,
            )

    def _read(self, step: int | None, ranks: list[Any]) -> tuple[Any, Any, int] | None:
        every = directory.entries(self._root)
        wanted = [entry for entry in every if step in (None, entry.step)]
        if step is not None and not wanted:
            steps = sorted({entry.step for entry in every})
            raise CheckpointError(f"there is no step {step}; the steps there are {steps}")
        problems = []
        for entry in wanted:
            try:
                manifest = entry.verify()
            except directory.Damaged as damage:
                self._damaged.add(entry.path)
                problems.append(f"{entry.path.name}: {damage}")
                logger.warning("the checkpoint %s is damaged: %s.", entry.path, damage)
                continue
            content = files.load(entry.path / directory.STATE, map_location="cpu")
            ranks += content.pop("ranks")
            return entry, content, manifest["world_size"]
        if problems:
            raise CheckpointError(
                f"no checkpoint is whole ({'; '.join(problems[:5])}). Mend one, or remove them to "
                "start from zero"
            )
        return None

    def _fit(
        self, entry: directory.Entry, content: Any, own: torch.Tensor | None, saved_size: int
    ) -> list[Callable[[], None]]:
        """What loading will do, once everything is known to fit."""
        group, state = self._group, content["state"]
        if keys := content["sharded"]:
            from distctx.checkpoint import sharded as shards

            shards.need_shared(group, entry.path)
            stored = shards.read(entry.path / directory.SHARDS)
            state = nested.map_leaves(lambda p, leaf: stored[keys[p]] if p in keys else leaf, state)
        if self._per_rank and saved_size != group.size:
            raise CheckpointError(
                f"its per_rank state is for {saved_size} ranks, and there are {group.size}. Resume "
                f"on {saved_size}, or without per_rank"
            )
        loads = _plan(statefuls(self._state), state)
        if own is not None:  # a rank that the saved run did not have keeps its random state
            mine = files.load(io.BytesIO(raw_bytes(own)), map_location="cpu")
            loads += _plan(statefuls(self._per_rank), mine["state"])
            loads.append(functools.partial(random_state.restore, mine["random"], group.device))
        return loads


def _check_step(step: Any) -> int:
    if not hasattr(step, "__index__") or step < 0:
        raise UsageError(f"step={step!r} is not a step. Give a whole number from 0.")
    return int(step)


def _capture(held: Mapping[str, Stateful]) -> dict[str, Any]:
    return {name: {"kind": each.kind, "value": each.capture()} for name, each in held.items()}


def _plan(held: Mapping[str, Stateful], saved: Mapping[str, Any]) -> list[Callable[[], None]]:
    return [functools.partial(each.load, pick(name, each, saved)) for name, each in held.items()]


def _keys(sharded: Mapping[nested.Path, Any]) -> dict[nested.Path, str]:
    """A name for each sharded tensor, from its path without the step "value"."""
    return once_for_tied(lambda path, _: "/".join(map(str, (path[0], *path[2:]))), sharded)
