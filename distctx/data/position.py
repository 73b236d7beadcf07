"""A loader's place in its data, in memory and in a checkpoint."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from distctx._adapters import datasets_private
from distctx._internal import frames
from distctx.collectives.objects import fingerprint
from distctx.errors import CheckpointError

# A place in the data, and how far one pass has come from such a place.


class Use(enum.Enum):
    """What the user's loop has done with a pass so far. The values are stored in checkpoints."""

    #: It has taken one batch at most, as `next(iter(loader))` does.
    PEEK = "peek"
    #: It has asked for a second batch.
    READ = "read"
    #: It has made an update while the pass was open.
    TRAINED = "trained"


class Role(enum.Enum):
    """What is known of a pass when it begins."""

    #: Nothing. What the loop does with it will tell.
    NEW = enum.auto()
    #: It has begun inside a pass that counts.
    NESTED = enum.auto()
    #: It goes on with the pass in which a checkpoint was saved.
    RESUMED = enum.auto()
    #: The run that was saved peeked here. If this pass turns out to be more, it is the resumed one.
    PEEK_OR_RESUMED = enum.auto()
    #: The run that was saved made it too, before the pass that it saved in, and did not train.
    REPEATED_PEEK = enum.auto()
    REPEATED_READ = enum.auto()
    #: That run had finished training on it, so nothing of it is left.
    DONE = enum.auto()


@attrs.frozen
class Position:
    """Where the next batch is.

    Attributes:
        epoch: Decides the order.
        batches: Batches of the pass that this rank has consumed.
        samples: Samples consumed by all ranks. Lets a run resume at another world size; 0 with a
            user's sampler.
        earlier: Inside `loader.epochs`, the passes of this epoch before this one. None outside it.
        sources: Where this rank's stream, sampler or workers are.
    """

    epoch: int = 0
    batches: int = 0
    samples: int = 0
    earlier: tuple[Use, ...] | None = None
    sources: dict[str, Any] = attrs.Factory(dict)


@attrs.define(eq=False)
class Pass:
    """One iteration over a loader or sampler. It counts a batch only when the user's code gets it.

    Attributes:
        start: Where it began.
        role: See `Role`.
        use: See `Use`.
        count_samples: Given `start.samples` and `taken`, returns `Position.samples`.
        length: How many batches it will yield, if that is known.
        taken: How many it has handed out.
        ran_out: Whether the loop has found its end.
        sources: `Position.sources` after those batches.
        undo: What puts things back, if it turns out to move nothing.
        is_undone: Whether that was done, because another pass began while this was a peek.
        opening: How many passes of `Cursor.opening` came before it.
        expects_a_peek: Whether it is taken for a peek if the resumed pass has no batch left.
        needs_accumulate: Whether its latest batch is part of a global batch, and has not come
            through `engine.accumulate`, so that no update may be made on it.
    """

    start: Position
    role: Role = Role.NEW
    use: Use = Use.PEEK
    count_samples: Callable[[int, int], int] = lambda done, batches: done
    length: int | None = None
    taken: int = 0
    ran_out: bool = False
    sources: dict[str, Any] = attrs.Factory(lambda self: dict(self.start.sources), takes_self=True)
    undo: list[Callable[[], None]] = attrs.Factory(list)
    is_undone: bool = False
    opening: int = 0
    expects_a_peek: bool = False
    needs_accumulate: bool = False

    @property
    def position(self) -> Position:
        """Where the batch after those taken is."""
        start, taken = self.start, self.taken
        samples = self.count_samples(start.samples, taken)
        return attrs.evolve(
            start, batches=start.batches + taken, samples=samples, sources=dict(self.sources)
        )

    def take_back(self) -> None:
        """Put back whatever beginning this pass has changed."""
        self.is_undone = True
        while self.undo:
            self.undo.pop()()


# A loader's place as plain data, in the form that checkpoints hold.
#
# The top level is the leader's, and "ranks" has each rank's own part. Keys have only ever been
# added, so a missing one means that the state is of an earlier release.


#: What a rank's part holds besides `Position.sources`.
_NOT_SOURCES = ("dataset", "ending", "carried", "place", "earlier", "opening")


class Place(NamedTuple):
    """All that one rank's loader needs to resume.

    Attributes:
        position: Where the next batch is.
        lasting: See `Feed.lasting_state`.
        trains: See `Cursor.trains`.
        opening: See `Cursor.opening`. None if the state does not say.
        has_own_epoch: Whether the rank's epoch may differ from the leader's.
    """

    position: Position
    lasting: Mapping[str, Any]
    trains: bool
    opening: tuple[Use, ...] | None
    has_own_epoch: bool


