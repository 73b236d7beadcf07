"""Assigning ranks to nodes, and formatting lists of ranks."""

from collections.abc import Iterable

from distctx.errors import UsageError

_MOST_RUNS = 8


def spread(world_size: int, nodes: int) -> list[int]:
    """Return each rank's node in a job that pretends to have several, in even, contiguous runs."""
    if type(world_size) is not int or world_size < 1:
        raise UsageError(f"world_size={world_size!r} is not a number of ranks. Give 1 or more.")
    if type(nodes) is not int or not 1 <= nodes <= world_size:
        raise UsageError(
            f"nodes={nodes!r} does not fit {world_size} ranks. Give 1 to {world_size}."
        )
    return [rank * nodes // world_size for rank in range(world_size)]


def name_ranks(ranks: Iterable[int]) -> str:
    """Format ranks as 'rank 3' or 'ranks 0, 2-7'. A long list is cut short to fit on a line."""
    runs: list[list[int]] = []
    ordered = sorted(ranks)
    for rank in ordered:
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    text = ", ".join(str(a) if a == b else f"{a}-{b}" for a, b in runs[:_MOST_RUNS])
    if len(runs) > _MOST_RUNS:
        text += f" and {sum(b - a + 1 for a, b in runs[_MOST_RUNS:])} more"
    return f"rank {text}" if len(ordered) == 1 else f"ranks {text}"
