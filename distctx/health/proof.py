"""Proving a mismatch by counting, never by the clock."""

from collections.abc import Mapping


def disputed_channel(mine: Mapping[str, int], theirs: Mapping[str, int]) -> str | None:
    """A channel on which two ranks took different paths, if their counts prove it.

    Ranks that make the same calls in the same order pass through the same counts, so one is
    level with or ahead of the other on every channel they share, whenever each was looked at.
    Being ahead on one and behind on another cannot be a matter of speed.
    """
    shared = mine.keys() & theirs.keys()
    ahead = [channel for channel in shared if mine[channel] > theirs[channel]]
    return min(ahead) if ahead and any(mine[c] < theirs[c] for c in shared) else None
