"""A loader's position in its data, in memory and in a checkpoint."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from distctx._internal import frames
from distctx.errors import CheckpointError

# A position in the data, and how far one iteration has come from the position where it began.


class Usage(enum.Enum):
    """What the user's loop has done with an iteration so far. Checkpoints store the values."""

    #: The loop has taken one batch at most, as `next(iter(loader))` does.
    SINGLE_BATCH = "peek"
    #: The loop has asked for a second batch.
    READ = "read"
    #: An optimizer update has happened while the iteration was open.
    TRAINED = "trained"


class Role(enum.Enum):
    """What is known about an iteration when it begins."""

    #: Nothing is known. What the loop does with the iteration decides whether it counts.
    NEW = enum.auto()
    #: It has begun inside another iteration that counts.
    NESTED = enum.auto()
    #: It continues the iteration in which a checkpoint was saved.
    RESUMED = enum.auto()
    #: It may only read a single batch. If it goes any further, it is the resumed iteration.
    SINGLE_BATCH_OR_RESUMED = enum.auto()
    #: The saved run read a single batch here, before the iteration in which it saved.
    REPEATED_SINGLE_BATCH = enum.auto()
    #: The saved run read several batches here without training on them.
    REPEATED_READ = enum.auto()
    #: The saved run had finished training on this iteration, so it has no batches left.
    FINISHED = enum.auto()


@attrs.frozen
class Position:
    """Where the next batch is.

    Attributes:
        epoch: The epoch, which decides the order.
        batches: How many batches of the iteration this rank has consumed.
        samples: How many samples all ranks together have consumed, which lets a run resume at
            another world size. It is 0 with a sampler of the user's.
        earlier: Inside `loader.epochs`, the iterations of this epoch that came before the current
            one. It is None outside that loop.
        sources: The positions of this rank's stream, sampler or workers.
    """

    epoch: int = 0
    batches: int = 0
    samples: int = 0
    earlier: tuple[Usage, ...] | None = None
    sources: dict[str, Any] = attrs.Factory(dict)


@attrs.define(eq=False)
class Iteration:
    """One iteration over a loader or sampler. It counts a batch only when the user's code gets it.

    Attributes:
        start: Where the iteration began.
        role: See `Role`.
        usage: See `Usage`.
        count_samples: Given `start.samples` and `taken`, returns `Position.samples`.
        length: How many batches the iteration will yield, if that is known.
        taken: How many batches the user's code has received.
        ran_out: Whether the loop has reached the end of the iteration.
        sources: `Position.sources` after the batches that were taken.
        undo: Callbacks that revert the iteration's side effects, if it turns out not to count.
        is_undone: Whether those callbacks have run. That also happens to an open iteration that has
            read only a single batch, when another iteration begins.
        index_in_preamble: How many iterations of `Cursor.preamble` came before this one.
        may_be_single_batch: Whether to treat the iteration as a single-batch read if the resumed
            iteration has no batch left.
        needs_accumulate: Whether the latest batch is part of a global batch but has not come
            through `engine.accumulate`. An update on such a batch is an error.
    """

    start: Position
    role: Role = Role.NEW
    usage: Usage = Usage.SINGLE_BATCH
    count_samples: Callable[[int, int], int] = lambda done, batches: done
    length: int | None = None
    taken: int = 0
    ran_out: bool = False
    sources: dict[str, Any] = attrs.Factory(lambda self: dict(self.start.sources), takes_self=True)
    undo: contextlib.ExitStack = attrs.Factory(contextlib.ExitStack)
    is_undone: bool = False
    index_in_preamble: int = 0
    may_be_single_batch: bool = False
    needs_accumulate: bool = False

    @property
    def position(self) -> Position:
        """The position after the batches that were taken."""
        start, taken = self.start, self.taken
        samples = self.count_samples(start.samples, taken)
        return attrs.evolve(
            start, batches=start.batches + taken, samples=samples, sources=dict(self.sources)
        )


# A loader's position as plain data, in the form that checkpoints hold.
#
# The top level of the state is the leader's, and "ranks" has each rank's own part. Keys have only
# ever been added, so a missing key means that an earlier release wrote the state.


#: The keys of a rank's part that do not belong to `Position.sources`.
_NOT_SOURCES = ("dataset", "ending", "carried", "place", "earlier", "opening")


