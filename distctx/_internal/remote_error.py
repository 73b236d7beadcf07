"""Carrying an exception to another process, with its type and its traceback."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from collections.abc import Callable
from typing import Any

import attrs

from distctx._internal import frames


class RemoteTraceback(Exception):
    """The cause attached to an exception that was first raised somewhere else."""


@attrs.frozen
class RemoteError:
    """An exception in a form that always pickles, even if the exception itself does not.

    Attributes:
        rank: Where it was raised.
        lineage: The names of its class and that class's bases, for when `pickled` will not load.
        message: Its text.
        traceback: Its formatted traceback.
        pickled: The exception itself, or nothing.
    """

    rank: int
    lineage: tuple[str, ...]
    message: str
    traceback: str
    pickled: bytes

    @classmethod
    def capture(
        cls, error: BaseException, rank: int, dumps: Callable[[Any], bytes] = pickle.dumps
    ) -> RemoteError:
        """Record `error`, which was raised on `rank`."""
        try:
            pickled = dumps(error)
        except Exception:
            pickled = b""
        lineage = tuple(_name(kind) for kind in type(error).__mro__)
        return cls(rank, lineage, str(error), "".join(traceback.format_exception(error)), pickled)

    def rebuild(self) -> BaseException:
        """Return the exception, with the remote traceback as its cause.

        If it cannot be unpickled, the result is of the nearest base class that this process knows.
        """
        error, trace = self._instance(), frames.without_ours(self.traceback)
        error.__cause__ = RemoteTraceback(f"raised on rank {self.rank}:\n{trace}")
        return error

    def _instance(self) -> BaseException:
        # An exception with its own __init__ often fails to unpickle, or comes back reworded.
        with contextlib.suppress(Exception):
            error: BaseException = pickle.loads(self.pickled)
            if str(error) != self.message:
                error.args = (self.message,)
            return error
        known, queue = {}, [BaseException]
        while queue:
            kind = queue.pop()
            known[_name(kind)] = kind
            queue += kind.__subclasses__()
        for kind in (known[name] for name in self.lineage if name in known):
            with contextlib.suppress(Exception):
                error = kind.__new__(kind)
                error.args = (self.message,)
                str(error)
                return error
        return RuntimeError(self.message)


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"
