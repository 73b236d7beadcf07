"""Restoring a checkpoint on all ranks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

import torch

from distctx._internal import frames, nested, random_state
from distctx._internal.clock import polls
from distctx._internal.stateful import Stateful
from distctx.checkpoint import candidates, differences, files, sharded
from distctx.checkpoint.candidates import Candidates
from distctx.checkpoint.directory import Directory
from distctx.checkpoint.files import StateFile
from distctx.checkpoint.history import MANIFEST, STATE, Damaged, Entry, Manifest
from distctx.checkpoint.storage import Storage
from distctx.collectives import objects
from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.collectives.leader import from_rank, on_every_rank
from distctx.errors import CheckpointError, DistctxError, DivergenceWarning


@contextlib.contextmanager
def keeping_generators_in_sync(group: Group, held: Mapping[str, Stateful]) -> Iterator[None]:
    """Keep tensor-parallel peers' generators in sync across a restore, if they were. Collective.

    Such peers must draw the same dropout masks. But if the checkpoint was saved under another mesh,
    they get back the random states of ranks that were not peers, or get none at all.
    """
    every = (each.holders for each in held.values() if each.holders)
    holders = next((each for each in every if len(each.layout.peers) > 1), None)
    if holders is None:
        yield
        return
    peers = holders.group_of(holders.layout.peers)

    def with_first_peers() -> tuple[dict[str, Any], dict[str, Any]]:
        own = random_state.capture(group.device)
        return own, objects.broadcast_object(Call(peers, RESTORE, patient=True), own, 0)

    own, first = with_first_peers()
    were_alike = [k for k, v in own.items() if torch.is_tensor(v) and torch.equal(v, first[k])]
    yield
    own, first = with_first_peers()
    random_state.restore({**own, **{name: first[name] for name in were_alike}}, group.device)


# Finding an intact checkpoint together, and making its state available to each rank.


RESTORE = "checkpoints.restore()"
# How long a shared file system may take to show what another host has just written.
_CACHE_DELAY = 3.0


class OpenCheckpoint(NamedTuple):
    """An intact checkpoint, opened for one rank.

    Attributes:
        manifest: The checkpoint's manifest.
        state: This rank's saved state, by name. Tensors in it may be `Deferred`.
        own: This rank's serialized random and `per_rank` state, or None if the saved job did not
            have this rank.
        differing: If the saved job did not have this rank, the paths at which that job's ranks
            differed from each other.
    """

    manifest: Manifest
    state: dict[str, Any]
    own: torch.Tensor | None
    differing: set[nested.Path]


class _RankData(NamedTuple):
    """The serialized data that a state file holds for one rank alone.

    Attributes:
        listed: The rank's random and `per_rank` state.
        differences: The parts of the state in which the rank differed from the writer, if any.
    """

    listed: torch.Tensor | None = None
    differences: torch.Tensor | None = None


def require_shared(
    group: Group, storage: Storage, name: str, is_it: Callable[[bytes], bool]
) -> None:
    """Raise `CheckpointError` unless this rank sees the same file `name` as the writer does.

    `is_it` is given the content of the file, and says whether that is the writer's.
    """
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


class CheckpointReader:
    """Finds the best intact checkpoint for one restore, and reads it. All ranks take part.

    Args:
        group: The ranks that restore.
        reader: The rank that chooses the checkpoint, and reads the state that is not sharded.
        directory: The directory that holds the checkpoints.
        choices: Offers the checkpoints in order. Only the reader's is used.
    """

    def __init__(
        self, group: Group, reader: int, directory: Directory, choices: Candidates
    ) -> None:
        self._group, self._reader, self._directory = group, reader, directory
        self._candidates = choices
        #: Keeps a candidate's files open for as long as deferred tensors may be read.
        self._resources = contextlib.ExitStack()

    def restore(self, into_shards: bool, load: Callable[[OpenCheckpoint], None]) -> Manifest | None:
        """Load the best intact checkpoint, and return its manifest, or None if there is none.

        A checkpoint that is damaged, or is pruned while it is being read, is skipped.

        Args:
            into_shards: Whether the state to restore is sharded, and so may not fit in one rank's
                memory.
            load: Loads a checkpoint into the user's objects. If it raises on one rank, it must
                raise on all.
        """
        searching = f"restore from {self._directory.storage.locate()}"
        while True:
            with files.reporting(searching):
                candidate = self._on_reader(self._candidates.next)
            if candidate is None:
                return None
            entry, manifest = candidate
            with files.reporting(f"restore {self._directory.locate(entry)}"):
                if self._try(entry, manifest, into_shards, load):
                    return cast(Manifest, manifest)

    def _try(
        self,
        entry: Entry,
        manifest: Manifest,
        into_shards: bool,
        load: Callable[[OpenCheckpoint], None],
    ) -> bool:
        """Load one checkpoint. Return False if it is damaged, or was pruned in the meantime."""
        try:
            with self._resources:
                load(self._open(entry, manifest, into_shards))
        except Exception as error:
            if isinstance(error, DistctxError) and not isinstance(error, CheckpointError):
                raise
            if self._on_reader(functools.partial(self._candidates.should_skip, entry, error)):
                return False
            raise
        candidates.warn(self._on_reader(lambda: self._candidates.nan_warning(manifest)))
        return True

    def _open(self, entry: Entry, manifest: Manifest, into_shards: bool) -> OpenCheckpoint:
        shards = sharded.ShardReader(self._directory.storage, entry, manifest, verify=False)
        self._verify_shards(entry, manifest, shards)
        in_parts = into_shards and self._all_see(entry, manifest)
        content, own = (self._read_in_parts if in_parts else self._read_on_reader)(entry, manifest)
        is_resized = manifest.world_size != self._group.size
        if "differences" in content and is_resized:
            _check_resize(content["differences"], manifest.world_size, self._group.size)
        differing = content.get("differing", set()) if own.listed is None else set()

        def assemble() -> Any:
            state, keys = content["state"], content["sharded"]
            if own.differences is not None:
                mine = files.from_bytes(own.differences)
                parts = {
                    path: part
                    for path, part in mine["parts"].items()
                    if not (is_resized and _kind_at(state, path) == "model")
                }
                state = differences.with_own(state, parts)
                outside = (p for p in keys if not any(p[:n] in parts for n in range(len(p) + 1)))
                keys = {**{path: keys[path] for path in outside}, **mine["sharded"]}
            return shards.put_in(state, keys)

        return OpenCheckpoint(manifest, self._on_every_rank(assemble), own.listed, differing)

    def _verify_shards(self, entry: Entry, manifest: Manifest, shards: sharded.ShardReader) -> None:
        """Each rank verifies some of the files, and keeps open the first, often its own."""
        group, directory = self._group, self._directory
        # By rank, so "__2_0" before "__10_0", and then the indexes.
        names = sorted(manifest.shard_files, key=lambda n: (not n.endswith(".distcp"), len(n), n))
        share = names[group.rank :: group.size]

        def verify() -> None:
            require_shared(
                group,
                directory.storage,
                entry.file(MANIFEST),
                lambda data: Manifest.decode(data, manifest.step) == manifest,
            )
            for name in share[:1]:
                file = directory.verified(entry, manifest, name)
                shards.open_files[name] = self._resources.enter_context(file)
            directory.verify(entry, manifest, share[1:])

        if names:
            self._on_every_rank(verify)

    def _all_see(self, entry: Entry, manifest: Manifest) -> bool:
        """Whether every rank can read this checkpoint from the directory itself."""
        try:
            sees = self._directory.manifest(entry) == manifest
        except (Damaged, CheckpointError, OSError):
            sees = False
        return objects.vote(self._group, RESTORE, sees, every=True)

    def _read_on_reader(self, entry: Entry, manifest: Manifest) -> tuple[Any, _RankData]:
        """Have the reader read the entire state file, and send its content to the other ranks."""
        group, ranks = self._group, []

        def read() -> Any:
            with self._directory.verified(entry, manifest, STATE) as file:
                archive = StateFile(file)
                content = archive.load(archive.content)
            ranks.extend(_take_own_parts(content))
            return {**content, "differing": self._differing(content["state"], ranks)}

        content = self._on_reader(read)
        padded = (ranks + [_RankData()] * group.size)[: group.size]
        call = Call(group, RESTORE, patient=True)
        return content, objects.scatter_objects(call, padded, self._reader)

    def _read_in_parts(self, entry: Entry, manifest: Manifest) -> tuple[Any, _RankData]:
        """Have each rank open the state file, and read only the parts of tensors that it needs."""
        self._on_reader(lambda: self._directory.verify(entry, manifest, [STATE]))

        def read() -> tuple[Any, _RankData, Callable[[], list[_RankData]]]:
            file = self._resources.enter_context(self._directory.storage.open(entry.file(STATE)))
            archive, rank = StateFile(file), self._group.rank
            content, saved = archive.content, archive.content["state"]
            ranks = _take_own_parts(content)
            own = archive.load(ranks[rank]) if rank < len(ranks) else _RankData()
            state = archive.load(saved, lambda p: _kind_at(saved, p) in ("model", "optimizer"))
            return {**content, "state": state}, own, lambda: archive.load(ranks)

        content, own, read_ranks = self._on_every_rank(read)
        if "differences" in content and manifest.world_size < self._group.size:
            paths = self._on_reader(lambda: self._differing(content["state"], read_ranks()))
            content["differing"] = paths
        return content, own

    def _differing(self, state: Mapping[str, Any], ranks: list[_RankData]) -> set[nested.Path]:
        """Compute `OpenCheckpoint.differing`. That takes work only if there are new ranks."""
        blobs = {id(own.differences): own.differences for own in ranks}.values()
        return {
            path
            for blob in blobs
            if blob is not None and len(ranks) < self._group.size
            for path in differences.free_form_paths(state, files.from_bytes(blob)["parts"])
        }

    def _on_reader(self, work: Callable[..., Any]) -> Any:
        return from_rank(self._group, self._reader, RESTORE, work)

    def _on_every_rank(self, work: Callable[..., Any]) -> Any:
        """Run `work` on all ranks. They raise the same error, so all skip the same checkpoint."""
        return on_every_rank(self._group, RESTORE, work, alike=True)


def _take_own_parts(content: dict[str, Any]) -> list[_RankData]:
    """Remove each rank's own data from a state file's content, and return it in rank order."""
    listed = content.pop("ranks")
    differing = content.get("differences", {}).pop("ranks", [None] * len(listed))
    return list(map(_RankData, listed, differing))


def _kind_at(state: Mapping[str, Any], path: nested.Path) -> Any:
    """The kind of the entry that contains `path`, or within an engine its part, such as "model"."""
    kind = state[path[0]]["kind"]
    return path[2] if kind == "engine" and len(path) > 2 else kind


def _check_resize(differing: Mapping[str, Any], saved_size: int, size: int) -> None:
    """At a new world size, warn about state that differed, or refuse to lose trained weights."""
    if trained := differing["trained"]:
        raise CheckpointError(
            f"{trained} is trained, and differed between the {saved_size} ranks that saved it, so "
            f"it cannot be restored on {size} ranks. Resume on {saved_size} ranks, or read the "
            "leader's weights with distctx.read_weights"
        )
    names = differing["names"]
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    outcome = "new ranks keep what they have built" if size > saved_size else "some are dropped"
    frames.warn(
        f"{', '.join(names[:5])}{more} differed between the {saved_size} ranks that saved it. "
        f"There are now {size}, so each rank gets its own values back, and {outcome}. "
        "A model's buffers take the leader's values.",
        DivergenceWarning,
    )