def write_position(
    position: Position, extra: Mapping[str, Any], preamble: tuple[Usage, ...], rank: int
) -> dict[str, Any]:
    """One rank's position, as a state that has no other rank's part.

    Args:
        position: Where the next batch is.
        extra: Further entries for this rank's part.
        preamble: See `Cursor.preamble`.
        rank: This rank.
    """
    own = {**position.sources, **extra}
    own.update(earlier=_names(position.earlier), opening=_names(preamble))
    return {
        "epoch": position.epoch,
        "batches": position.batches,
        "samples": position.samples,
        "ranks": {rank: own},
    }


def read_position(
    state: Mapping[str, Any], rank: int, layout: Mapping[str, Any]
) -> tuple[Position, Mapping[str, Any], tuple[Usage, ...] | None]:
    """Read the position of `rank` from a state that `check_position` has accepted.

    Returns:
        The position; the rank's own part of the state, which is empty if the number of ranks or
        workers has changed; and `Cursor.preamble`, or None if the state does not have it.
    """
    ranks = state.get("ranks", {})
    same_readers = all(state.get(key) == layout[key] for key in ("world_size", "workers"))
    own = ranks.get(rank, {}) if same_readers else {}
    epoch, batches = own.get("place", (state["epoch"], state["batches"]))
    # The program decides which iterations a rank makes, so a new rank is taken to be like the last.
    alike = ranks.get(rank) or (ranks[max(ranks)] if ranks else {})
    earlier, preamble = _usages(alike.get("earlier")), _usages(alike.get("opening"))
    if state.get("peeks") is not None:  # releases up to 0.2.0 stored only two counts
        earlier = (Usage.SINGLE_BATCH,) * state["peeks"] + (Usage.TRAINED,) * state["passes"]
    if state.get("skips_closing_code"):
        frames.warn(
            f"an earlier release saved the loader at the last batch of epoch {epoch - 1}. It "
            "resumes at the next epoch, so any code at the end of the saved epoch is skipped."
        )
    sources = {key: value for key, value in own.items() if key not in _NOT_SOURCES}
    if (runs := _runs_of_all_ranks(state)) is not None and not same_readers:
        own_part = block_of(rank, layout["world_size"], sum(stop - start for start, stop in runs))
        sources["left"] = (batches, slice_runs(runs, own_part.start, own_part.stop))
    position = Position(epoch, batches, state["samples"], earlier, sources if batches else {})
    return position, own, preamble


def check_position(state: Mapping[str, Any], layout: Mapping[str, Any]) -> None:
    """Refuse a position inside an epoch that would stand for other samples under `layout`."""
    matters = ["items", "in_turns"] if layout["in_turns"] else [k for k in layout if k != "workers"]
    if layout["is_exact"] and _runs_of_all_ranks(state) is not None:
        matters = ["items", "is_exact"]
    for key in matters if state["batches"] else ():
        if state.get(key, layout[key]) != layout[key]:
            raise CheckpointError(
                f"the loader was saved in the middle of an epoch with {key}={state[key]}, and now "
                f"has {key}={layout[key]}, so it cannot tell which samples were already seen. "
                "Resume with the saved setting, or leave the loader out of the checkpoint's state "
                "to start a new epoch"
            )


def slice_runs(
    runs: Iterable[Sequence[int]], first: int, last: int | None = None
) -> list[list[int]]:
    """Take `[first:last]` of a sequence of indices that is given as runs of `[start, stop]`."""
    taken, offset = [], 0
    for start, stop in runs:
        part = range(start, stop)[max(first - offset, 0) : last and max(last - offset, 0)]
        taken += [[part.start, part.stop]] * bool(part)
        offset += stop - start
    return taken


def block_of(rank: int, size: int, length: int) -> range:
    """A rank's part of `length` items, if each of `size` ranks gets one contiguous block."""
    each, extra = divmod(length, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def _runs_of_all_ranks(state: Mapping[str, Any]) -> list[list[int]] | None:
    """The unread indices of a loader that yields each sample once, if all ranks saved theirs."""
    parts = [state.get("ranks", {}).get(rank, {}) for rank in range(state["world_size"])]
    is_known = all("left" in part and "place" not in part for part in parts)
    return [run for part in parts for run in part["left"][1]] if is_known else None


def _names(usages: Iterable[Usage] | None) -> list[str] | None:
    return None if usages is None else [usage.value for usage in usages]


def _usages(names: Iterable[str] | None) -> tuple[Usage, ...] | None:
    return None if names is None else tuple(map(Usage, names))
