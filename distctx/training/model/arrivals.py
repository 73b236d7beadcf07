"""Following the gradients that arrive at a model's parameters."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from distctx._adapters import autograd_private, dtensors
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


class GradientSnapshot:
    """Some gradients as they are now, to tell later whether the user's loop has edited them.

    An in-place change shows in a tensor's version, unless it goes through `data` or is made by a
    foreach operator on DTensors. Those show in the norms, but comparing them waits for the device.

    Args:
        pairs: Each parameter with its gradient.
        by_norm: Whether to compare the norms too.
    """

    def __init__(self, pairs: Pairs, by_norm: bool) -> None:
        self._held = [(p, gradient, autograd_private.version(gradient)) for p, gradient in pairs]
        self._norms = self._present_norms() if by_norm and pairs else None

    def was_edited(self) -> bool:
        """Whether any has been changed or replaced. Taking one away is no edit."""
        for parameter, gradient, version in self._held:
            was_replaced = parameter.grad is not gradient and parameter.grad is not None
            if was_replaced or autograd_private.version(gradient) != version:
                return True
        return self._norms is not None and not torch.equal(self._present_norms(), self._norms)

    def put_back(self) -> None:
        """Put back any gradient that a stray `parameter.grad = None` has taken away."""
        for parameter, gradient, _ in self._held:
            if parameter.grad is None:
                parameter.grad = gradient

    def _present_norms(self) -> torch.Tensor:
        shards = [dtensors.local(gradient).detach() for _, gradient, _ in self._held]
        return autograd_private.norms(shards).nan_to_num(-1)


class Arrivals:
    """What backward passes have brought to one engine's parameters.

    Python's garbage collector cannot see a tensor's hooks. They refer to this object only weakly,
    so an engine that is dropped is freed with its model.

    Args:
        patches: Takes the hooks off when the block ends.
        listener: A bound method, which is called with each parameter that gets a gradient.

    Attributes:
        count: How many gradients have arrived so far.
        local: What a pass has left unaveraged, if the last one has.
        are_averaged: Whether the gradients have been averaged over the ranks, with none since.
    """

    def __init__(self, patches: Patches, listener: Callable[[torch.Tensor], None]) -> None:
        self.are_averaged = False
        self.local: GradientSnapshot | None = None
        self._patches = patches
        #: By each parameter's `id`, its hook. A weak reference to it would make `Module.to` fail.
        self._hooks: dict[int, RemovableHandle] = {}
        self._unhooked: set[int] = set()
        self._watched: object = None
        self._listener = weakref.WeakMethod(listener)
        self._note_weakly = functools.partial(_note, weakref.ref(self))

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        """Hook those that have no hook yet. Frozen ones too, as they may be unfrozen any time."""
        if parameters is self._watched:
            return
        self._watched = parameters
        # A table of hooks goes with its parameter, whose `id` another may have by now.
        hooked = {key for key, hook in self._hooks.items() if hook.hooks_dict_ref() is not None}
        known = hooked | self._unhooked
        new = [parameter for parameter in parameters if id(parameter) not in known]
        with unfrozen(new):
            for parameter in (each for each in new if each.requires_grad):
                hook = parameter.register_post_accumulate_grad_hook(self._note_weakly)
                self._hooks[id(parameter)] = hook
                self._patches.add_hook(hook)

    def leave_unhooked(self, parameters: Iterable[torch.Tensor]) -> None:
        """Have `watch` pass over these, since their backend calls `note` for them."""
        self._unhooked.update(map(id, parameters))

    def note(self, parameter: torch.Tensor) -> None:
        """Note that the running backward pass has added to the gradient of `parameter`."""
        self.are_averaged, self.local = False, None
        if listener := self._listener():
            listener(parameter)

    def note_settled(self, are_averaged: bool) -> None:
        """Note that the gradients were averaged over the ranks, or else zeroed or dropped."""
        self.are_averaged, self.local = are_averaged, None


def _note(reference: weakref.ref[Arrivals], parameter: torch.Tensor) -> None:
    if arrivals := reference():
        arrivals.note(parameter)