def write_place(place: Place, rank: int) -> dict[str, Any]:
    """One rank's place, as a state that has no other rank's part."""
    position = place.position
    own = {**position.sources, **place.lasting}
    own.update(earlier=_names(position.earlier), opening=_names(place.opening))
    if place.has_own_epoch:
        own["place"] = (position.epoch, position.batches)
    return {
        "epoch": position.epoch,
        "batches": position.batches,
        "samples": position.samples,
        "trains": place.trains,
        "ranks": {rank: own},
    }


def read_place(state: Mapping[str, Any], rank: int, layout: Mapping[str, Any]) -> Place:
    """The place of `rank` in a state that `check_place` has let through."""
    ranks = state.get("ranks", {})
    same_readers = all(state.get(key) == layout[key] for key in ("world_size", "workers"))
    own = ranks.get(rank, {}) if same_readers else {}
    epoch, batches = own.get("place", (state["epoch"], state["batches"]))
    # Which passes a rank makes is up to the program, so a new rank is taken to be like the last.
    alike = ranks.get(rank) or (ranks[max(ranks)] if ranks else {})
    earlier, opening = _uses(alike.get("earlier")), _uses(alike.get("opening"))
    if state.get("peeks") is not None:  # up to 0.2.0, the two kinds were only counted
        earlier = (Use.PEEK,) * state["peeks"] + (Use.TRAINED,) * state["passes"]
    if state.get("skips_closing_code"):
        frames.warn(
            f"an earlier release saved the loader at the last batch of epoch {epoch - 1}. It "
            "resumes at the next, so any code that closes an epoch is skipped once."
        )
    sources = {key: value for key, value in own.items() if key not in _NOT_SOURCES}
    if (runs := _runs_of_all_ranks(state)) is not None and not same_readers:
        own_part = block_of(rank, layout["world_size"], sum(stop - start for start, stop in runs))
        sources["left"] = (batches, take(runs, own_part.start, own_part.stop))
    position = Position(epoch, batches, state["samples"], earlier, sources if batches else {})
    return Place(position, own, state.get("trains", False), opening, "place" in own)


def check_place(state: Mapping[str, Any], layout: Mapping[str, Any]) -> None:
    """Refuse a place in mid-epoch that would stand for other samples under `layout`."""
    matters = ["items", "in_turns"] if layout["in_turns"] else [k for k in layout if k != "workers"]
    if layout["is_exact"] and _runs_of_all_ranks(state) is not None:
        matters = ["items", "is_exact"]
    for key in matters if state["batches"] else ():
        if state.get(key, layout[key]) != layout[key]:
            raise CheckpointError(
                f"the loader stopped in mid-epoch with {key}={state[key]}, and now has "
                f"{key}={layout[key]}, so the samples already seen are unknown. Resume as "
                "it was saved, or leave the loader out of the state to start an epoch"
            )


def take(runs: Iterable[Sequence[int]], first: int, last: int | None = None) -> list[list[int]]:
    """A slice of the indices in some runs, each given by its start and stop, in the same form."""
    taken, offset = [], 0
    for start, stop in runs:
        part = range(start, stop)[max(first - offset, 0) : last and max(last - offset, 0)]
        taken += [[part.start, part.stop]] * bool(part)
        offset += stop - start
    return taken


def block_of(rank: int, size: int, length: int) -> range:
    """A rank's part of `length` items, if each rank gets one run, and none is repeated."""
    each, extra = divmod(length, size)
    start = rank * each + min(rank, extra)
    return range(start, start + each + (rank < extra))


def _runs_of_all_ranks(state: Mapping[str, Any]) -> list[list[int]] | None:
    """What is left of an iteration that yields each sample once, if the state says so for all."""
    parts = [state.get("ranks", {}).get(rank, {}) for rank in range(state["world_size"])]
    is_known = all("left" in part and "place" not in part for part in parts)
    return [run for part in parts for run in part["left"][1]] if is_known else None


def shuffle_seed(dataset: Any) -> str | None:
    """Stands for the seeds of a Hugging Face stream's shuffles. Unseeded, each run's differs."""
    seeds = datasets_private.shuffle_seeds(dataset) if datasets_private.is_stream(dataset) else []
    return fingerprint(seeds) if seeds else None


def _names(uses: Iterable[Use] | None) -> list[str] | None:
    return None if uses is None else [use.value for use in uses]


def _uses(names: Iterable[str] | None) -> tuple[Use, ...] | None:
    return None if names is None else tuple(map(Use, names))
