"""Undoing what a block has done to other people's objects."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

# One record of what distctx has changed in somebody else's objects, which can undo it all.
#
# A change is recorded as the function that takes it off. That function returns another, which puts
# it back on, so the same record serves the end of the block and a pause such as
# `engine.evaluating()`. The record refers to the changed objects only weakly, so it keeps no
# dropped model alive.


PutBack = Callable[[], object]
#: Takes one change off. It returns None if there is nothing to put back.
TakeOff = Callable[[], PutBack | None]


class Patches:
    """The changes that one engine, or one block, has made."""

    def __init__(self) -> None:
        self._changes: list[TakeOff] = []

    def add(self, take_off: TakeOff) -> None:
        """Record a change that has been made. A method's object is not kept alive for it."""
        reference = _weakly(take_off)
        self._changes.append(lambda: (method := reference()) and method())

    def add_hook(self, handle: Any) -> None:
        """Record a hook, by the handle that torch returned for it."""
        # torch keeps a hook's options, such as `always_call`, in further tables under its id.
        for table in (handle.hooks_dict_ref, *handle.extra_dict_ref):
            self.add(functools.partial(_take_off_hook, table, handle.id))

    def set_attribute(self, owner: object, name: str, value: Any) -> None:
        """Give `owner` an attribute that it does not have."""
        reference = weakref.ref(owner)
        vars(owner)[name] = value
        self.add(lambda: None if reference() is None else take_out_of(vars(reference()), name))

    def remove_attribute(self, owner: object, name: str) -> None:
        """Take one of its own attributes from `owner`. Taking that change off is for good."""
        reference, value = weakref.ref(owner), vars(owner).pop(name)
        self.add(lambda: None if reference() is None else vars(reference()).update({name: value}))

    def set_class(self, owner: object, kind: type) -> None:
        """Give `owner` another class."""
        before, owner.__class__ = type(owner), kind
        self.add_class(owner, before)

    def add_class(self, owner: object, before: type) -> None:
        """Record that `owner` was of the class `before`, until it got its present one."""
        kind, reference = type(owner), weakref.ref(owner)

        def change_to(wanted: type) -> None:
            if (changed := reference()) is not None:
                changed.__class__ = wanted

        def take_off() -> PutBack:
            change_to(before)
            return functools.partial(change_to, kind)

        self.add(take_off)

    def intercept(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        """Pass each call of one method to `handler`. See `Intercept` for the arguments."""
        intercept = Intercept(owner, name, handler)
        intercept.put_on()
        self.add(intercept.take_off)

    def keep_out_of_copies(self, owner: Any) -> None:
        """Have a copy or a pickle of `owner` show no trace of its intercepts."""
        self.intercept(owner, "__getstate__", _plain_attributes)

    def take_off(self) -> PutBack:
        """Take all changes off, the latest first. So one record can be a change in another."""
        stack = contextlib.ExitStack()
        for take_off in reversed(self._changes):
            if put_back := take_off():
                stack.callback(put_back)
        return stack.close

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Take all changes off for the length of the `with`."""
        put_back = self.take_off()
        try:
            yield
        finally:
            put_back()

    def undo(self) -> None:
        """Take all changes off for good, the latest first."""
        while self._changes:
            self._changes.pop()()


class Intercept:
    """Sits in the `__dict__` of an object or a class in place of a method.

    An object keeps its class, and a copy or pickle of it gets the ordinary method.

    Args:
        owner: The object or class.
        name: The method's name.
        handler: Called with the owner, a function that does what the method did before, and the
            call's arguments. If it is a method whose object has gone, calls go straight on.
    """

    def __init__(self, owner: Any, name: str, handler: Callable[..., Any]) -> None:
        self._owner, self._name, self._handler = weakref.ref(owner), name, _weakly(handler)
        self._is_on = False
        #: What was there before, such as the wrapper that a scheduler puts on `optimizer.step`.
        self._earlier: Any = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the handler, or else the method."""
        handler = self._handler() if self._is_on else None
        if handler is None:
            return self.original(*args, **kwargs)
        return handler(self._owner(), self.original, *args, **kwargs)

    def __get__(self, instance: Any, kind: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @property
    def __func__(self) -> Callable[..., Any]:
        """What a scheduler that is made later wraps, taking this object for a bound method."""
        return lambda owner, *args, **kwargs: self(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(type(self._owner()), self._name), self._owner())

    def original(self, *args: Any, **kwargs: Any) -> Any:
        """Do what the method did before."""
        owner = self._owner()
        if self._earlier:
            method = self._earlier
        elif isinstance(owner, type):  # which inherits it
            method = getattr(super(owner, owner), self._name)
        else:
            method = getattr(type(owner), self._name).__get__(owner)
        return method(*args, **kwargs)

    def put_on(self) -> None:
        """Take the method's place. On an object, that ends any earlier intercept of it."""
        owner = self._owner()
        self._is_on, self._earlier = True, vars(owner).get(self._name)
        if isinstance(self._earlier, Intercept) and not isinstance(owner, type):
            self._earlier = self._earlier._earlier
        # A scheduler looks for its own mark on `optimizer.step`, and warns if that is gone.
        vars(self).update({**getattr(self._earlier, "__dict__", {}), **vars(self)})
        self._install(self)

    def take_off(self) -> PutBack | None:
        """Put the method back. If another tool has patched over this, just pass its calls on."""
        owner, self._is_on = self._owner(), False
        if owner is None or vars(owner).get(self._name) is not self:
            return functools.partial(setattr, self, "_is_on", True)
        earlier = self._earlier
        while isinstance(earlier, Intercept) and not earlier._is_on:
            earlier = earlier._earlier
        self._install(earlier)
        put_on: Callable[[], object] = self.put_on
        return put_on

    def _install(self, method: Any) -> None:
        owner = self._owner()
        if isinstance(owner, type) and method is None:
            delattr(owner, self._name)
        elif isinstance(owner, type):
            setattr(owner, self._name, method)
        elif method is None:
            del vars(owner)[self._name]
        else:
            vars(owner)[self._name] = method


def _take_off_hook(reference: Callable[[], Any], key: int) -> PutBack | None:
    """Take a hook out of its table. Putting it back keeps its place among the others."""
    table = reference()
    return None if table is None else take_out_of(table, key)


def take_out_of(table: dict[Any, Any], key: Any) -> PutBack | None:
    """Remove one entry of an ordered table. Putting it back keeps its place among the others."""
    if key not in table:
        return None
    place, hook = list(table).index(key), table.pop(key)

    def put_back() -> None:
        entries = list(table.items())
        entries.insert(place, (key, hook))
        table.clear()
        table.update(entries)

    return put_back


def _plain_attributes(owner: Any, getstate: Callable[[], Any]) -> Any:
    """Its state, less its intercepts. Before Python 3.11, `object` has no `__getstate__`."""
    state = getstate() if hasattr(type(owner), "__getstate__") else vars(owner)
    if not isinstance(state, dict):
        return state
    return {name: value for name, value in state.items() if not isinstance(value, Intercept)}


def _weakly(function: Callable[..., Any]) -> Callable[[], Callable[..., Any] | None]:
    """A reference that does not keep the object of a bound method alive."""
    return weakref.WeakMethod(function) if inspect.ismethod(function) else lambda: function


# What must happen when the outermost block ends.


class ExitHooks:
    """Lets whatever changes a model or the process inside a block undo that at its end."""

    def __init__(self) -> None:
        self._collective: list[Callable[[], object]] = []
        self._local = contextlib.ExitStack()

    def on_clean_exit(self, hook: Callable[[], object]) -> None:
        """Run `hook` on all ranks together, while they can still communicate."""
        self._collective.append(hook)

    def on_any_exit(self, hook: Callable[..., object], *args: Any) -> None:
        """Run `hook(*args)` however the block ends. It must not communicate."""
        self._local.callback(hook, *args)

    def new_patches(self) -> Patches:
        """A record of changes, which is undone however the block ends."""
        patches = Patches()
        self._local.callback(patches.undo)
        return patches

    def hold(self, resource: contextlib.AbstractContextManager[Any]) -> None:
        """Enter `resource` now, and leave it however the block ends."""
        self._local.enter_context(resource)

    def run_collective_hooks(self) -> None:
        """Run what `on_clean_exit` was given, the latest first."""
        while self._collective:
            self._collective.pop()()

    def close(self) -> None:
        """Run the other hooks, the latest first."""
        self._collective.clear()
        self._local.close()
