"""`DistributedContext`, the entry point to distctx: its `with` block and its public methods."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager
from datetime import timedelta
from types import TracebackType
from typing import Any, Literal, ParamSpec, TypeVar, cast, overload

import attrs
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from distctx import guards
from distctx._internal import observer, random_state, terminal
from distctx.backends import choose_backend
from distctx.backends.base import Backend
from distctx.backends.ddp import wrapper
from distctx.checkpoint import files
from distctx.checkpoint.checkpoints import Checkpoints
from distctx.checkpoint.preemption import Preemption, StopRequest
from distctx.collectives import concat, leader, objects
from distctx.collectives import reduce as reductions
from distctx.collectives.group import Group, outside_block
from distctx.collectives.timings import RankTimings, timings
from distctx.data import agreement
from distctx.data.loader import Loader
from distctx.data.reader import shard_items
from distctx.data.sampler import DataDefaults, ShardSampler, Tail
from distctx.errors import UsageError
from distctx.guards import Decorator, SharingDecorator
from distctx.health.recovery.interrupt import shielded
from distctx.launch.chain import AutoResolver, check_resolver
from distctx.launch.info import LaunchInfo, check_init_method
from distctx.launch.resolver import EnvResolver, clean
from distctx.rendezvous.hardware import parse_device
from distctx.runtime import meshes, open_contexts, process
from distctx.runtime.placement import RankInfo
from distctx.runtime.session import Session
from distctx.timeouts import Timeouts, check_timeouts
from distctx.training.engine import Engine
from distctx.training.model import wrappers
from distctx.training.options import DEFAULT_PRECISION
from distctx.training.strategy import Scope

P = ParamSpec("P")
T = TypeVar("T")
D = TypeVar("D")
Device = torch.device | str | int | None
Op = str | dist.ReduceOp | dist.ReduceOp.RedOpType
_REQUIRED: Any = attrs.NOTHING


@attrs.frozen
class _Block:
    """One open `with` block of a context.

    Attributes:
        outermost: Whether this block joined the job, and so must leave it.
        undo: Reverts what the block has changed, such as the timeouts.
    """

    outermost: bool
    undo: contextlib.ExitStack = attrs.Factory(contextlib.ExitStack)


class DistributedContext:
    """This process's handle on a distributed job. Enter it in a `with` block to join the job.

    Most programs create it with `DistributedContext.auto()`. Creating it has no side effects.
    Entering it waits for the other ranks, picks this rank's device and initializes the default
    process group. Leaving it waits for every rank, unless there is an exception, and then undoes
    all that.

    A method that is marked "Collective" must be called by every rank, in the same order. If the
    ranks make different calls, they raise `CollectiveMismatch` instead of hanging. Rank 0 of a
    context is called its *leader*.

    Args:
        resolver: Reads this process's rank and the world size from the environment.
        backend: Initializes the process group, and decides how `prepare` trains a model.
        device: The device for this rank. By default each rank gets its own GPU, or the CPU if there
            is none.
        timeouts: How long each kind of wait may last. By default, a context that is entered inside
            another one keeps the outer context's timeouts.
        log_dir: A directory in which each rank appends its output and any failure report to
            `rank-<n>.log`. Only the leader's output then also reaches the terminal. The default is
            the variable `DISTCTX_LOG_DIR`; if that is not set, no files are written.
    """

    #: The mesh that `subgroup` took this context from. Its "pp" axis, if any, holds pipeline
    #: stages.
    _mesh: DeviceMesh | None = None

    def __init__(
        self,
        resolver: EnvResolver,
        backend: Backend,
        *,
        device: Device = None,
        timeouts: Timeouts | None = None,
        log_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self._resolver = check_resolver(resolver)
        self._backend = choose_backend(backend)
        self._wanted_device = parse_device(device)
        self._timeouts = check_timeouts(timeouts)
        self._log_dir = log_dir
        self._blocks: list[_Block] = []
        self._session: Session | None = None
        self._group: Group | None = None
        self._rank_info: RankInfo | None = None
        #: The context of this node, or None if that is this context itself. Referring to itself
        #: would make a cycle, which would keep a dropped split connected.
        self._node: DistributedContext | None = None
        #: Whether this is `ctx.node`, a split or a pickled copy, none of which can be entered.
        self._derived = False

    @classmethod
    def auto(
        cls,
        *,
        backend: Backend | str | None = None,
        resolvers: Iterable[EnvResolver] | None = None,
        init_method: str | None = None,
        device: Device = None,
        timeouts: Timeouts | None = None,
        log_dir: str | os.PathLike[str] | None = None,
    ) -> DistributedContext:
        """Create a context for whichever launcher started this process.

        It recognises torchrun, `distctx run`, Slurm, MPI and several cloud platforms. Without a
        launcher the job has a single rank, so the same script also runs under plain `python`.

        Args:
            backend: How `prepare` trains: "torch" for DDP, "fsdp", "deepspeed", or a `Backend`
                instance. The default is the backend of the enclosing context if there is one, then
                the variable `DISTCTX_BACKEND`, and then "torch".
            resolvers: `EnvResolver` instances for launchers of your own. They are tried before the
                built-in ones.
            init_method: The address of the rendezvous, as "tcp://host:port" or "file:///path". It
                overrides the address that the launcher gives.
            device: The device for this rank. By default each rank gets its own GPU, or the CPU if
                there is none.
            timeouts: How long each kind of wait may last. By default, a context that is entered
                inside another one keeps the outer context's timeouts.
            log_dir: A directory in which each rank appends its output and any failure report to
                `rank-<n>.log`. Only the leader's output then also reaches the terminal. The default
                is the variable `DISTCTX_LOG_DIR`; if that is not set, no files are written.
        """
        if init_method is not None:
            check_init_method(init_method)
        resolver = AutoResolver(tuple(map(check_resolver, resolvers or ())), init_method)

        def build(chosen: Backend) -> DistributedContext:
            return cls(resolver, chosen, device=device, timeouts=timeouts, log_dir=log_dir)

        outer = cls.current(None)
        return outer._auto_inside(build, backend) if outer else build(choose_backend(backend))

    @overload
    @classmethod
    def current(cls) -> DistributedContext: ...
    @overload
    @classmethod
    def current(cls, default: D) -> DistributedContext | D: ...
    @classmethod
    def current(cls, default: Any = _REQUIRED) -> Any:
        """Return the innermost open context, for code that was not handed one.

        Args:
            default: What to return if no context is open.

        Raises:
            UsageError: No context is open, and no `default` was given.
        """
        ctx = open_contexts.innermost()
        if ctx is None and default is _REQUIRED:
            raise outside_block("DistributedContext.current()")
        return default if ctx is None else ctx

    # Entering and leaving

    @shielded
    def __enter__(self) -> DistributedContext:
        if self._derived:
            raise UsageError(
                "ctx.node, a split and a pickled copy cannot be entered. Use them without `with`; "
                "they are closed along with the context that they came from."
            )
        outer = self if self._blocks else self.current(None)
        if outer and self._log_dir not in (None, outer._log_dir):
            raise UsageError(
                "a nested context cannot have its own log_dir, because it shares the output of "
                "the outer one. Pass log_dir to the outermost context instead."
            )
        self._push(outer._open_session("a nested block") if outer else self._begin(), not outer)
        open_contexts.stack().append(self)
        return self

    @shielded
    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if not self._blocks or self._session is None:
            return
        stack = open_contexts.stack()
        while self in stack and stack[-1] is not self:  # opened inside this block, and never closed
            cast(DistributedContext, stack[-1])._pop()
        try:
            self._session.leave(error, self._blocks[-1].outermost)
        finally:
            self._pop()

    @shielded
    def open(self) -> DistributedContext:
        """Join the job without a `with` block, and return the context. Collective.

        Use this in a notebook or a flat script. The context stays open until you call `close()` or
        the program ends.
        """
        self.__enter__()
        session = cast(Session, self._session)
        hooks = session.until_program_end(lambda error: self.__exit__(None, error, None))
        self._blocks[-1].undo.enter_context(hooks)
        return self

    @shielded
    def close(self) -> None:
        """Close a context that was opened with `open()`. Collective.

        If you call this in a `finally` or `except` clause, the exception that is being handled is
        reported to the other ranks, as it would be at the end of a `with` block.
        """
        if self._session is not None:
            self.__exit__(None, self._session.state.handled_exception(), None)

    def _begin(self) -> Session:
        """Join the job. The test doubles override this."""
        timeouts = self._timeouts or Timeouts()
        log_dir = self._log_dir or clean(os.environ.get("DISTCTX_LOG_DIR", ""))
        log_dir = log_dir and observer.current.location(log_dir)
        return process.enter(self._resolver, self._backend, self._wanted_device, timeouts, log_dir)

    def _auto_inside(
        self, build: Callable[[Backend], DistributedContext], backend: Backend | str | None
    ) -> DistributedContext:
        """Return the result of `auto(backend=backend)` when it is called inside this context."""
        return build(self._backend if backend is None else choose_backend(backend))

    def _push(self, session: Session, outermost: bool) -> None:
        block = _Block(outermost)
        if self._timeouts:
            block.undo.enter_context(session.state.using_timeouts(self._timeouts))
        self._blocks.append(block)
        self._bind(session, session.world)

    def _pop(self) -> None:
        self._blocks.pop().undo.close()
        stack = open_contexts.stack()
        if stack and stack[-1] is self:
            stack.pop()

    def _bind(self, session: Session, group: Group) -> None:
        if group is not self._group:
            self._session, self._group = session, group
            self._rank_info = session.rank_info(group)
            node = session.node_of(group)
            self._node = None if node is group else self._derive(node)

    def _twin(self, **changes: Any) -> DistributedContext:
        """Return a shallow copy with some attributes changed. `copy.copy` would return `self`."""
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self), **changes)
        return twin

    def _derive(self, group: Group) -> DistributedContext:
        """Return a context over `group` that shares this context's session."""
        assert self._session
        child = self._twin(_blocks=[], _derived=True, _group=None, _mesh=None)
        child._bind(self._session, group)
        return child

    def _open(self, what: str) -> Group:
        """Return this context's group, or raise an error that names `what` if it is not open."""
        if self._group is None or not (self._blocks or self._derived):
            if self._group is not None:
                self._group.state.failure.check()
            raise outside_block(what)
        return self._group

    def _open_session(self, what: str) -> Session:
        """Like `_open`, but return the session, and also raise after a failure or in a fork."""
        self._open(what).check_open(what)
        assert self._session
        return self._session

    def _scope(self, what: str) -> Scope:
        """Return what engines and strategies need from the session. `what` names the caller."""
        return self._open_session(what).scope_of(self._open(what))

    @property
    def _data_defaults(self) -> DataDefaults:
        assert self._session
        return self._session.data_defaults

    @property
    def _can_start_over_alone(self) -> bool:
        """Whether `distctx.run` can restart inside this context, as no other rank is involved."""
        return self.world_size == 1

    @property
    def _storage_rank(self) -> int:
        """The rank that reads and writes files on behalf of all ranks."""
        return 0

    def _guarding(self, name: str) -> AbstractContextManager[None]:
        group = self._group
        return group.guarding(name, is_exclusive=True) if group else contextlib.nullcontext()

    def __deepcopy__(self, memo: dict[int, Any]) -> DistributedContext:
        return self

    def __copy__(self) -> DistributedContext:
        return self

    def __getstate__(self) -> dict[str, Any]:
        if self._rank_info is None:
            return vars(self)
        dropped = dict.fromkeys(("_session", "_group", "_resolver", "_mesh"))
        return {**vars(self), **dropped, "_blocks": [], "_derived": True}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_known_place" in state:  # pickled by 0.1.0
            self._rank_info = vars(self).pop("_known_place")

    def __repr__(self) -> str:
        place = self._rank_info
        where = f"rank {place.rank} of {place.world_size} on {place.device}, " if place else ""
        return f"<DistributedContext {where}{'open' if self.is_active else 'not open'}>"

    # Where this rank is

    @property
    def _where(self) -> RankInfo:
        if self._rank_info is None:
            raise outside_block("asking for the rank or the device")
        return self._rank_info

    @property
    def rank(self) -> int:
        """This process's rank within this context, from 0 to `world_size - 1`."""
        return self._where.rank

    @property
    def world_size(self) -> int:
        """The number of ranks in this context."""
        return self._where.world_size

    @property
    def local_rank(self) -> int:
        """This process's rank on its node, counted from 0."""
        return self._where.local_rank

    @property
    def local_world_size(self) -> int:
        """The number of this context's ranks that run on this node."""
        return self._where.local_world_size

    @property
    def node_rank(self) -> int:
        """The index of this process's node, from 0 to `num_nodes - 1`."""
        return self._where.node_rank

    @property
    def num_nodes(self) -> int:
        """The number of nodes that this context's ranks run on."""
        return self._where.num_nodes

    @property
    def device(self) -> torch.device:
        """The device on which this rank should put its model and its batches."""
        return self._where.device

    @property
    def is_leader(self) -> bool:
        """Whether this process is the leader, which is rank 0 of this context."""
        return self.rank == 0

    @property
    def is_local_leader(self) -> bool:
        """Whether this process is the first of this context's ranks on its node."""
        return self.node.rank == 0

    @property
    def is_distributed(self) -> bool:
        """Whether this context has more than one rank."""
        return self.world_size > 1

    @property
    def is_active(self) -> bool:
        """Whether the context is open in this process, so that you can make collective calls."""
        group = self._group
        return group is not None and group.is_open and bool(self._blocks or self._derived)

    @property
    def launch_info(self) -> LaunchInfo:
        """This process's launcher, ranks and world size in the whole job, even for a split."""
        return self._where.launch_info

    @property
    def backend(self) -> Backend:
        """The backend that initialized the process group, and that `prepare` trains with."""
        return self._backend

    @property
    def process_group(self) -> dist.ProcessGroup:
        """This context's process group, for raw `torch.distributed` calls and other libraries."""
        group = self._open("process_group")
        group.check_open("process_group")
        group.communicator.pin()
        return cast(dist.ProcessGroup, group.links.process_group)

    @property
    def node(self) -> DistributedContext:
        """A context over only the ranks on this node, as in `ctx.node.barrier()`."""
        if self._rank_info is None:
            raise outside_block("ctx.node")
        return self._node or self

    def split(self, color: object, *, tag: object = None) -> DistributedContext:
        """Divide the ranks into groups, and return a context over this rank's group. Collective.

        Args:
            color: A number or a string. Ranks that pass equal values end up in the same group.
            tag: An optional label for this call. Ranks that pass different tags get a
                `CollectiveMismatch`.

        Returns:
            A context with the same methods, whose ranks count from 0 within the group. Use it
            without `with`; it stays open until the outermost `with` block ends. Once all of its
            ranks have dropped it, a later `split` frees its connections.
        """
        return self._derive(self._open_session("split").split(self._open("split"), color, tag))

    def mesh(self, **axes: int) -> DeviceMesh:
        """Arrange the ranks in a `DeviceMesh`, as in `ctx.mesh(dp=-1, tp=2)`. Collective.

        Args:
            **axes: The name and size of each axis. One size may be -1, and is then inferred from
                the world size. The last axis groups consecutive ranks, so it usually has the
                fastest links.
        """
        session, group = self._open_session("mesh"), self._open("mesh")
        return cast("DeviceMesh", session.mesh(group, meshes.layout_of(group, axes), tuple(axes)))

    def subgroup(self, ranks: DeviceMesh | dist.ProcessGroup) -> DistributedContext:
        """Return a context over one axis of a mesh, as in `ctx.subgroup(mesh["dp"])`. Collective.

        Args:
            ranks: A `DeviceMesh` or a process group that contains this rank. Every rank passes its
                own, and together they must divide this context's ranks without overlap.
        """
        session = self._open_session("subgroup")
        part = self._derive(session.subgroup(self._open("subgroup"), ranks))
        part._mesh = session.mesh_with(ranks)
        return part

    # Collectives

    def barrier(self, timeout: float | timedelta | None = None, *, tag: object = None) -> None:
        """Wait until every rank has reached this call. Collective.

        Args:
            timeout: How many seconds to wait for a rank that is alive but late, before raising
                `CollectiveTimeout`. The default is `Timeouts.collective`.
            tag: An optional label for this call. Ranks that pass different tags get a
                `CollectiveMismatch`.
        """
        objects.barrier(self._open("barrier"), timeout, tag)

    def all_reduce(
        self,
        value: T,
        op: Op = "sum",
        *,
        weight: float | torch.Tensor | None = None,
        inplace: bool = False,
        tag: object = None,
    ) -> T:
        """Reduce a value across all ranks, and return the result on every rank. Collective.

        Unlike `torch.distributed.all_reduce`, this leaves `value` unchanged by default.

        Args:
            value: A number, a tensor or a NumPy value, or nested dicts, lists and tuples of them.
            op: "sum", "mean", "min", "max" or "prod", or a `torch.distributed.ReduceOp`.
            weight: With "mean", the weight of this rank's value, such as its number of samples. A
                rank with weight 0 is ignored.
            inplace: Whether to write the result into the tensors and arrays of `value`, instead of
                allocating new ones.
            tag: An optional label for this call. Ranks that pass different tags get a
                `CollectiveMismatch`.

        Returns:
            The reduced value, with the same structure as `value`.

        Raises:
            CollectiveMismatch: The ranks passed different keys, dtypes or shapes.
        """
        group = self._open("all_reduce")
        return cast(T, reductions.reduce(group, value, op, weight, None, inplace, tag))

    def reduce(
        self,
        value: T,
        op: Op = "sum",
        *,
        dst: int = 0,
        weight: float | torch.Tensor | None = None,
        tag: object = None,
    ) -> T | None:
        """Reduce a value across all ranks, and return the result on rank `dst` only. Collective.

        Args:
            value: A number, a tensor or a NumPy value, or nested dicts, lists and tuples of them.
            op: "sum", "mean", "min", "max" or "prod", or a `torch.distributed.ReduceOp`.
            dst: The rank that gets the result. The other ranks get None.
            weight: With "mean", the weight of this rank's value, such as its number of samples. A
                rank with weight 0 is ignored.
            tag: An optional label for this call. Ranks that pass different tags get a
                `CollectiveMismatch`.
        """
        group = self._open("reduce")
        dst = group.check_rank("dst", dst)
        return cast("T | None", reductions.reduce(group, value, op, weight, dst, False, tag))

    def broadcast(self, value: T | None = None, *, src: int = 0, tag: object = None) -> T:
        """Send a value from rank `src` to all ranks, and return it on every rank. Collective.

        Args:
            value: Any picklable object. It is ignored on every rank except `src`.
            src: The rank that sends its value.
            tag: An optional label for this call. Ranks that pass different tags get a
                `CollectiveMismatch`.
        """
        return cast(T, objects.broadcast(self._open("broadcast"), value, src, tag))

    def all_gather(self, value: T, *, tag: object = None) -> list[T]:
        """Return a list of every rank's value, in rank order, on every rank. Collective.

        Args:
            value: Any picklable object. Its type and size may differ between ranks.
            tag: An optional label for this call. Ranks that pass different tags get a
                `CollectiveMismatch`.
        """
        return cast("list[T]", objects.gather(self._open("all_gather"), value, None, tag))

    def gather(self, value: T, *, dst: int = 0, tag: object = None) -> list[T] | None:
        """Return a list of every rank's value, in rank order, on rank `dst` only. Collective.

        Args:
            value: Any picklable object. Its type and size may differ between ranks.
            dst: The rank that gets the list. The other ranks get None.
            tag: An optional label for this call. Ranks that pass different tags get a
                `CollectiveMismatch`.
        """
        group = self._open("gather")
        return objects.gather(group, value, group.check_rank("dst", dst), tag)

    def scatter(self, values: Sequence[T] | None = None, *, src: int = 0, tag: object = None) -> T:
        """Send one item of a list to each rank, and return this rank's item. Collective.

        Args:
            values: One picklable item for each rank, in rank order. It is ignored on every rank
                except `src`.
            src: The rank that sends its list.
            tag: An optional label for this call. Ranks that pass different tags get a
                `CollectiveMismatch`.
        """
        return cast(T, objects.scatter(self._open("scatter"), values, src, tag))

    def all_concat(
        self, value: T, *, grad: bool = False, tag: object = None, pad: float | None = None
    ) -> T:
        """Concatenate all ranks' values along the first dimension, in rank order. Collective.

        Use it to collect predictions for a metric, for example. Every rank gets the result.

        Args:
            value: A tensor, a NumPy array or a list, or nested dicts, tuples and dataclasses of
                them. The first dimension may differ between ranks, and may be 0.
            grad: Whether to keep the result differentiable, so that a backward pass sends gradients
                to each rank's own rows.
            tag: An optional label for this call. Ranks that pass different tags get a
                `CollectiveMismatch`.
            pad: If this is given, the other dimensions may differ between ranks too, and are padded
                with this value to the largest size.

        Raises:
            CollectiveMismatch: The ranks passed different keys or dtypes, or, without `pad`, shapes
                that differ beyond the first dimension.
        """
        return cast(T, concat.all_concat(self._open("all_concat"), value, grad, tag, pad))

    def any(self, flag: object, *, tag: object = None) -> bool:
        """Return whether `flag` is true on at least one rank. Collective.

        Every rank gets the same answer, so use this to decide a branch that all must take together.

        Args:
            flag: This rank's condition, as any value that is true or false.
            tag: An optional label for this call. Ranks that pass different tags get a
                `CollectiveMismatch`.
        """
        return objects.vote(self._open("any"), "any()", flag, False, tag)

    def all(self, flag: object, *, tag: object = None) -> bool:
        """Return whether `flag` is true on every rank. Collective.

        Every rank gets the same answer, so use this to decide a branch that all must take together.

        Args:
            flag: This rank's condition, as any value that is true or false.
            tag: An optional label for this call. Ranks that pass different tags get a
                `CollectiveMismatch`.
        """
        return objects.vote(self._open("all"), "all()", flag, True, tag)

    def assert_same(self, value: object, *, tag: object = None) -> None:
        """Check that `value` is equal on all ranks. Collective.

        Args:
            value: Plain data, tensors, a module, or an object that is made of those.
            tag: An optional label for this call. Ranks that pass different tags get a
                `CollectiveMismatch`.

        Raises:
            CollectiveMismatch: The values differ, and the message says where. This does not fail
                the job, so you can catch the error and go on using the context.
        """
        objects.assert_same(self._open("assert_same"), value, tag)

    def sync_params(
        self,
        module_or_tensors: nn.Module | torch.Tensor | Iterable[Any],
        *,
        src: int = 0,
        tag: object = None,
    ) -> None:
        """Broadcast tensors from rank `src`, overwriting them in place on the rest. Collective.

        Args:
            module_or_tensors: A tensor, an iterable or dict of tensors, or a module, which stands
                for its parameters and buffers.
            src: The rank whose values are copied.
            tag: An optional label for this call. Ranks that pass different tags get a
                `CollectiveMismatch`.
        """
        objects.sync_params(self._open("sync_params"), module_or_tensors, src, tag)

    def timings(self) -> list[RankTimings]:
        """Return how long each rank has spent computing, loading data and waiting. Collective.

        The times are in seconds, since the last call or else since the context was entered.
        """
        return timings(self._open("timings"))

    # Leader guards

    @overload
    def leader_only(self, fn: Callable[P, T], /) -> Callable[P, T | None]: ...
    @overload
    def leader_only(self, /, *, share: Literal[True]) -> SharingDecorator: ...
    @overload
    def leader_only(self, /, *, default: D, share: bool = False) -> Decorator[D]: ...
    @overload
    def leader_only(self, /, *, share: bool = False) -> Decorator[None]: ...
    def leader_only(self, fn: Any = None, /, *, default: Any = None, share: bool = False) -> Any:
        """Decorate a function so that it runs only on this context's leader.

        By default the other ranks skip the call without waiting. The function must not make a
        collective call that needs them; that raises `UsageError`.

        Args:
            fn: The function, when you write `@ctx.leader_only` without arguments.
            default: What the call returns on the other ranks.
            share: Whether the other ranks wait, and get the leader's result or exception. Each call
                is then collective.
        """
        return guards.decorate(fn, default, share, lambda: self)

    def from_leader(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function on the leader only, and return its result on every rank. Collective.

        The other ranks wait without a timeout. If `fn` raises, every rank raises that exception.

        Args:
            fn: The function to call. Its result must be picklable.
            *args: Positional arguments for `fn`.
            **kwargs: Keyword arguments for `fn`.
        """
        work = functools.partial(fn, *args, **kwargs)
        return cast(T, leader.from_rank(self._open("from_leader"), 0, "from_leader()", work))

    def leader_first(self) -> AbstractContextManager[None]:
        """Return a context manager whose body runs on the leader before the rest. Collective.

        Use `with ctx.leader_first():` to download or preprocess data once, so that the other ranks
        find it in the cache. They wait for the leader without a timeout.
        """
        return leader.leader_first(self._open("leader_first"))

    def print(self, *values: object, **print_options: Any) -> None:
        """Call `print` on the leader, and do nothing on the other ranks.

        Args:
            *values: The values to print.
            **print_options: Keyword arguments for `print`, such as `flush=True`.
        """
        if self.is_leader:
            print(*values, **print_options)

    # Models

    def wrap_ddp(
        self, model: nn.Module, *, compare_weights: bool = True, **ddp_options: Any
    ) -> DistributedDataParallel:
        """Move a model to this rank's device and wrap it in DDP. Collective.

        This works with a single rank too. Use `prepare` instead if you also want gradient
        accumulation, clipping, mixed precision or sharding.

        Args:
            model: An unwrapped module, with the same parameter names and shapes on every rank.
            compare_weights: Whether to check that all ranks have equal weights, at each checkpoint
                and at the end of the `with` block. Pass False if they differ on purpose.
            **ddp_options: Keyword arguments for `DistributedDataParallel`.
        """
        session = self._open_session("wrap_ddp")
        return wrapper.wrap(
            self._open("wrap_ddp"), session.exit_hooks, model, compare_weights, ddp_options
        )

    def unwrap(self, model: nn.Module | Engine) -> nn.Module:
        """Return the module inside any wrappers, so that its state dict has the original keys.

        Args:
            model: An engine, or a module that may be wrapped by DDP or `torch.compile`.
        """
        return wrappers.unwrap(model)

    def to_device(self, batch: T) -> T:
        """Return `batch` with every tensor in it moved to this rank's device.

        Args:
            batch: A tensor, or nested dicts, lists, tuples and dataclasses that contain tensors.
        """
        return wrappers.to_device(batch, self.device)

    def seed(self, seed: int, *, per_rank: bool = False) -> None:
        """Seed `random`, NumPy and torch, and set the default seed for new samplers and loaders.

        Args:
            seed: A non-negative integer. Pass the same one on every rank.
            per_rank: Whether to add the rank to the seed, so that each rank draws different dropout
                masks and noise. Samplers still use `seed` itself, since all ranks must shuffle the
                data in the same way.
        """
        seed = random_state.check_seed(seed)
        random_state.seed_all(seed + self.rank * per_rank)
        if self._session:
            self._session.data_defaults.set_seed(seed)

    def prepare(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        *,
        scheduler: Any = None,
        clip_norm: float | None = None,
        precision: str = DEFAULT_PRECISION,
        dtype: torch.dtype | None = None,
        nonfinite: Literal["skip", "raise", "apply"] | None = "skip",
        init: Callable[[nn.Module], object] | None = None,
        compare_weights: bool = True,
        outside_gradients: Literal["keep", "drop"] | None = None,
        **options: Any,
    ) -> Engine:
        """Set up a model for distributed training, and return its `Engine`. Collective.

        The context's backend decides whether it trains with DDP, FSDP or ZeRO. The model is moved
        to this rank's device, and every rank starts from the leader's weights. If the model is
        tensor-parallel or a pipeline stage, every rank that holds a part of it must call this.

        Args:
            model: An unwrapped module, or one that you have sharded with `fully_shard` or
                `parallelize_module`. It may be on the `meta` device. If you use `torch.compile`,
                compile the model before this call.
            optimizer: An optimizer over the model's parameters, or a list of optimizers. Without
                one, the model is frozen until the `with` block ends, unless a DeepSpeed config
                defines an optimizer.
            scheduler: A learning rate scheduler, which the engine steps after each optimizer
                update. You can also pass a function that builds the scheduler from the optimizer,
                or a list of either.
            clip_norm: The maximum gradient norm. It is computed over the parameters of all
                optimizers together. By default, gradients are not clipped.
            precision: "fp32", or "bf16" or "fp16" for mixed precision with autocast. "fp16" also
                scales the loss.
            dtype: The dtype to cast the floating-point parameters to, as they are sharded.
            nonfinite: What all ranks do if an update's gradient has NaN or infinity. "skip", or
                None, warns and leaves the weights unchanged. "raise" raises `FloatingPointError`.
                "apply" avoids waiting for the GPU to check, so DDP and FSDP apply the update, which
                ruins the weights.
            init: A function that initializes a model from the `meta` device. As with
                `Module.apply`, it is called on each submodule, once that has been given memory.
            compare_weights: Whether to check periodically that all ranks have equal weights. Pass
                False if they differ on purpose, as in local SGD.
            outside_gradients: Whether to "keep" or "drop" the gradients that reach this model from
                another engine's backward pass. With None, they are dropped for a GAN's
                discriminator, and are an error in any other case.
            **options: Options for the backend, such as `comm_hook` and the keyword arguments of
                DDP, or `config` for DeepSpeed.
        """
        is_first = self._open_session("prepare").state.rank == 0
        if init is not None and not callable(init):
            raise UsageError(
                f"init={init!r:.80} is not a function. Pass a function that takes a module and "
                "initializes its weights."
            )
        with terminal.progress("preparing the model", is_shown=is_first):
            return self._backend.prepare(
                self,
                model,
                optimizer,
                scheduler=scheduler,
                clip_norm=clip_norm,
                precision=precision,
                dtype=dtype,
                nonfinite=nonfinite or "skip",
                init=init,
                compare_weights=compare_weights,
                outside_gradients=outside_gradients,
                **options,
            )

    # Data

    def sampler(
        self,
        dataset: Sized,
        *,
        shuffle: bool = True,
        seed: int | None = None,
        tail: Tail | None = None,
    ) -> DistributedSampler[Any]:
        """Return a `DistributedSampler` that reshuffles every epoch without `set_epoch`.

        Use it with a `DataLoader` of your own. `loader` does the same, and can also resume in the
        middle of an epoch.

        Args:
            dataset: Any object with a length, which must be the same on every rank.
            shuffle: Whether to shuffle the samples.
            seed: The seed for shuffling. The default is the one given to `ctx.seed`, or 0.
            tail: What to do if the length is not divisible by the world size. "pad" repeats a few
                samples, and "drop" leaves a few out. "exact" gives each rank a contiguous range, so
                some ranks get one sample more than others. With `shuffle=True`, the default is
                "pad". Otherwise the default keeps the order of torch's `DistributedSampler` but
                repeats no sample, so that metrics are exact.
        """
        group = self._open("sampler")
        tail = tail or ("pad" if shuffle else None)
        return ShardSampler(group, dataset, shuffle, self._data_defaults.seed_or(seed), tail)

    def loader(
        self,
        dataset: Any,
        *,
        train: bool,
        batch_size: int | None = 1,
        global_batch_size: int | None = None,
        seed: int | None = None,
        shard: bool | Literal["sampler", "items", "ranks"] = True,
        tail: Literal["pad", "drop"] | None = None,
        **dataloader_options: Any,
    ) -> Loader:
        """Return a `DataLoader` over this rank's shard of a dataset.

        List the loader in the state of `checkpoints` to resume in the middle of an epoch.

        Args:
            dataset: A map-style or iterable dataset, which must be the same on every rank.
            train: If True, the loader shuffles each epoch, and gives all ranks the same number of
                batches. If False, it keeps the order and yields each sample exactly once across the
                ranks, as evaluation needs.
            batch_size: The number of samples in one batch on one rank.
            global_batch_size: The number of samples in one optimizer update, over all ranks. Each
                update then has the same batches and the same random numbers at any world size. It
                must be a multiple of `batch_size`, and you must iterate over the loader with
                `engine.accumulate`.
            seed: The seed for shuffling, and for the random generators of the loader's workers. The
                default is the one given to `ctx.seed`, or 0.
            shard: How to divide the data among the ranks. With False it is not divided, so this
                rank gets all that the dataset yields. A `sampler` or `batch_sampler` of your own is
                assumed to yield only this rank's samples; pass "sampler" to have its output
                divided. For an iterable dataset, "items" divides the items even though they differ
                between ranks, as they do with random augmentation. "ranks" divides them only among
                ranks, for a dataset that splits itself among workers.
            tail: How a training epoch ends if the data does not divide evenly among the ranks. With
                "pad", the default, every sample is seen, and the last step repeats a few. With
                "drop", the epoch ends when the first rank runs out. For an iterable dataset with
                `shard=False`, each rank stops on its own unless you pass `tail`.
            **dataloader_options: Keyword arguments for `DataLoader`, such as `num_workers`.
        """
        return Loader(
            self._open("loader"),
            self._data_defaults,
            dataset,
            train,
            batch_size,
            seed,
            shard,
            tail,
            global_batch_size,
            dataloader_options,
        )

    def shard(self, iterable: Iterable[T]) -> Iterator[T]:
        """Yield only this rank's share of the items of an iterable.

        Inside a `DataLoader` worker, the items are also divided among the workers, so you can call
        this in an `IterableDataset`'s `__iter__`.

        Args:
            iterable: The items. They must be the same, and in the same order, on every rank.
        """
        return shard_items(iterable, self.rank, self.world_size)

    def lockstep(self, iterable: Iterable[T]) -> Iterator[T]:
        """Yield items until any rank runs out, and then stop on all. Collective at each item.

        Use it when ranks have different numbers of batches, and it is fine to drop the extra ones.

        Args:
            iterable: This rank's own items, such as its batches.
        """
        return agreement.lockstep(self._open("lockstep"), iterable)

    def padded(self, batches: Iterable[T]) -> Iterator[tuple[T, bool]]:
        """Yield `(batch, real)` pairs until every rank has run out. Collective at each item.

        Use it when ranks have different numbers of batches and none may be dropped, as in
        evaluation. A rank that has run out repeats its last batch with `real` set to False, so that
        it still takes part in the loop's collective calls. Leave such batches out of your metrics.
        A rank that has no batch at all borrows one from another rank.

        Args:
            batches: This rank's own batches.
        """
        return agreement.padded(self._open("padded"), batches)

    # Checkpoints

    def save(
        self,
        obj: object,
        path: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Write an object with `torch.save` on the leader. The other ranks do not wait for it.

        The write is atomic: an existing file is replaced only once the new one is complete.

        Args:
            obj: The object to save. Only the leader's is written.
            path: The path or URL of the file. Its directory is created if necessary.
            storage_options: Options for the fsspec file system, if `path` is a URL.
        """
        if self._group:
            self._group.state.failure.check()
        files.refuse_shards(obj)
        path = observer.current.location(path)
        if self.is_leader:
            with self._guarding("save()"):
                files.save(obj, path, storage_options, self._group.state if self._group else None)

    def load(
        self,
        path: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
        **torch_load_options: Any,
    ) -> Any:
        """Read a file with `torch.load` on the leader, and return it on every rank. Collective.

        Args:
            path: The path or URL of the file. Only the leader needs access to it.
            storage_options: Options for the fsspec file system, if `path` is a URL.
            **torch_load_options: Keyword arguments for `torch.load`. By default, only tensors and
                plain data are loaded.
        """
        path = observer.current.location(path, is_read=True)
        return files.load_everywhere(
            self._open("load"), self._storage_rank, path, storage_options, torch_load_options
        )

    def checkpoints(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        per_rank: Mapping[str, Any] | None = None,
        keep: int | None = 3,
        storage_options: Mapping[str, Any] | None = None,
        skip_frozen: bool = False,
    ) -> Checkpoints:
        """Return a `Checkpoints` object, which saves the training state and restores it in place.

        Args:
            directory: Where to keep the checkpoints: a path, or a URL such as "s3://bucket/run".
                Only the leader needs access to it, unless the state is sharded.
            state: The objects to save, by name. They can be engines, models, optimizers, loaders,
                dicts, or anything with `state_dict` and `load_state_dict`. Where their state
                differs between ranks, each rank gets its own back. The state of the random
                generators is always saved, so you need not list it.
            per_rank: More objects like those in `state`, whose state only makes sense at the same
                world size. Restoring them at another world size is an error.
            keep: How many of the most recent checkpoints to keep, or None to keep all.
            storage_options: Options for the fsspec file system, if `directory` is a URL.
            skip_frozen: Whether to leave out the parameters that are frozen now, such as the base
                model under LoRA, for as long as their values do not change. `restore` then needs
                the same base model. With True, this call is collective.
        """
        group = self._open("checkpoints")
        assert self._session
        in_flight = self._session.save_in_flight(group)
        return Checkpoints(
            group,
            self._storage_rank,
            in_flight,
            observer.current.location(directory),
            state,
            per_rank or {},
            keep,
            storage_options,
            skip_frozen,
        )

    def watch_preemption(
        self, signals: Iterable[int] = (signal.SIGTERM, signal.SIGUSR1)
    ) -> Preemption:
        """Catch the signals that a scheduler sends before it ends the job.

        Until the `with` block ends, these signals no longer end the process. Call `requested()` on
        the returned object after each step, and when it is true, save a checkpoint and exit.

        Args:
            signals: The signals to catch.
        """
        session = self._open_session("watch_preemption")
        notice = StopRequest(session.was_told_to_stop)
        session.notices.append(notice)
        return Preemption(self._open("watch_preemption"), signals, session.catch_signals, notice)
