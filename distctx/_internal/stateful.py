"""The interface through which an object gives its state to a checkpoint, and takes it back."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import nn

#: The end of the error for a save of state that is half changed.
INTERRUPTED = (
    "so the state is half changed, and is not saved. A signal handler or an `except "
    "KeyboardInterrupt` can run at any moment. To save when a signal comes, use "
    "ctx.watch_preemption([signal.SIGINT, signal.SIGTERM]), and ask its requested() after each "
    "step."
)


class Stateful(NamedTuple):
    """How to save one object, and how to restore it in place.

    Restoring has two steps, so that a checkpoint that does not fit changes nothing. Every object on
    every rank is checked before any of them is loaded.

    Attributes:
        kind: Saved beside the state, so that it is never loaded into another kind of object.
        capture: Returns the state.
        check: Raises `CheckpointError` for a saved state that `load` could not accept.
        load: Loads a saved state into the object.
        model: The module in the object, if any, whose parameters a save inspects.
        weights: Returns the state of that module alone.
        is_sharded: Whether ZeRO has sharded the state, which the model's parameters may not show.
        holders: For an engine, the `Holders` of its model.
        even_out: Makes the replicas equal if the ranks' states differ. See `replicas.even_out`.
    """

    kind: str
    capture: Callable[[], Any]
    check: Callable[[Any], None]
    load: Callable[[Any], None]
    model: nn.Module | None = None
    weights: Callable[[], dict[str, Any]] = dict
    is_sharded: bool = False
    holders: Any = None
    even_out: Callable[[Sequence[int], Callable[[Any], str]], None] | None = None


@runtime_checkable
class OffersStateful(Protocol):
    """A distctx object, such as an engine or a loader, that defines how it is saved."""

    def __distctx_stateful__(self) -> Stateful: ...
