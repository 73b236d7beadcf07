"""Leader guards. Nothing here loads torch, so they can decorate at import time."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, Protocol, TypeVar, overload

from distctx.errors import LaunchError, UsageError
from distctx.launch.chain import resolve
from distctx.runtime import open_contexts
from distctx.runtime.open_contexts import OpenContext

P = ParamSpec("P")
R = TypeVar("R")
D = TypeVar("D")
D_co = TypeVar("D_co", covariant=True)


class Decorator(Protocol[D_co]):
    """What a guard with options is, to a type checker: the result may be the default."""

    def __call__(self, fn: Callable[P, R], /) -> Callable[P, R | D_co]:
        """Guard `fn`."""


class SharingDecorator(Protocol):
    """What a guard with `share=True` is, to a type checker: every rank gets the result."""

    def __call__(self, fn: Callable[P, R], /) -> Callable[P, R]:
        """Guard `fn`."""


def decorate(
    fn: Any,
    default: Any,
    share: bool,
    find_context: Callable[[], OpenContext | None],
    local: bool = False,
) -> Any:
    """Guard `fn`, or with None return a decorator that does.

    Args:
        fn: The function to guard.
        default: What ranks that do not run it get.
        share: Whether they wait, and get its result instead.
        find_context: Gives, at each call, the context whose leader runs it.
        local: Whether the local rank decides when no context is open.
    """
    if fn is None:
        return lambda fn: decorate(fn, default, share, find_context, local)
    if isinstance(fn, (staticmethod, classmethod)):
        return type(fn)(decorate(fn.__func__, default, share, find_context, local))
    _check_guardable(fn)

    @functools.wraps(fn)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        ctx = find_context() or open_contexts.unentered_near([*args, *kwargs.values()])
        if ctx is None:
            return fn(*args, **kwargs) if _leads_outside_a_block(fn, share, local) else default
        ctx = ctx.node if local else ctx
        if share:
            return ctx.from_leader(fn, *args, **kwargs)
        if not ctx.is_leader:
            return default
        with ctx._guarding(f"the leader-only {name_of(fn)}()"):
            return fn(*args, **kwargs)

    guarded.__distctx_guard__ = True  # type: ignore[attr-defined]
    return guarded


def name_of(fn: object) -> str:
    """What to call a function or other callable in an error."""
    return str(getattr(fn, "__name__", type(fn).__name__))


def _check_guardable(fn: Any) -> None:
    if not callable(fn):
        raise UsageError(f"{fn!r} is not a function. Give options by name: default= or share=.")
    if getattr(fn, "__distctx_guard__", None) is True:
        raise UsageError(f"{name_of(fn)}() already has a leader guard. Remove one of the two.")
    lazy = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(test(fn) for test in lazy):
        raise UsageError(
            f"{name_of(fn)}() would run only after its guard has ended. Guard a plain function, "
            "or test ctx.is_leader inside it."
        )


def _leads_outside_a_block(fn: Any, share: bool, local: bool) -> bool:
    info = resolve()
    if share and info.world_size > 1:
        raise UsageError(
            f"{name_of(fn)}() shares its result among {info.world_size} ranks, which needs an open "
            "context. Call it inside `with DistributedContext.auto():`."
        )
    if local and info.rank and info.local_rank is None:
        raise UsageError(
            f"{name_of(fn)}() runs once a node, but the {info.launcher!r} launch gives no local "
            "rank. Call it inside `with DistributedContext.auto():`, or set LOCAL_RANK."
        )
    return not (info.local_rank if local else info.rank)


@overload
def leader_only(fn: Callable[P, R], /) -> Callable[P, R | None]: ...
@overload
def leader_only(*, share: Literal[True]) -> SharingDecorator: ...
@overload
def leader_only(*, default: D, share: bool = False) -> Decorator[D]: ...
@overload
def leader_only(*, share: bool = False) -> Decorator[None]: ...
def leader_only(fn: Any = None, /, *, default: Any = None, share: bool = False) -> Any:
    """Decorate a function to run only on rank 0 of whichever context is open when it is called.

    Args:
        fn: The function, when this is used as `@leader_only` with no options.
        default: What the other ranks get, at once, in place of a result.
        share: Make each call collective: all ranks must make it, and all get the result.
    """
    return decorate(fn, default, share, open_contexts.innermost)


@overload
def local_leader_only(fn: Callable[P, R], /) -> Callable[P, R | None]: ...
@overload
def local_leader_only(*, share: Literal[True]) -> SharingDecorator: ...
@overload
def local_leader_only(*, default: D, share: bool = False) -> Decorator[D]: ...
@overload
def local_leader_only(*, share: bool = False) -> Decorator[None]: ...
def local_leader_only(fn: Any = None, /, *, default: Any = None, share: bool = False) -> Any:
    """Decorate a function to run only on the first rank of each node.

    Args:
        fn: The function, when this is used as `@local_leader_only` with no options.
        default: What the other ranks get, at once, in place of a result.
        share: Make each call collective: all of the node's ranks must make it, and get the result.
    """
    return decorate(fn, default, share, open_contexts.innermost, local=True)


class RankFilter(logging.Filter):
    """Adds `record.rank`, and quiets the ranks other than 0.

    Args:
        others: The lowest level that those ranks log. With `log_dir`, where each rank has a file
            of its own, pass `logging.NOTSET` to keep everything.
    """

    def __init__(self, others: int = logging.WARNING) -> None:
        if not isinstance(others, int):
            raise UsageError(f"others={others!r} is not a level. Give one such as logging.INFO.")
        super().__init__()
        self._others = others
        self._launched_as: int | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        """Add `rank` to a record, and say whether to keep it.

        Args:
            record: What is being logged.
        """
        ctx = open_contexts.innermost()
        if ctx is not None:
            self._launched_as = ctx.launch_info.rank
        elif self._launched_as is None:
            try:
                self._launched_as = resolve().rank
            except LaunchError:  # entering will report it, and logging must work until then
                self._launched_as = 0
        record.rank = rank = self._launched_as
        return rank == 0 or record.levelno >= self._others
