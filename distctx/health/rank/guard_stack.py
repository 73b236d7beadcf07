"""The leader guards that a rank is inside."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

import attrs


@attrs.frozen(eq=False)
class Guard:
    """A stretch of code that some ranks stay out of.

    Attributes:
        name: What an error calls it, such as "leader_first()".
        owner: The group whose guard it is.
        excludes: Says whether a rank of the job stays out.
        is_exclusive: Whether those ranks never run the code, rather than at another time.
    """

    name: str
    owner: object
    excludes: Callable[[int], bool]
    is_exclusive: bool = False


class GuardStack:
    """The guards that the rank's own thread is inside. It is true while there is any."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        self._guards: list[Guard] = []

    def __bool__(self) -> bool:
        return bool(self._guards)

    @property
    def outermost(self) -> Guard | None:
        """The guard that was entered first. Safe to read from another thread."""
        return next(iter(self._guards[:1]), None)

    @property
    def innermost(self) -> Guard | None:
        """The guard that was entered last. Safe to read from another thread."""
        return next(iter(self._guards[-1:]), None)

    @contextlib.contextmanager
    def inside(self, guard: Guard) -> Iterator[None]:
        """Hold `guard` for the length of the `with`."""
        if threading.get_ident() != self._thread:
            yield  # a background thread, such as a logger's, keeps no rank from a collective
            return
        self._guards.append(guard)
        try:
            yield
        finally:
            self._guards.pop()

    def blocking(self, group: object, members: Sequence[int]) -> Guard | None:
        """A guard that makes a collective call on `group` impossible.

        A group's own guard counts even when the group has one rank, so that one process refuses
        what several would.
        """
        for guard in self._guards:
            if guard.owner is group or any(map(guard.excludes, members)):
                return guard
        return None

    def keeps_out_for_good(self, members: Sequence[int]) -> bool:
        """Whether some of `members` never run the code that this rank is in."""
        return any(each.is_exclusive and any(map(each.excludes, members)) for each in self._guards)
