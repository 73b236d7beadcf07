"""Observing the gradients that backward passes accumulate into a model's parameters."""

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
    """Replace each arriving gradient with zeros. Multiplying the loss by 0 would keep a NaN."""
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
    """Keep all gradients away from these parameters, and call `notice` for each blocked one.

    Freezing the parameters would do the same, but would change what activation checkpointing
    recomputes.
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
    """Temporarily set `requires_grad` on frozen parameters, as registering a hook requires."""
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


# The record of which gradients have arrived at a model's parameters.
#
# A backward pass may be the engine's or the user's own `loss.backward()`, and may go through
# `engine(x)` or through any method of the model. Only a hook on each parameter sees all of them. So
# each parameter has one such hook, and everything that needs to know about it goes through
# `Arrivals`.


#: Parameters, each with its gradient.
Pairs = Sequence[tuple[torch.Tensor, torch.Tensor]]


class GradientSnapshot:
    """A record of some gradients, to tell later whether the user's loop has edited them.

    An in-place change shows in a tensor's version counter, unless it goes through `data` or is made
    by a foreach operator on DTensors. Those changes show in the norms, but comparing norms waits
    for the device.

    Args:
        pairs: Each parameter with its gradient.
        by_norm: Whether to compare the norms too.
    """

    def __init__(self, pairs: Pairs, by_norm: bool) -> None:
        self._held = [(p, gradient, autograd_private.version(gradient)) for p, gradient in pairs]
        self._norms = self._present_norms() if by_norm and pairs else None

    def was_edited(self) -> bool:
        """Whether any gradient was changed or replaced. Setting one to None does not count."""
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
    """Tracks the gradients that backward passes accumulate into one engine's parameters.

    Python's garbage collector cannot see a tensor's hooks. So the hooks refer to this object only
    weakly, and an engine that is dropped is freed together with its model.

    Args:
        patches: Removes the hooks when the `with` block ends.
        listener: A bound method, which is called with each parameter that gets a gradient.

    Attributes:
        local: If the last backward pass has left its gradients unaveraged, a snapshot of them.
        are_averaged: Whether the gradients were averaged over the ranks, and none has arrived
            since.
    """

    def __init__(self, patches: Patches, listener: Callable[[torch.Tensor], None]) -> None:
        self.are_averaged = False
        self.local: GradientSnapshot | None = None
        self._patches = patches
        #: Each parameter's hook, by the parameter's `id`. A weak reference to the parameter itself
        #: would make `Module.to` fail.
        self._hooks: dict[int, RemovableHandle] = {}
        self._unhooked: set[int] = set()
        self._watched: object = None
        self._listener = weakref.WeakMethod(listener)
        self._note_weakly = functools.partial(_note, weakref.ref(self))

    def watch(self, parameters: Iterable[torch.Tensor]) -> None:
        """Hook each parameter that has no hook yet, even a frozen one, as it may be unfrozen."""
        if parameters is self._watched:
            return
        self._watched = parameters
        # A parameter's table of hooks is freed with it, and a new parameter may reuse its `id`.
        hooked = {key for key, hook in self._hooks.items() if hook.hooks_dict_ref() is not None}
        known = hooked | self._unhooked
        new = [parameter for parameter in parameters if id(parameter) not in known]
        with unfrozen(new):
            for parameter in (each for each in new if each.requires_grad):
                hook = parameter.register_post_accumulate_grad_hook(self._note_weakly)
                self._hooks[id(parameter)] = hook
                self._patches.add_hook(hook)

    def leave_unhooked(self, parameters: Iterable[torch.Tensor]) -> None:
        """Make `watch` skip these parameters, because their strategy calls `note` for them."""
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
