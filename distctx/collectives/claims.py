"""Things that ranks must agree on, compared without a round trip of their own.

Every rank must give a sampler the same dataset, seed and epoch. Comparing them on the spot would
make building or iterating a sampler a collective call, which would hang a leader that peeks at a
batch. So a sampler only leaves a *claim*, and the next exchange carries it along. Claims with the
same key must be equal; a rank that has made none under a key does not take part.
"""

from collections import Counter
from typing import NamedTuple


class Claim(NamedTuple):
    """What a rank says about its data, and the user's line that it comes from."""

    text: str
    line: str


#: Claims by key. In a merged message, None marks a key on which ranks differ.
ClaimsByKey = dict[str, Claim | None]


class PendingClaims:
    """The claims that the next exchange among a set of ranks will compare."""

    def __init__(self) -> None:
        self._pending: ClaimsByKey = {}
        self._keys_made: Counter[str] = Counter()

    def new_key(self, site: str) -> str:
        """A key for the next claimant made at `site`, which names a place in the program."""
        number = self._keys_made[site]
        self._keys_made[site] += 1
        return f"{site}{number}"

    def get(self, key: str) -> Claim | None:
        """The claim under `key`, unless an exchange has taken it."""
        return self._pending.get(key)

    def put(self, key: str, claim: Claim) -> None:
        """Make a claim, in place of any that is still pending under `key`."""
        self._pending[key] = claim

    def withdraw(self, key: str, earlier: Claim | None) -> None:
        """Take a claim back if it is still pending, and bring back the one that it replaced."""
        if self._pending.pop(key, None) and earlier:
            self._pending[key] = earlier

    def take(self) -> ClaimsByKey:
        """All pending claims, which are then pending no more."""
        taken, self._pending = self._pending, {}
        return taken


def merge(low: ClaimsByKey, high: ClaimsByKey) -> ClaimsByKey:
    """The claims of two sets of ranks, with None wherever they differ."""
    merged = dict(low)
    for key, claim in high.items():
        merged[key] = claim if low.get(key, claim) == claim else None
    return merged
