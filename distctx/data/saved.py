"""A loader's place as plain data, in the form that checkpoints hold.

The top level is the leader's, and "ranks" has each rank's own part. Keys have only ever been added,
so a missing one means that the state is of an earlier release.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from distctx._adapters import datasets_private
from distctx._internal import frames
from distctx.collectives.same import fingerprint
from distctx.data.position import Position, Use
from distctx.errors import CheckpointError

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


def write(place: Place, rank: int) -> dict[str, Any]:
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


def read(state: Mapping[str, Any], rank: int, layout: Mapping[str, Any]) -> Place:
    """The place of `rank` in a state that `check` has let through."""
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
    position = Position(epoch, batches, state["samples"], earlier, sources if batches else {})
    return Place(position, own, state.get("trains", False), opening, "place" in own)


def check(state: Mapping[str, Any], layout: Mapping[str, Any]) -> None:
    """Refuse a place in mid-epoch that would stand for other samples under `layout`."""
    matters = ["items", "in_turns"] if layout["in_turns"] else [k for k in layout if k != "workers"]
    for key in matters if state["batches"] else ():
        if state.get(key, layout[key]) != layout[key]:
            raise CheckpointError(
                f"the loader stopped in mid-epoch with {key}={state[key]}, and now has "
                f"{key}={layout[key]}, so the samples already seen are unknown. Resume as "
                "it was saved, or leave the loader out of the state to start an epoch"
            )


def shuffle_seed(dataset: Any) -> str | None:
    """Stands for the seeds of a Hugging Face stream's shuffles. Unseeded, each run's differs."""
    seeds = datasets_private.shuffle_seeds(dataset) if datasets_private.is_stream(dataset) else []
    return fingerprint(seeds) if seeds else None


def _names(uses: Iterable[Use] | None) -> list[str] | None:
    return None if uses is None else [use.value for use in uses]


def _uses(names: Iterable[str] | None) -> tuple[Use, ...] | None:
    return None if names is None else tuple(map(Use, names))
