"""What each rank puts into an exchange, and how two such messages merge.

This is the whole decision "do these calls go together?", as a function of data.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from distctx.collectives import claims
from distctx.collectives.claims import ClaimsByRule
from distctx.collectives.passes import Passes


class Envelope(NamedTuple):
    """The message of one rank, or of a run of ranks after merging.

    Attributes:
        signature: The call's description, and the order of gradient syncs before it. None once
            ranks are known to differ.
        lines: The user's line and the rank of the first caller, and then of one that called from
            another line, if any did. Empty where lines are not compared.
        claims: What samplers want compared.
        passes: Which uneven loaders' passes the callers are in, where those are compared.
        problem: Why some rank cannot take part, such as a value that does not pickle.
        payload: The operation's own data.
    """

    signature: tuple[str, int] | None
    lines: tuple[tuple[str, int], ...]
    claims: ClaimsByRule
    passes: Passes | None
    problem: str | None
    payload: Any


def merge(merge_payloads: Callable[[Any, Any], Any], low: Envelope, high: Envelope) -> Envelope:
    """The message of two neighbouring runs of ranks. Payloads merge only if the calls agree."""
    problem = low.problem or high.problem
    if problem or low.signature is None or low.signature != high.signature:
        return Envelope(None, (), {}, None, problem, None)
    lines = low.lines
    if len(lines) == 1 and high.lines:
        same_line = lines[0][0] == high.lines[0][0]
        lines += high.lines[1:] if same_line else high.lines[:1]
    all_claims = claims.merge(low.claims, high.claims) if low.claims or high.claims else {}
    passes = (
        low.passes.merged(high.passes) if low.passes and high.passes else low.passes or high.passes
    )
    payload = merge_payloads(low.payload, high.payload)
    return Envelope(low.signature, lines, all_claims, passes, None, payload)
