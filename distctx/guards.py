"""Decorators that run a function on the leader only, and a logging filter for ranks.

This module must not import torch, so that the decorators are cheap to apply at import time.
"""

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
    """The type of `leader_only(default=...)`, whose function may return the default."""

    def __call__(self, fn: Callable[P, R], /) -> Callable[P, R | D_co]:
        """Guard `fn`."""


class SharingDecorator(Protocol):
    """The type of `leader_only(share=True)`, whose function returns its result on every rank."""

    def __call__(self, fn: Callable[P, R], /) -> Callable[P, R]:
        """Guard `fn`."""


def decorate(
    fn: Any,
    default: Any,
    share: bool,
    find_context: Callable[[], OpenContext | None],
    local: bool = False,
) -> Any:
    """Wrap `fn` so that only a leader runs it. If `fn` is None, return a decorator that does.

    Args:
        fn: The function to guard.
        default: What the call returns on the ranks that do not run it.
        share: Whether those ranks wait, and get the leader's result instead.
        find_context: Returns, at each call, the context whose leader runs the function.
        local: Whether the first rank of each node runs it, instead of only rank 0.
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
    """Return the name by which an error message refers to a function or other callable."""
    return str(getattr(fn, "__name__", type(fn).__name__))


def _check_guardable(fn: Any) -> None:
    if not callable(fn):
        raise UsageError(
            f"{fn!r} is not a function, so it cannot have a leader guard. If you meant it as an "
            "option, pass it by name, as default= or share=."
        )
    if getattr(fn, "__distctx_guard__", None) is True:
        raise UsageError(f"{name_of(fn)}() already has a leader guard. Remove one of the two.")
    lazy = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(test(fn) for test in lazy):
        raise UsageError(
            f"{name_of(fn)}() is a generator or an async function, so its body would run only "
            "after its guard has ended. Guard a plain function, or test ctx.is_leader inside this "
            "one."
        )


def _leads_outside_a_block(fn: Any, share: bool, local: bool) -> bool:
    """Decide from the launcher's variables whether this rank runs `fn`, as no context is open."""
    info = resolve()
    if share and info.world_size > 1:
        raise UsageError(
            f"{name_of(fn)}() shares its result among {info.world_size} ranks, which needs an open "
            "context. Call it inside `with DistributedContext.auto():`."
        )
    if local and info.rank and info.local_rank is None:
        raise UsageError(
            f"{name_of(fn)}() should run once on each node, but the launcher {info.launcher!r} "
            "gives no local rank. Call it inside `with DistributedContext.auto():`, or set "
            "LOCAL_RANK."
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
    """Decorate a function so that it runs only on rank 0.

    The context is looked up at each call, so you can decorate methods and module-level functions
    before any context exists. If none is open at the call, the launcher's variables give the rank.

    Args:
        fn: The function, when you write `@leader_only` without arguments.
        default: What the call returns on the other ranks, which do not wait for the leader.
        share: Whether the other ranks wait, and get the leader's result or exception. Each call is
            then collective.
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
    """Decorate a function so that it runs only on the first rank of each node.

    Use it for work that each node needs once, such as copying data to a local disk.

    Args:
        fn: The function, when you write `@local_leader_only` without arguments.
        default: What the call returns on the other ranks, which do not wait.
        share: Whether the node's other ranks wait, and get the result or exception. Each call is
            then collective over the ranks of the node.
    """
    return decorate(fn, default, share, open_contexts.innermost, local=True)


class RankFilter(logging.Filter):
    """A logging filter that adds `%(rank)s` to each record, and quiets all ranks except rank 0.

    Args:
        others: The lowest level that the other ranks log. With `log_dir`, where each rank has its
            own file, pass `logging.NOTSET` to keep everything.
    """

    def __init__(self, others: int = logging.WARNING) -> None:
        if not isinstance(others, int):
            raise UsageError(
                f"others={others!r} is not a logging level. Pass one such as logging.INFO."
            )
        super().__init__()
        self._others = others
        self._launched_as: int | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        """Set `record.rank`, and return whether the record should be logged.

        Args:
            record: The log record.
        """
        ctx = open_contexts.innermost()
        if ctx is not None:
            self._launched_as = ctx.launch_info.rank
        elif self._launched_as is None:
            try:
                self._launched_as = resolve().rank
            except LaunchError:  # entering a context reports it, and logging must work until then
                self._launched_as = 0
        record.rank = rank = self._launched_as
        return rank == 0 or record.levelno >= self._others
