"""Keeps a forked child, such as a `DataLoader` worker, from touching its parent's job."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator

_actions: list[Callable[[], object]] = []


@contextlib.contextmanager
def in_children_meanwhile(action: Callable[[], object]) -> Iterator[None]:
    """Run `action` in every child that is forked while this context manager is entered."""
    _actions.append(action)
    try:
        yield
    finally:
        _actions.remove(action)


def abandon(*objects: object) -> None:
    """Leak `objects`, so that their destructors never run in this child.

    Their threads did not survive the fork, and their sockets still belong to the parent.
    """
    for each in objects:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))


def _after_fork() -> None:
    for action in _actions:
        action()


os.register_at_fork(after_in_child=_after_fork)
