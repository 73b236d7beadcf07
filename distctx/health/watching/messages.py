"""The messages that watchdogs send to each other.

Each message is one line of JSON, `{"<class name>": [its fields]}`. Messages are not pickled,
because loading a pickle can run code.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple, get_args

from distctx.errors import (
    CollectiveMismatch,
    CollectiveTimeout,
    DistctxError,
    LaunchError,
    RankFailure,
)
from distctx.health.reports import RankStatus

_ERRORS = {
    kind.__name__: kind
    for kind in (CollectiveMismatch, CollectiveTimeout, LaunchError, RankFailure)
}


class Heartbeat(NamedTuple):
    """Says that a rank is alive, and how far it has come.

    Attributes:
        counts: How many operations the rank has begun on each channel.
        operations: How many it has begun on the default process group and on those of distctx.
        busy: Above zero while some rank works in a guard or is paused in a debugger. Each rank
            passes the number on one lower, so it falls to zero once no rank renews it.
        line: The line of the user's code that the rank is at.
    """

    counts: dict[str, int]
    operations: dict[str, int]
    busy: int
    line: str


class Question(NamedTuple):
    """What a census asks: which ranks have reached an operation, and where are the rest?

    Attributes:
        channel: The channel whose members should answer.
        occasion: Why the question is asked. Equal questions share one census.
        operation: The number of the operation on the channel, or one of the values below.
    """

    channel: str
    occasion: str
    operation: int


#: As `Question.operation`: a torch.distributed call that did not go through the context.
RAW_OPERATION = 0
#: As `Question.operation`: whichever operation a rank waits in.
ANY_OPERATION = -1
#: As `Question.operation`: anything at all, as long as the rank is not stuck.
NOT_STUCK = -2


class CensusAnswers(NamedTuple):
    """All the answers to `question` that the sender has heard so far."""

    question: Question
    statuses: list[RankStatus]


class SurveyQuestion(NamedTuple):
    """Asks every rank for its row of `distctx status`. `name` identifies the survey."""

    name: str
    stacks: bool


class SurveyRow(NamedTuple):
    """One rank's answer to the survey called `name`, on its way back to the rank that asked."""

    name: str
    row: dict[str, Any]


class SilenceWarning(NamedTuple):
    """Says that a rank has stopped sending heartbeats.

    Attributes:
        rank: The silent rank.
        progress: Its count of operations when it fell silent, which tells one silence from the
            next.
        text: The warning to log.
    """

    rank: int
    progress: int
    text: str


class FailureReport(NamedTuple):
    """The job has failed. The fields are an error's class name, message and attributes."""

    kind: str
    text: str
    fields: dict[str, Any]

    @classmethod
    def of(cls, error: DistctxError) -> FailureReport:
        """The report that carries `error`."""
        return cls(type(error).__name__, str(error), vars(error))

    def to_error(self) -> DistctxError:
        """The error that the sender had."""
        error: DistctxError = _ERRORS[self.kind](self.text)
        vars(error).update(self.fields)
        return error


class Goodbye(NamedTuple):
    """Says that the sender is leaving the `with` block normally, and will close its connection."""


class ConnectionLost(NamedTuple):
    """Stands for a connection that ended, and is never sent.

    `host_gone` is true if not even the kernel of the other host answered.
    """

    host_gone: bool


Message = (
    Heartbeat
    | CensusAnswers
    | SurveyQuestion
    | SurveyRow
    | SilenceWarning
    | FailureReport
    | Goodbye
)
_FLAT = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    """Encode `message` as one line, including the newline."""
    fields: Any = message
    if isinstance(message, CensusAnswers):
        # In hexadecimal, because Python refuses to read a decimal number of 15,000 bits.
        statuses = [(f"{status.mask:x}", *status[1:]) for status in message.statuses]
        fields = (message.question, statuses)
    return json.dumps({type(message).__name__: fields}, separators=(",", ":")).encode() + b"\n"


def decode(line: bytes) -> Message:
    """The inverse of `encode`."""
    ((name, fields),) = json.loads(line).items()
    if name == CensusAnswers.__name__:
        question, rows = fields
        statuses = [RankStatus(int(mask, 16), *rest) for mask, *rest in rows]
        return CensusAnswers(Question(*question), statuses)
    message: Message = _FLAT[name](*fields)
    return message
