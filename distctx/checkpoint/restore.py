"""Finding a whole checkpoint together, and bringing its state within each rank's reach."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from distctx._internal import nested
from distctx._internal.clock import polls
from distctx.checkpoint import candidates, sharded
from distctx.checkpoint.archive import Archive
from distctx.checkpoint.candidates import Candidates
from distctx.checkpoint.directory import Directory, Entry
from distctx.checkpoint.manifest import MANIFEST, STATE, Damaged, Manifest
from distctx.checkpoint.storage import Storage
from distctx.collectives import objects
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.leader import from_rank, on_every_rank
from distctx.errors import CheckpointError

RESTORE = "checkpoints.restore()"
# How long a shared file system may take to show what another host has just written.
_CACHE_DELAY = 3.0


class Found(NamedTuple):
    """A checkpoint that is whole.

    Attributes:
        manifest: Its manifest.
        where: Its path or URL.
        state: What the ranks share, by name. Large tensors may be deferred.
        own: This rank's own state as it was saved, or None if the saved run had no such rank.
    """

    manifest: Manifest
    where: str
    state: dict[str, Any]
    own: torch.Tensor | None


def need_shared(group: Group, storage: Storage, name: str, is_it: Callable[[bytes], bool]) -> None:
    """Refuse to go on unless this rank sees the same file `name` as the writer does."""
    for waited in polls():
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, Damaged):
            if is_it(storage.read(name)):
                return
        if waited > _CACHE_DELAY:
            break
        storage.names(name.rpartition("/")[0])  # a listing makes NFS drop a cached "not found"
    raise CheckpointError(
        f"rank {group.state.rank} ({group.state.host}) cannot see {storage.locate(name)}. Sharded "
        "state (ZeRO or FSDP) needs a directory that all ranks share"
    )


class Search:
    """One restore's search. Every method is collective.

    Args:
        group: The ranks that restore.
        reader: The rank that chooses, and that reads what is not sharded.
        directory: Where the checkpoints are.
        wanted: A step, the name of a pin, or None for the newest.
        resources: Keeps files open for as long as deferred tensors may be read.
    """

    def __init__(
        self,
        group: Group,
        reader: int,
        directory: Directory,
        wanted: int | str | None,
        resources: contextlib.ExitStack,
    ) -> None:
        self._group, self._reader, self._directory = group, reader, directory
        self._resources = resources
        self.candidates = Candidates(directory, wanted)

    def find(self, into_shards: bool) -> Found | None:
        """The best checkpoint that is whole, or None if there is none at all.

        Args:
            into_shards: Whether the state that it is for is sharded, and so may not fit one rank.
        """
        while candidate := self._on_reader(self.candidates.next):
            entry, manifest = candidate
            try:
                self._verify_shards(entry, manifest)
                in_parts = into_shards and self._all_see(entry, manifest)
                read = self._read_in_parts if in_parts else self._read_on_reader
                content, own = read(entry, manifest)
            except Damaged as damage:
                if self._group.rank == self._reader:
                    self.candidates.reject(entry, damage)
                continue
            state = self._on_every_rank(lambda e=entry, c=content: self._with_shards(e, c))
            candidates.warn(self._on_reader(lambda m=manifest: self.candidates.about_nan(m)))
            return Found(manifest, self._directory.locate(entry), state, own)
        return None

    def _verify_shards(self, entry: Entry, manifest: Manifest) -> None:
        """Each rank checks some of the files, which at the same world size is its own."""
        group, directory = self._group, self._directory
        names = [name for name in manifest.shard_files if name != sharded.INDEX]
        names.sort(key=lambda name: (len(name), name))  # by rank: "__2_0" before "__10_0"
        if sharded.INDEX in manifest.files:
            names.append(sharded.INDEX)

        def verify() -> None:
            need_shared(group, directory.storage, entry.file(MANIFEST), _decodes_to(manifest))
            directory.verify(entry, manifest, names[group.rank :: group.size])

        if names:
            self._on_every_rank(verify)

    def _all_see(self, entry: Entry, manifest: Manifest) -> bool:
        try:
            sees = self._directory.manifest(entry) == manifest
        except (Damaged, CheckpointError, OSError):
            sees = False
        return objects.vote(self._group, RESTORE, sees, every=True)

    def _read_on_reader(self, entry: Entry, manifest: Manifest) -> tuple[Any, Any]:
        group, ranks = self._group, []

        def read() -> Any:
            with self._directory.verified(entry, manifest, STATE) as file:
                archive = Archive(file)
                content = archive.load(archive.content)
            ranks.extend(content.pop("ranks"))
            return content

        content = self._on_reader(read)
        padded = (ranks + [None] * group.size)[: group.size]
        call = Call(group, RESTORE, patient=True)
        return content, objects.scatter_objects(call, padded, self._reader)

    def _read_in_parts(self, entry: Entry, manifest: Manifest) -> tuple[Any, Any]:
        """Even of a checkpoint that was saved whole, a rank then reads only what it needs."""
        self._on_reader(lambda: self._directory.verify(entry, manifest, [STATE]))

        def read() -> tuple[Any, Any]:
            file = self._resources.enter_context(self._directory.storage.open(entry.file(STATE)))
            archive, rank = Archive(file), self._group.rank
            content, saved = archive.content, archive.content["state"]

            def is_model_or_optimizer(path: nested.Path) -> bool:
                kind = saved[path[0]]["kind"]
                return (path[2] if kind == "engine" else kind) in ("model", "optimizer")

            ranks = content["ranks"]
            own = archive.load(ranks[rank]) if rank < len(ranks) else None
            return {**content, "state": archive.load(saved, is_model_or_optimizer)}, own

        result: tuple[Any, Any] = self._on_every_rank(read)
        return result

    def _with_shards(self, entry: Entry, content: Any) -> Any:
        storage = self._directory.storage
        return sharded.put_in(content["state"], content["sharded"], storage, entry.name)

    def _on_reader(self, work: Callable[..., Any]) -> Any:
        return from_rank(self._group, self._reader, RESTORE, work)

    def _on_every_rank(self, work: Callable[..., Any]) -> Any:
        """Every rank raises the same error, so that all go on to the same checkpoint."""
        return on_every_rank(self._group, RESTORE, work, alike=True)


def _decodes_to(manifest: Manifest) -> Callable[[bytes], bool]:
    return lambda data: Manifest.decode(data, manifest.step) == manifest
