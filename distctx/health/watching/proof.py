"""Proving a mismatch by counting, never by the clock.

When two ranks meet in one exchange, it compares their calls. But a rank that waits in a gradient
sync while another waits in `barrier()` never meets it. A timeout cannot tell that from a rank that
is only slow, so it would have to be long.

Counts can tell. Ranks that make the same calls in the same order pass through the same counts,
so one is level with or ahead of the other on every channel that they share, whenever each was
looked at. Being ahead on one channel and behind on another cannot be a matter of speed. The proof
takes one heartbeat, and can never accuse a healthy job.
"""

from collections.abc import Mapping


def disputed_channel(mine: Mapping[str, int], theirs: Mapping[str, int]) -> str | None:
    """A channel on which two ranks took different paths, if their counts prove that they did."""
    shared = mine.keys() & theirs.keys()
    ahead = [channel for channel in shared if mine[channel] > theirs[channel]]
    return min(ahead) if ahead and any(mine[c] < theirs[c] for c in shared) else None
