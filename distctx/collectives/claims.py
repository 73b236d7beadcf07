"""Things that ranks must agree on, compared without a round trip of their own.

Every rank must give a sampler the same dataset, seed and epoch. Comparing them on the spot would
make building or iterating a sampler a collective call, which would hang a leader that peeks at a
batch. So a sampler only leaves a *claim*, and the next exchange carries it along. Claims with the
same key must be equal; a rank that has made none under a key does not take part.

A claim may instead be a *doubt*, about something that is only probably wrong. Its maker is then
told whether all ranks agreed, and decides itself whether to warn.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

_DOUBT = "?"


class Claim(NamedTuple):
    """What a rank says about its data, and the user's line that it comes from.

    For a doubt, `ranks` counts those that have said the same.
    """

    text: str
    line: str
    ranks: int = 0


#: Claims by key. In a merged message, None marks a key on which ranks differ.
ClaimsByKey = dict[str, Claim | None]


class PendingClaims:
    """The claims that the next exchange among a set of ranks will compare."""

    def __init__(self) -> None:
        self._pending: ClaimsByKey = {}
        self._doubts: dict[str, Callable[[bool], None]] = {}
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

    def doubt(self, key: str, text: str, conclude: Callable[[bool], None]) -> None:
        """Have `conclude` called with whether all ranks said `text`, if the others say anything."""
        self._pending[_DOUBT + key] = Claim(text, "", 1)
        self._doubts[_DOUBT + key] = conclude

    def settle_doubts(self, merged: ClaimsByKey, size: int) -> None:
        """Answer the doubts among the `merged` claims of `size` ranks."""
        for key, claim in merged.items():
            conclude = self._doubts.pop(key, None)
            if conclude and (claim is None or claim.ranks == size):
                conclude(claim is not None)

    @staticmethod
    def without_doubts(merged: ClaimsByKey) -> ClaimsByKey:
        """The claims that ranks must agree on."""
        return {key: claim for key, claim in merged.items() if not key.startswith(_DOUBT)}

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
        other = low.get(key, claim)
        if other is None or claim is None or (other.text, other.line) != (claim.text, claim.line):
            merged[key] = None
        else:
            merged[key] = claim._replace(ranks=claim.ranks + other.ranks) if key in low else claim
    return merged
