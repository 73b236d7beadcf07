"""Checks on the ranks' data loading, which travel with other collective calls."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import NamedTuple

# Comparing facts about the ranks' data, without a round trip of their own.
#
# Every rank must give a sampler the same dataset, seed and epoch. Comparing those at once would
# make iterating over a sampler a collective call, which would hang a leader that reads one batch by
# itself. So an iteration only leaves a *claim*, and the next exchange carries that along.
#
# A loader has no name that is the same on all ranks, because one rank may create a loader that the
# others do not. So the ranks compare the whole set of claims that each has made since the last
# exchange.


class Requirement(enum.Enum):
    """What a rule requires of the ranks' claims."""

    AGREE = "no two ranks say different things, though some may say more than others"
    DIFFER = "nothing is said by all ranks"
    BE_SHARED = "what is binding on one rank is said by all"


class Rule(NamedTuple):
    """A requirement on one kind of claim, and the error for when it is not met.

    Attributes:
        must: What is required of the claims.
        problem: What it means if the requirement is not met.
        advice: What the user should do then.
        is_mismatch: Whether the error is a `CollectiveMismatch`, because the ranks have diverged,
            rather than a `UsageError` about an unsuitable argument.
        part: Separates claims that are compared independently, such as those of each loader worker.
    """

    must: Requirement
    problem: str
    advice: str
    is_mismatch: bool = False
    part: int = 0


class Claim(NamedTuple):
    """What a rank says about its data. See `Requirement.BE_SHARED` for `is_binding`."""

    text: str
    is_binding: bool = False


class ClaimSets(NamedTuple):
    """The claims that several ranks have made under one rule.

    Attributes:
        sets: Each distinct set of claims that a rank has made.
        ranks: One bit for each rank that has made any claim.
    """

    sets: frozenset[frozenset[Claim]]
    ranks: int


ClaimsByRule = dict[Rule, ClaimSets]
_NOTHING = ClaimSets(frozenset([frozenset()]), 0)


class PendingClaims:
    """The claims that the next exchange among a set of ranks will compare."""

    def __init__(self) -> None:
        self._pending: dict[tuple[Rule, object], tuple[Claim, str]] = {}
        self._taken: dict[tuple[Rule, object], tuple[Claim, str]] = {}

    def put(self, rule: Rule, claim: Claim, line: str, owner: object = None) -> Callable[[], None]:
        """Add a claim about the loader made at `line`, replacing any by the same `owner`.

        Returns:
            A function that withdraws the claim, if no exchange has taken it by then.
        """
        key, entry, pending = (rule, owner or claim), (claim, line), self._pending
        earlier, pending[key] = pending.get(key), entry

        def withdraw() -> None:
            if pending is self._pending and pending.get(key) is entry:
                del pending[key]
                if earlier:
                    pending[key] = earlier

        return withdraw

    def take(self, rank: int) -> ClaimsByRule:
        """Remove all pending claims, and return them for an exchange."""
        self._taken, self._pending = self._pending, {}
        by_rule: dict[Rule, set[Claim]] = {}
        for (rule, _), (claim, _) in list(self._taken.items()):
            by_rule.setdefault(rule, set()).add(claim)
        return {
            rule: ClaimSets(frozenset([frozenset(own)]), 1 << rank) for rule, own in by_rule.items()
        }

    def taken(self, rule: Rule) -> list[tuple[Claim, str]]:
        """The claims under `rule` that the last exchange took, each with its line."""
        return [entry for (each, _), entry in self._taken.items() if each == rule]


def merge(low: ClaimsByRule, high: ClaimsByRule) -> ClaimsByRule:
    """Merge the claims of two sets of ranks."""
    merged = {}
    for rule in {**low, **high}:
        first, second = low.get(rule, _NOTHING), high.get(rule, _NOTHING)
        merged[rule] = ClaimSets(first.sets | second.sets, first.ranks | second.ranks)
    return merged


def first_broken(merged: ClaimsByRule) -> Rule | None:
    """The first rule that the ranks' merged claims break. Every rank finds the same rule."""
    return next((rule for rule, said in merged.items() if not _holds(rule.must, said)), None)


def _holds(must: Requirement, said: ClaimSets) -> bool:
    texts = [{claim.text for claim in claims} for claims in said.sets]
    if must is Requirement.AGREE:
        return set().union(*texts) in texts
    said_by_all = set.intersection(*texts)
    if must is Requirement.DIFFER:
        return said.ranks.bit_count() < 2 or not said_by_all
    binding = {claim.text for claims in said.sets for claim in claims if claim.is_binding}
    return binding <= said_by_all


# Detecting a collective call in a loop whose length differs from rank to rank.
#
# An evaluation loader gives some ranks one batch more than others. If the loop gathers after each
# batch, the last gather of those ranks is paired with whatever the other ranks call next, and the
# two calls may well look alike. So an untagged gather or reduction also says which iterations over
# a loader the rank is in, and which of them have run out of batches.


#: Iterations of one or more ranks, each as its identity and whether it has run out of batches.
Iterations = frozenset[tuple[int, bool]]
_REMEMBERED = 4

UNEVEN_LOOP_ADVICE = (
    "Ranks had different numbers of batches, so only some of them made this call in the loop.\n"
    "Iterate over ctx.padded(loader), or gather once after the loop. If a rank that has run out\n"
    "of batches keeps making the call on purpose, give the calls the same tag=."
)


def are_uneven(iterations: Iterations) -> bool:
    """Whether one rank has finished an iteration that another rank is still in."""
    return len(dict(iterations)) < len(iterations)


class IterationLog:
    """One rank's latest iterations over loaders whose length may differ from rank to rank.

    An iteration is identified by the number of collective calls that were made before it began,
    which is the same on all ranks.

    Attributes:
        current: What this rank's next collective call will report about its iterations.
    """

    def __init__(self) -> None:
        self.current: Iterations = frozenset()
        self._has_ended: dict[int, bool] = {}

    def begin(self, identity: int, may_stop_early: bool) -> None:
        """Note that an iteration has begun, or has been asked for its second batch.

        Args:
            identity: The number of collective calls that were made before the iteration.
            may_stop_early: Whether it may still stop after one batch, as `next(iter(loader))` does.
        """
        if may_stop_early and identity in self._has_ended:
            return  # one rank's single read must not reopen an iteration that all have finished
        self._has_ended.pop(identity, None)
        self._has_ended[identity] = False
        for old in list(self._has_ended)[:-_REMEMBERED]:
            del self._has_ended[old]
        self.current = frozenset(self._has_ended.items())

    def end(self, identity: int, ran_out: bool) -> None:
        """Note the end of an iteration. A loop left by `break` says nothing about its length."""
        if ran_out:
            self._has_ended[identity] = True
        elif not self._has_ended.get(identity, True):
            del self._has_ended[identity]
        self.current = frozenset(self._has_ended.items())
