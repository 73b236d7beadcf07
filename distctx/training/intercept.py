"""Taking over one method of one of the user's objects, until the block ends."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from distctx._internal.exit_hooks import ExitHooks


class Intercept:
    """Sits in an object's `__dict__` in place of a method, and passes each call to a handler.

    The object keeps its class, and a copy or pickle of it gets the ordinary method. Only weak
    references are held, so the intercept keeps neither the object nor an engine alive.

    Args:
        owner: The user's object.
        name: The method's name.
        handler: Called with the owner, a function that does what the method did before, and the
            call's arguments. If it is a method whose object has gone, calls go straight on.
        exit_hooks: Removes the intercept again.
    """

    def __init__(
        self, owner: Any, name: str, handler: Callable[..., Any], exit_hooks: ExitHooks
    ) -> None:
        self._owner, self._name = weakref.ref(owner), name
        self._handler = (
            weakref.WeakMethod(handler) if inspect.ismethod(handler) else lambda: handler
        )
        #: What was there before, such as the wrapper that a scheduler puts on `optimizer.step`.
        self._earlier: Any = vars(owner).get(name)
        if isinstance(self._earlier, Intercept):
            self._earlier = self._earlier._earlier
        # A scheduler looks for its own mark on `optimizer.step`, and warns if that is gone.
        vars(self).update({**getattr(self._earlier, "__dict__", {}), **vars(self)})
        vars(owner)[name] = self
        exit_hooks.on_any_exit(_remove, weakref.ref(self))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the handler, or else the method."""
        handler, original = self._handler(), self._original
        if handler is None:
            return original(*args, **kwargs)
        return handler(self._owner(), original, *args, **kwargs)

    @property
    def __func__(self) -> Callable[..., Any]:
        """What a scheduler that is made later wraps, taking this object for a bound method."""
        return lambda owner, *args, **kwargs: self(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(type(self._owner()), self._name), self._owner())

    def remove(self) -> None:
        """Put the method back, unless something has been put on top of this."""
        owner = self._owner()
        if owner is not None and vars(owner).get(self._name) is self:
            del vars(owner)[self._name]
            if self._earlier is not None:
                vars(owner)[self._name] = self._earlier

    def _original(self, *args: Any, **kwargs: Any) -> Any:
        owner = self._owner()
        method = self._earlier or getattr(type(owner), self._name).__get__(owner)
        return method(*args, **kwargs)


def call_past(owner: Any, name: str) -> Any:
    """Call a method, and not any intercept of it."""
    method = getattr(owner, name)
    return method._original() if isinstance(method, Intercept) else method()


def without_intercepts(state: Any) -> Any:
    """An object's attributes, less the intercepts among them."""
    if not isinstance(state, dict):
        return state
    return {name: value for name, value in state.items() if not isinstance(value, Intercept)}


def keep_out_of_copies(owner: Any, exit_hooks: ExitHooks) -> None:
    """Have a copy or a pickle of `owner` show no trace of its intercepts."""
    Intercept(owner, "__getstate__", _plain_attributes, exit_hooks)


def _plain_attributes(owner: Any, getstate: Callable[[], Any]) -> Any:
    """Before Python 3.11, `object` has no `__getstate__`."""
    return without_intercepts(getstate() if hasattr(type(owner), "__getstate__") else vars(owner))


def _remove(reference: weakref.ref[Intercept]) -> None:
    if intercept := reference():
        intercept.remove()
