"""Keeping a forked child, such as a loader worker, out of its parent's job."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator

_descriptors: list[int] = []
_temporary_actions: list[Callable[[], object]] = []


def in_every_child(action: Callable[[], object]) -> None:
    """Run `action` in every child that this process forks from now on."""
    os.register_at_fork(after_in_child=action)


@contextlib.contextmanager
def in_children_meanwhile(action: Callable[[], object]) -> Iterator[None]:
    """Run `action` in any child that is forked during the `with`."""
    _temporary_actions.append(action)
    try:
        yield
    finally:
        _temporary_actions.remove(action)


def abandon(*objects: object) -> None:
    """Never destroy these. Their threads are gone, and their sockets are still the parent's."""
    for each in objects:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))


def close_in_children(descriptor: int) -> None:
    """Have children close `descriptor`, which stays open here for the life of the process."""
    _descriptors.append(descriptor)


def forget_descriptors() -> None:
    """Undo `close_in_children`, for descriptors that are being closed here."""
    _descriptors.clear()


def _after_fork() -> None:
    for action in _temporary_actions:
        action()
    while _descriptors:
        os.close(_descriptors.pop())


in_every_child(_after_fork)
