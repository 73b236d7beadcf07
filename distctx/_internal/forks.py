"""Keeping a forked child, such as a loader worker, out of its parent's job."""

import ctypes
import os
from collections.abc import Callable

_descriptors: list[int] = []


def in_every_child(action: Callable[[], object]) -> None:
    os.register_at_fork(after_in_child=action)


def abandon(*objects: object) -> None:
    """Never destroy these. Their threads are gone, and their sockets are still the parent's."""
    for each in objects:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))


def close_in_children(descriptor: int) -> None:
    """For a descriptor that stays open for the life of the process."""
    _descriptors.append(descriptor)


def _close_descriptors() -> None:
    while _descriptors:
        os.close(_descriptors.pop())


in_every_child(_close_descriptors)
