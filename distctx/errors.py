"""The exceptions that distctx raises, and the warning that it gives."""

from collections.abc import Iterable
from typing import Literal

FailureKind = Literal["exception", "died", "unresponsive"]


class DistctxError(Exception):
    """The base class of all distctx errors. All of them can be pickled."""


class LaunchError(DistctxError):
    """The job could not start, for example because a rank is missing or a port is in use."""


class UsageError(DistctxError):
    """distctx was used incorrectly, such as by calling a collective outside the `with` block."""


class CollectiveMismatch(DistctxError):
    """Ranks made different collective calls, or passed values that do not match."""


class CollectiveTimeout(DistctxError):
    """Some ranks are alive, but did not reach a collective call in time.

    Args:
        message: The report, which shows where each rank is.
        missing: The ranks that did not arrive, numbered as in the whole job. They are kept as a
            list in the attribute of the same name.
    """

    def __init__(self, message: str = "", missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing = list(missing)


class RankFailure(DistctxError):
    """Another rank raised an exception, died or stopped answering.

    All arguments but `message` are kept as attributes of the same name.

    Args:
        message: The report.
        rank: The rank that failed, numbered as in the whole job.
        host: The name of that rank's host.
        kind: How the rank failed: "exception", "died" or "unresponsive".
        remote_traceback: The traceback of that rank's exception as text, or None if it raised none.
    """

    #: Whether the failed rank's exception is of a type that `distctx.run` retries.
    _is_transient = False

    def __init__(
        self,
        message: str = "",
        rank: int = 0,
        host: str = "",
        kind: FailureKind = "exception",
        remote_traceback: str | None = None,
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.host = host
        self.kind = kind
        self.remote_traceback = remote_traceback


class CheckpointError(DistctxError):
    """A checkpoint could not be written or read, or does not match the state being restored."""


class DivergenceWarning(UserWarning):
    """Ranks saved different state, or called one reduction or gather from different lines."""
