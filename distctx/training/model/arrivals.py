"""Following the gradients that arrive at a model's parameters."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from distctx._adapters import autograd_private
from distctx._internal.patches import Patches

# Watching or changing the gradients that arrive at parameters, for one backward pass.


@contextlib.contextmanager
def _registered(
    parameters: Iterable[torch.Tensor], register: Callable[[torch.Tensor], Any]
) -> Iterator[None]:
    handles = [register(parameter) for parameter in parameters if parameter.requires_grad]
    try:
        yield
    finally:
        for handle in handles:
            handle.remove()


def zeroing_gradients(
    parameters: Iterable[torch.Tensor],
) -> contextlib.AbstractContextManager[None]:
    """Each gradient arrives as zeros. Multiplying the loss by 0 would let NaN through."""
    return _registered(parameters, lambda p: p.register_hook(_zeros))


def _zeros(gradient: torch.Tensor | None) -> torch.Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)


def noticing_gradients(
    parameters: Iterable[torch.Tensor], notice: Callable[[torch.Tensor], None]
) -> contextlib.AbstractContextManager[None]:
    """Call `notice` with each parameter that gets a gradient."""
    return _registered(parameters, lambda p: p.register_post_accumulate_grad_hook(notice))


@contextlib.contextmanager
def blocking_gradients(
    parameters: Iterable[torch.Tensor], notice: Callable[[], None]
) -> Iterator[None]:
    """No gradient reaches these parameters; `notice` is called for each that would have.

    Freezing them would do the same, but would change what activation checkpointing recomputes.
    """
    nodes = []

    def block(gradients: Any) -> Any:
        notice()
        return (None,)

    def register(parameter: torch.Tensor) -> Any:
        nodes.append(torch.autograd.graph.get_gradient_edge(parameter).node)  # keeps it alive
        return nodes[-1].register_prehook(block)

    with _registered(parameters, register):
        yield


@contextlib.contextmanager
def unfrozen(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Let frozen parameters require gradients for a moment, as hooking or reaching one needs."""
    frozen = [p for p in parameters if not p.requires_grad]
    frozen = [p for p in frozen if p.is_floating_point() or p.is_complex()]
    for parameter in frozen:
        parameter.requires_grad_(True)
    try:
        with torch.enable_grad():
            yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


# The one record of which gradients have arrived at a model's parameters.
#
# A backward pass may be the engine's, or the user's own `loss.backward()`, through `engine(x)` or
# through any method of the model. The only place that sees all of them is a hook on each parameter.
# So there is one such hook, and whoever needs to know what a pass has done asks here.


#: Parameters, each with its gradient.
Pairs = Sequence[tuple[torch.Tensor, torch.Tensor]]


class Arrivals:
    """What backward passes have brought to one engine's parameters.

    Python's garbage collector cannot see a tensor's hooks. They refer to this object alone, and it
    refers to nothing of the engine's but weakly, so an engine that is dropped is freed.

    Args:
        patches: Takes the hooks off when the block ends.
        listener: A bound method, which is called with each parameter that gets a gradient.

    Attributes:
        count: How many gradients have arrived so far.
        are_averaged: Whether the gradients have been averaged over the ranks, with none since.
    """

    def __init__(self, patches: Patches, listener: Callable[[torch.Tensor], None]) -> None:
        self.count, self.are_averaged = 0, False
        self._patches = patches
        #: By each parameter's `id`, its hook. A weak reference to it would make `Module.to` fail.
        self._hooks: dict[int, RemovableHandle] = {}
        self._unhooked: set[int] = set()
        self._listener = weakref.WeakMethod(listener)
        #: What a pass that has stayed local has left: each gradient's version, and their norms.
        self._local: tuple[dict[int, int], torch.Tensor] | None = None

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        """Hook those that have no hook yet. Frozen ones too, as they may be unfrozen any time."""
        # A table of hooks goes with its parameter, whose `id` another may have by now.
        hooked = {key for key, hook in self._hooks.items() if hook.hooks_dict_ref() is not None}
        known = hooked | self._unhooked
        new = [parameter for parameter in parameters if id(parameter) not in known]
        with unfrozen(new):
            for parameter in (each for each in new if each.requires_grad):
                hook = parameter.register_post_accumulate_grad_hook(self.note)
                self._hooks[id(parameter)] = hook
                self._patches.add_hook(hook)

    def leave_unhooked(self, parameters: Iterable[torch.Tensor]) -> None:
        """Have `watch` pass over these, since their backend calls `note` for them."""
        self._unhooked.update(map(id, parameters))

    def note_averaged(self) -> None:
        """Note that every rank now has the mean of the ranks' gradients."""
        self.are_averaged = True
        self._local = None

    def note_dropped(self) -> None:
        """Note that the gradients were zeroed or dropped, which is no edit."""
        self.are_averaged = False
        self._local = None

    def note_left_local(self, pairs: Pairs) -> None:
        """Remember these parameters' gradients, which a backward pass has left unaveraged."""
        if pairs:
            versions = {id(p): autograd_private.version(gradient) for p, gradient in pairs}
            self._local = versions, _norms(gradient for _, gradient in pairs)

    def were_edited_before_averaging(self, pairs: Callable[[], Pairs]) -> bool:
        """Whether a gradient that is still only this rank's has changed since its pass ended.

        An edit through `data` shows only in the norm, so this waits for the device if there is one.
        """
        if self._local is None:
            return False
        versions, norms = self._local
        now = {id(parameter): gradient for parameter, gradient in pairs()}
        left = {i: (now[key], v) for i, (key, v) in enumerate(versions.items()) if key in now}
        if any(autograd_private.version(gradient) != v for gradient, v in left.values()):
            return True
        gradients = [gradient for gradient, _ in left.values()]
        return bool(left) and not torch.equal(_norms(gradients), norms[list(left)])

    def note(self, parameter: torch.Tensor) -> None:
        """Note that the running backward pass has added to the gradient of `parameter`."""
        self.count += 1
        self.are_averaged = False
        self._local = None
        if listener := self._listener():
            listener(parameter)


def _norms(gradients: Iterable[torch.Tensor]) -> torch.Tensor:
    with torch.no_grad():
        return autograd_private.norms(list(gradients)).nan_to_num(-1)
