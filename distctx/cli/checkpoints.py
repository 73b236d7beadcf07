"""The command `distctx checkpoints`, which lists and verifies checkpoints, or removes a run."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from distctx._internal import terminal
from distctx.checkpoint import files, locations
from distctx.checkpoint.directory import Directory
from distctx.checkpoint.history import Damaged, Entry, Manifest, Owner, Run
from distctx.cli.tables import printable, table
from distctx.errors import CheckpointError


def show(location: str, as_json: bool, remove_run: str | None) -> int:
    """Run the command. A listing exits with 1 if any checkpoint is damaged, or there is none."""
    if remove_run is not None:
        return _remove_run(location, remove_run)
    with files.reporting(f"list {location}"):
        directory = Directory(locations.open_storage(location, None))
        history = directory.history()
        rows = [_row(entry, problem=error) for entry, error in history.unreadable.items()]
        with terminal.progress("verifying", sum(map(_size, history.commits.values()))) as advance:
            for run in history.runs().values():
                rows += _examine(directory, run, advance)
    if as_json:
        print(json.dumps(rows, indent=2))
    elif rows:
        heads = ("run", "folder", "step", "size", "ranks", "pins", "state")
        print(table([heads, *map(_as_text, rows)]))
    else:
        print(printable(f"there is no checkpoint in {directory.storage.locate()}"), file=sys.stderr)
    return 0 if rows and all(row["whole"] for row in rows) else 1


def _remove_run(location: str, name: str) -> int:
    """Remove a run's checkpoints, the pinned ones too, and its unfinished folders."""
    with files.reporting(f"remove the run {name} from {location}"):
        directory = Directory(locations.open_storage(location, None))
        history = directory.history()
        commits = history.run(name).commits
        unfinished = [e for e, owner in history.unfinished.items() if owner and owner.run == name]
        if not (commits or unfinished):
            raise CheckpointError(f"there is no such run; the runs are {list(history.runs())}")
        if foreign := [entry for entry in commits if not directory.can_remove(entry)]:
            raise CheckpointError(
                f"{directory.locate(foreign[0])} is a link, or the directory itself. Remove it "
                "by hand"
            )
        for entry in reversed(commits):  # oldest first, in case this is interrupted
            directory.remove(entry, commits[entry], Owner(name, ""))
        for entry in unfinished:
            directory.clear_away(entry)
    print(printable(f"removed the run {name}, which had {len(commits)} checkpoints"))
    return 0


def _size(manifest: Manifest) -> int:
    return sum(size for size, _ in manifest.files.values())


def _examine(
    directory: Directory, run: Run, advance: Callable[[int], object]
) -> Iterator[dict[str, Any]]:
    """Verify a run's checkpoints, and yield a row for each, in the order of their commits."""
    pins = run.pins()
    for entry, manifest in reversed(run.commits.items()):
        problem = None
        try:
            for name, (size, _) in manifest.files.items():
                directory.verify(entry, manifest, [name])
                advance(size)
        except (Damaged, PermissionError) as error:
            problem = error
            if entry not in directory.history().commits:  # a running job has pruned it
                continue
        yield {
            **_row(entry, problem),
            "run": manifest.run,
            "step": manifest.step,
            "bytes": _size(manifest),
            "world_size": manifest.world_size,
            "pinned": manifest.pinned,
            "pins": sorted(name for name, holder in pins.items() if holder == entry),
            "nan": manifest.nan,
            "superseded": manifest.superseded,
            "rival": entry in run.rivals,
        }


def _row(entry: Entry, problem: Exception | None) -> dict[str, Any]:
    """The row for a checkpoint, with only what is known without its manifest."""
    return {
        "run": None,
        "folder": entry.name or ".",
        "step": entry.step if entry.name else None,
        "whole": problem is None,
        "problem": problem and str(problem),
        **dict.fromkeys(("bytes", "world_size", "nan")),
        "pinned": False,
        "pins": [],
        "superseded": False,
        "rival": False,
    }


def _as_text(row: dict[str, Any]) -> tuple[str, ...]:
    size = row["bytes"] and tqdm.format_sizeof(row["bytes"], "B")
    pins = ", ".join(["pinned", *row["pins"]] if row["pinned"] else row["pins"]) or "-"
    state = "intact" if row["whole"] else f"damaged: {row['problem']}"
    if row["nan"]:
        state += f", with NaN in {row['nan']}, or infinity"
    if row["superseded"]:
        state += ", from a job that was superseded"
    if row["rival"]:
        state += ", from a copy of the directory that diverged"
    cells = (row["run"], row["folder"], row["step"], size, row["world_size"], pins, state)
    return tuple("?" if cell is None else str(cell) for cell in cells)
