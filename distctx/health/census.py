"""Asking a group what each of its ranks is doing, with no rank hearing from all the others.

Each rank adds its own answer, and passes the merged answers on whenever they grow.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from distctx.health.network import Mesh
from distctx.health.reports import Side, merge_sides

# Closed this long after the last news, so that a frozen rank cannot hold it open.
_QUIET = 0.75
_KEPT = 2.0

#: (channel, number of the operation asked about, occasion); 0 is a raw call, below 0 any wait.
Question = tuple[str, int, str]
Conclusion = Callable[[list[Side]], None]


@attrs.define
class _Tally:
    members: Sequence[int]
    sides: list[Side]
    changed_at: float
    unsent: bool = True
    conclusions: list[Conclusion] = attrs.Factory(list)

    @property
    def heard(self) -> int:
        mask = 0
        for side in self.sides:
            mask |= side.mask
        return mask


class Census:
    def __init__(
        self, mesh: Mesh, members: dict[str, Sequence[int]], answer: Callable[[Question], Side]
    ) -> None:
        self._mesh, self._members, self._answer = mesh, members, answer
        self._open: dict[Question, _Tally] = {}

    def ask(self, question: Question, now: float, conclude: Conclusion) -> None:
        self._join(question, now).conclusions.append(conclude)

    def hear(self, message: dict[str, Any], now: float) -> None:
        question = tuple(message["census"])
        if question[0] in self._members:
            tally = self._join(question, now)
            before = tally.heard
            theirs = [Side(int(mask, 16), *rest) for mask, *rest in message["sides"]]
            if any(side.mask & ~before for side in theirs):
                news = [attrs.evolve(side, mask=side.mask & ~before) for side in theirs]
                tally.sides = merge_sides(tally.sides, [side for side in news if side.mask])
                tally.changed_at, tally.unsent = now, True

    def advance(self, now: float) -> None:
        for question, tally in list(self._open.items()):
            if tally.unsent:
                tally.unsent = False
                sides = [(f"{side.mask:x}", *attrs.astuple(side)[1:]) for side in tally.sides]
                self._mesh.publish({"census": question, "sides": sides}, tally.members)
            quiet = now - tally.changed_at
            if quiet > _QUIET or tally.heard.bit_count() == len(tally.members):
                while tally.conclusions:
                    tally.conclusions.pop()(tally.sides)
            if quiet > _KEPT:
                del self._open[question]

    def _join(self, question: Question, now: float) -> _Tally:
        if question not in self._open:
            self._open[question] = _Tally(self._members[question[0]], [self._answer(question)], now)
        return self._open[question]
