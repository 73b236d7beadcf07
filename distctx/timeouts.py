"""How long each kind of wait may last."""

import math
import os
from datetime import timedelta
from numbers import Real
from typing import Any

import attrs

from distctx.errors import UsageError

# Stands in for "never" where torch wants a finite timeout.
FOREVER = timedelta(days=365)


def seconds(value: float | timedelta, name: str = "a timeout") -> float:
    """`value` as seconds, if it is a valid limit. `name` is what an error calls it."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, Real) or not number > 0:
        raise UsageError(
            f"{name} is {value!r}. Give seconds above zero, a timedelta, or math.inf for never."
        )
    return float(number)


def backstop(timeouts: "Timeouts") -> timedelta:
    """torch's own timeout. The watchdog keeps the deadline; this is for waits it cannot see."""
    return timedelta(days=1, seconds=min(timeouts.collective, FOREVER.total_seconds()))


def _default(field: str, fallback: float) -> Any:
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
    """Limits in seconds. `DISTCTX_TIMEOUT_<FIELD>` replaces a default; `math.inf` is never.

    Attributes:
        startup: for every rank to start.
        collective: for a live rank to reach a collective that others wait in.
        stall: before such a rank is reported as late.
        unresponsive: for a connected rank to say anything at all.
        unreachable: for a host that has dropped off the network.
        grace: for a rank to leave a failed block, before its process is ended.
        stuck: before a rank whose stack and counters stand still is reported. It is never ended.
    """

    startup: float = attrs.field(default=_default("startup", 600), converter=seconds)
    collective: float = attrs.field(default=_default("collective", 1800), converter=seconds)
    stall: float = attrs.field(default=_default("stall", 60), converter=seconds)
    unresponsive: float = attrs.field(default=_default("unresponsive", 600), converter=seconds)
    unreachable: float = attrs.field(default=_default("unreachable", 60), converter=seconds)
    grace: float = attrs.field(default=_default("grace", 30), converter=seconds)
    stuck: float = attrs.field(default=_default("stuck", 600), converter=seconds)


def check_timeouts(timeouts: object) -> Timeouts | None:
    """The user's `timeouts=`, if it is a `Timeouts` or None."""
    if timeouts is None or isinstance(timeouts, Timeouts):
        return timeouts
    raise UsageError(f"timeouts={timeouts!r} is not a Timeouts. Use Timeouts(stall=...).")
