"""How long each kind of wait may last."""

import math
import os
from datetime import timedelta
from numbers import Real
from typing import Any

import attrs

from distctx.errors import UsageError

# Used for "no limit" where torch needs a finite timeout.
FOREVER = timedelta(days=365)


def seconds(value: float | timedelta, name: str = "a timeout") -> float:
    """Convert a timeout to seconds, or raise a `UsageError` that calls it `name`."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, Real) or not number > 0:
        raise UsageError(
            f"{name} is {value!r}. Give seconds above zero, a timedelta, or math.inf for never."
        )
    return float(number)


def backstop(timeouts: "Timeouts") -> timedelta:
    """The timeout to give torch. It only ends waits that the watchdog cannot see and time."""
    return timedelta(days=1, seconds=min(timeouts.collective, FOREVER.total_seconds()))


def _default(field: str, fallback: float) -> Any:
    """A default that reads the field's environment variable whenever a `Timeouts` is created."""

    def read() -> float:
        name = f"DISTCTX_TIMEOUT_{field.upper()}"
        text = os.environ.get(name, "").strip().strip("'\"")
        try:
            number = float(text or fallback)
        except ValueError:
            number = math.nan
        if not number > 0:
            raise UsageError(f"{name} is {text!r}. Give seconds above zero, or inf for never.")
        return number

    return attrs.Factory(read)


@attrs.frozen
class Timeouts:
    """How long distctx waits before it warns about a rank or ends the job.

    Give each limit in seconds or as a `timedelta`, or pass `math.inf` for no limit. An environment
    variable such as `DISTCTX_TIMEOUT_COLLECTIVE` replaces the default of its field.

    Attributes:
        startup: How long to wait for all ranks to start, before raising `LaunchError`.
        collective: How long ranks wait in a collective for a rank that is alive but late, before
            raising `CollectiveTimeout`.
        stall: How long they wait for such a rank before logging one warning with its stack.
        unresponsive: How long a connected rank may send no heartbeat, as when it is frozen, before
            the others raise `RankFailure`.
        unreachable: How long a host may be off the network before its ranks count as dead.
        grace: How long a rank may take to leave the `with` block after the job has failed, before
            its process is ended.
        stuck: How long a rank's stack and counters may stay unchanged before a warning is logged.
            The job is never ended for this.
    """

    startup: float = attrs.field(default=_default("startup", 600), converter=seconds)
    collective: float = attrs.field(default=_default("collective", 1800), converter=seconds)
    stall: float = attrs.field(default=_default("stall", 60), converter=seconds)
    unresponsive: float = attrs.field(default=_default("unresponsive", 600), converter=seconds)
    unreachable: float = attrs.field(default=_default("unreachable", 60), converter=seconds)
    grace: float = attrs.field(default=_default("grace", 30), converter=seconds)
    stuck: float = attrs.field(default=_default("stuck", 600), converter=seconds)


def check_timeouts(timeouts: object) -> Timeouts | None:
    """Return the user's `timeouts=` argument, after checking that it is a `Timeouts` or None."""
    if timeouts is None or isinstance(timeouts, Timeouts):
        return timeouts
    raise UsageError(f"timeouts={timeouts!r} is not a Timeouts. Use Timeouts(stall=...).")
