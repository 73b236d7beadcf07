"""Everything that distctx raises or warns with."""

from collections.abc import Iterable
from typing import Literal

FailureKind = Literal["exception", "died", "unresponsive"]


class DistctxError(Exception):
    """The base of all distctx errors. Each survives pickling."""


class LaunchError(DistctxError):
    """The job could not start: a broken environment, a missing rank, a port in use."""


class UsageError(DistctxError):
    """A call that cannot be right, such as a collective outside the block."""


class CollectiveMismatch(DistctxError):
    """Ranks made different calls, or passed values that do not go together."""


class CollectiveTimeout(DistctxError):
    """Live ranks did not arrive in time. `missing` lists them, by rank in the whole job."""

    def __init__(self, message: str = "", missing: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.missing = list(missing)


class RankFailure(DistctxError):
    """Another rank raised, died or stopped answering.

    Attributes:
        rank: That rank, in the whole job.
        host: Its host.
        kind: "exception", "died" or "unresponsive".
        remote_traceback: The traceback of its exception, or None.
    """

    #: Whether that rank has found its exception to be one that `distctx.run` retries.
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
    """A checkpoint could not be written, read or fitted to the state."""


class DivergenceWarning(UserWarning):
    """Ranks saved different state, or met in one reduction or gather from different lines."""
