"""Telling a loader when the user really gets a batch that was read ahead.

`engine.accumulate` reads a whole window before it hands out the first batch, and there may be a
progress bar or a `map` between it and the loader. So the two meet here: what a loader does "when
this batch is handed out" is put off while anything on the same thread is reading ahead.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

Action = Callable[[], None]
#: In place of an item, when the iterator has run out.
END: Any = object()


class _Collecting(threading.local):
    actions: list[tuple[Action, Action | None]] | None = None


_collecting = _Collecting()


def when_handed_out(action: Action, if_given_up: Action | None = None) -> None:
    """Run `action` once the item that is being produced reaches the user's code.

    Args:
        action: What to do then.
        if_given_up: What to do instead if the loop is declared over before this item.
    """
    if _collecting.actions is None:
        action()
    else:
        _collecting.actions.append((action, if_given_up))


class ReadAhead(NamedTuple):
    """An item or `END`, with what is to be done when it is handed out."""

    item: Any
    actions: list[tuple[Action, Action | None]]

    def hand_out(self) -> Any:
        """The item, which now counts as consumed."""
        for action, if_given_up in self.actions:
            when_handed_out(action, if_given_up)
        return self.item

    def give_up(self) -> None:
        """End the loop without this item, as if its source had run out."""
        for action, if_given_up in self.actions:
            if self.item is END:
                when_handed_out(action)
            elif if_given_up:
                when_handed_out(if_given_up)


def read(items: Iterator[Any]) -> ReadAhead:
    """The next item, which does not count as consumed yet."""
    actions: list[tuple[Action, Action | None]] = []
    outer, _collecting.actions = _collecting.actions, actions
    try:
        return ReadAhead(next(items, END), actions)
    finally:
        _collecting.actions = outer
