"""Raising the limit on open files, which on many systems is 1,024 until a process asks for more."""

import resource

import psutil

_SPARE = 64


def make_room(count: int) -> bool:
    """Raise the limit if this process cannot open `count` more files. Return whether it now can."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = psutil.Process().num_fds() + count + _SPARE
    if 0 <= soft < needed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(hard, needed), hard))
        except (ValueError, OSError):
            return False
    return True
