"""Changing the user's and torch's objects temporarily, and undoing that when a context ends."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

# Each change is recorded as the function that removes it. That function returns another one, which
# applies the change again. So the same record serves both the end of the `with` block and a pause
# such as `engine.evaluating()`. The record refers to the changed objects only weakly, so it never
# keeps a dropped model alive.


PutBack = Callable[[], object]
#: Removes one change. It returns a function that applies it again, or None if that is not needed.
TakeOff = Callable[[], PutBack | None]


class Patches:
    """A record of the changes that one engine or one session has made to other objects."""

    def __init__(self) -> None:
        self._changes: list[TakeOff] = []

    def add(self, take_off: TakeOff) -> None:
        """Record how to remove a change. A bound method's object is not kept alive for this."""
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
        """Remove an instance attribute. Once it is restored, it is never removed again."""
        reference, value = weakref.ref(owner), vars(owner).pop(name)
        self.add(lambda: None if reference() is None else vars(reference()).update({name: value}))

    def set_class(self, owner: object, kind: type) -> None:
        """Give `owner` another class."""
        before, owner.__class__ = type(owner), kind
        self.add_class(owner, before)

    def add_class(self, owner: object, before: type) -> None:
        """Record that the class of `owner` has been changed, and that it used to be `before`."""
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
        """Leave the intercepts on `owner` out of its copies and pickles."""
        self.intercept(owner, "__getstate__", _plain_attributes)

    def take_off(self) -> PutBack:
        """Remove all changes, the latest first, and return a function that applies them again.

        This method is itself a `TakeOff`, so one record can be added to another.
        """
        stack = contextlib.ExitStack()
        for take_off in reversed(self._changes):
            if put_back := take_off():
                stack.callback(put_back)
        return stack.close

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Remove all changes while the `with` block runs."""
        put_back = self.take_off()
        try:
            yield
        finally:
            put_back()

    def undo(self) -> None:
        """Remove all changes permanently, the latest first."""
        while self._changes:
            self._changes.pop()()


class Intercept:
    """Replaces a method, by sitting in the `__dict__` of an object or a class.

    An object keeps its class, and a copy or a pickle of it gets the ordinary method.

    Args:
        owner: The object or class.
        name: The method's name.
        handler: Called with the owner, the original method, and the call's arguments. If it is a
            bound method whose object has been freed, calls go straight to the original method.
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
        """Lets an LR scheduler that is created later wrap this as if it were a bound method."""
        return lambda owner, *args, **kwargs: self(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(type(self._owner()), self._name), self._owner())

    def original(self, *args: Any, **kwargs: Any) -> Any:
        """Call the method that this has replaced."""
        owner = self._owner()
        if self._earlier:
            method = self._earlier
        elif isinstance(owner, type):  # which inherits it
            method = getattr(super(owner, owner), self._name)
        else:
            method = getattr(type(owner), self._name).__get__(owner)
        return method(*args, **kwargs)

    def put_on(self) -> None:
        """Replace the method. On an object, this also replaces any earlier intercept of it."""
        owner = self._owner()
        self._is_on, self._earlier = True, vars(owner).get(self._name)
        if isinstance(self._earlier, Intercept) and not isinstance(owner, type):
            self._earlier = self._earlier._earlier
        # A scheduler looks for its own mark on `optimizer.step`, and warns if that is gone.
        vars(self).update({**getattr(self._earlier, "__dict__", {}), **vars(self)})
        self._install(self)

    def take_off(self) -> PutBack | None:
        """Restore the method. If another tool has patched over this one, only stop intercepting."""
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
    """Return `owner`'s state without intercepts. Before 3.11, `object` has no `__getstate__`."""
    state = getstate() if hasattr(type(owner), "__getstate__") else vars(owner)
    if not isinstance(state, dict):
        return state
    return {name: value for name, value in state.items() if not isinstance(value, Intercept)}


def _weakly(function: Callable[..., Any]) -> Callable[[], Callable[..., Any] | None]:
    """A reference that does not keep the object of a bound method alive."""
    return weakref.WeakMethod(function) if inspect.ismethod(function) else lambda: function


# What must happen when the outermost block ends.


class ExitHooks:
    """The cleanup to run when the outermost `with` block ends."""

    def __init__(self) -> None:
        self._collective: list[Callable[[], object]] = []
        self._local = contextlib.ExitStack()

    def on_clean_exit(self, hook: Callable[[], object]) -> None:
        """If the block succeeds, run `hook` on all ranks, while they can still communicate."""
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
        """Run the hooks from `on_clean_exit`, the latest first."""
        while self._collective:
            self._collective.pop()()

    def close(self) -> None:
        """Run the other hooks, the latest first."""
        self._collective.clear()
        self._local.close()
