"""`DistributedContext`: the `with` block and the public methods."""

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
from distctx.checkpoint.preemption import Notice, Preemption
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
from distctx.runtime import open_contexts, process
from distctx.runtime.placement import RankInfo
from distctx.runtime.session import Session, mesh_layout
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
    """One `with` on a context. `undo` has what it changed, such as the timeouts."""

    outermost: bool
    undo: contextlib.ExitStack = attrs.Factory(contextlib.ExitStack)


class DistributedContext:
    """One rank's handle on a job. Building it does nothing; entering it joins the job.

    Most programs build it with `DistributedContext.auto()`. A method that says "Collective" must
    be called by every rank, in the same order; ranks that disagree get `CollectiveMismatch`.

    Args:
        resolver: Reads this process's rank from the environment.
        backend: Starts the process group, and decides how `prepare` trains.
        device: This rank's device. The default is its own GPU, or the CPU if there is none.
        timeouts: How long each kind of wait may last. A nested block keeps the outer one's.
        log_dir: Where each rank's output and failure report go, as `rank-<n>.log`. The leader's
            also reach the terminal. The default is `DISTCTX_LOG_DIR`, and else no files.
    """

    #: The mesh that `subgroup` has taken this context from, whose "pp" axis would hold stages.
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
        #: None if this is itself a node's context. A cycle would keep a dropped split connected.
        self._node: DistributedContext | None = None
        #: A node, a split or a copy, which cannot be entered.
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
        """A context for whichever launcher started this process, or for one rank if none did.

        Args:
            backend: "torch", "fsdp", "deepspeed" or a `Backend`. The default is the enclosing
                block's, else that of `DISTCTX_BACKEND`, else "torch".
            resolvers: Your own launchers, tried before the built-in ones.
            init_method: Where the ranks meet, in place of what the launcher says:
                "tcp://host:port" or "file:///path".
            device: This rank's device. The default is its own GPU, or the CPU if there is none.
            timeouts: How long each kind of wait may last. A nested block keeps the outer one's.
            log_dir: Where each rank's output and failure report go, as `rank-<n>.log`. The
                leader's also reach the terminal. The default is `DISTCTX_LOG_DIR`, or no files.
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
        """The innermost open context.

        Args:
            default: What to return if none is open. Without it, that is a `UsageError`.
        """
        ctx = open_contexts.innermost()
        if ctx is None and default is _REQUIRED:
            raise outside_block("DistributedContext.current()")
        return default if ctx is None else ctx

    # The block

    @shielded
    def __enter__(self) -> DistributedContext:
        if self._derived:
            raise UsageError(
                "ctx.node, a split and a pickled copy cannot be entered. Use them as they are; "
                "they end with the context that they came from."
            )
        outer = self if self._blocks else self.current(None)
        if outer and self._log_dir not in (None, outer._log_dir):
            raise UsageError("a nested block shares the outer one's output. Give that the log_dir.")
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
        """Enter the block until `close()` or the end of the program. Collective."""
        self.__enter__()
        session = cast(Session, self._session)
        hooks = session.until_program_end(lambda error: self.__exit__(None, error, None))
        self._blocks[-1].undo.enter_context(hooks)
        return self

    @shielded
    def close(self) -> None:
        """Leave the block. Collective. In a `finally` or `except`, it reports the exception."""
        if self._session is not None:
            self.__exit__(None, self._session.state.passing_exception(), None)

    def _begin(self) -> Session:
        timeouts = self._timeouts or Timeouts()
        log_dir = self._log_dir or clean(os.environ.get("DISTCTX_LOG_DIR", ""))
        log_dir = log_dir and observer.current.location(log_dir)
        return process.enter(self._resolver, self._backend, self._wanted_device, timeouts, log_dir)

    def _auto_inside(
        self, build: Callable[[Backend], DistributedContext], backend: Backend | str | None
    ) -> DistributedContext:
        """What `auto(backend=backend)` gives while this context is the innermost open one."""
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
        """A shallow copy with some attributes changed. `copy.copy` would give this very object."""
        twin = type(self).__new__(type(self))
        vars(twin).update(vars(self), **changes)
        return twin

    def _derive(self, group: Group) -> DistributedContext:
        assert self._session
        child = self._twin(_blocks=[], _derived=True, _group=None, _mesh=None)
        child._bind(self._session, group)
        return child

    def _open(self, what: str) -> Group:
        """This context's group, for a call of `what` that is refused outside the block."""
        if self._group is None or not (self._blocks or self._derived):
            if self._group is not None:
                self._group.state.failure.check()
            raise outside_block(what)
        return self._group

    def _open_session(self, what: str) -> Session:
        """The session, for a call of `what` that is also refused after a failure or a fork."""
        self._open(what).check_open(what)
        assert self._session
        return self._session

    def _scope(self, what: str) -> Scope:
        """All that models and strategies need of the block, for a call of `what`."""
        return self._open_session(what).scope_of(self._open(what))

    @property
    def _data_defaults(self) -> DataDefaults:
        assert self._session
        return self._session.data_defaults

    @property
    def _can_start_over_alone(self) -> bool:
        """Whether work in this open block can begin again, with no other rank to tell."""
        return self.world_size == 1

    @property
    def _storage_rank(self) -> int:
        """The rank that reads and writes files for all."""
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
        """This process's number among the context's ranks, from 0."""
        return self._where.rank

    @property
    def world_size(self) -> int:
        """The number of ranks in this context."""
        return self._where.world_size

    @property
    def local_rank(self) -> int:
        """This process's number on its node."""
        return self._where.local_rank

    @property
    def local_world_size(self) -> int:
        """The number of ranks on this node."""
        return self._where.local_world_size

    @property
    def node_rank(self) -> int:
        """The number of this process's node."""
        return self._where.node_rank

    @property
    def num_nodes(self) -> int:
        """The number of nodes that have ranks of this context."""
        return self._where.num_nodes

    @property
    def device(self) -> torch.device:
        """Where this rank's model and batches belong."""
        return self._where.device

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0."""
        return self.rank == 0

    @property
    def is_local_leader(self) -> bool:
        """Whether this is the first rank of its node."""
        return self.node.rank == 0

    @property
    def is_distributed(self) -> bool:
        """Whether there is more than one rank."""
        return self.world_size > 1

    @property
    def is_active(self) -> bool:
        """Whether collective calls are possible: the block is open, and in this process."""
        group = self._group
        return group is not None and group.is_open and bool(self._blocks or self._derived)

    @property
    def launch_info(self) -> LaunchInfo:
        """This process's place in the whole job, with every number filled in."""
        return self._where.launch_info

    @property
    def backend(self) -> Backend:
        """What started the process group, and what `prepare` trains with."""
        return self._backend

    @property
    def process_group(self) -> dist.ProcessGroup:
        """This context's ranks, for raw `torch.distributed` calls and other libraries."""
        group = self._open("process_group")
        group.check_open("process_group")
        group.communicator.pin()
        return cast(dist.ProcessGroup, group.links.process_group)

    @property
    def node(self) -> DistributedContext:
        """A context over this node's ranks."""
        if self._rank_info is None:
            raise outside_block("ctx.node")
        return self._node or self

    def split(self, color: object, *, tag: object = None) -> DistributedContext:
        """Divide the ranks into smaller contexts. Collective.

        Args:
            color: A number or a string. Ranks that pass equal ones end up together.
            tag: A label that all ranks must agree on.

        Returns:
            A context over this rank's part, which lasts until the block ends. One that all of
            its ranks have dropped is freed by a later `split`.
        """
        return self._derive(self._open_session("split").split(self._open("split"), color, tag))

    def mesh(self, **axes: int) -> DeviceMesh:
        """Arrange the ranks as torch's `DeviceMesh`, as in `ctx.mesh(dp=-1, tp=2)`. Collective.

        Args:
            **axes: The name and size of each axis. One size may be -1, for the ranks that are
                left. The last axis has neighbouring ranks, and so usually the fastest links.
        """
        session, group = self._open_session("mesh"), self._open("mesh")
        return cast("DeviceMesh", session.mesh(group, mesh_layout(group, axes), tuple(axes)))

    def subgroup(self, ranks: DeviceMesh | dist.ProcessGroup) -> DistributedContext:
        """A context over part of the ranks, as in `ctx.subgroup(mesh["dp"])`. Collective.

        Args:
            ranks: This rank's own line of any `DeviceMesh`, or a process group that has it.
        """
        session = self._open_session("subgroup")
        part = self._derive(session.subgroup(self._open("subgroup"), ranks))
        part._mesh = session.mesh_with(ranks)
        return part

    # Collectives

    def barrier(self, timeout: float | timedelta | None = None, *, tag: object = None) -> None:
        """Wait for every rank. Collective.

        Args:
            timeout: Seconds to wait for a live rank, in place of `Timeouts.collective`.
            tag: A label that all ranks must agree on.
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
        """Combine every rank's value, and give all of them the result. Collective.

        Args:
            value: A number, tensor or NumPy value, or dicts, lists and tuples of them.
            op: "sum", "mean", "min", "max" or "prod", or torch's `ReduceOp`.
            weight: For "mean", how much this rank counts, such as its number of samples.
            inplace: Overwrite tensors and arrays with the result, in place of making new ones.
            tag: A label that all ranks must agree on.

        Raises:
            CollectiveMismatch: The ranks' keys, dtypes or shapes differ.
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
        """Like `all_reduce`, but only one rank gets the result, and the rest None. Collective.

        Args:
            value: A number, tensor or NumPy value, or dicts, lists and tuples of them.
            op: "sum", "mean", "min", "max" or "prod", or torch's `ReduceOp`.
            dst: The rank that gets the result.
            weight: For "mean", how much this rank counts, such as its number of samples.
            tag: A label that all ranks must agree on.
        """
        group = self._open("reduce")
        dst = group.check_rank("dst", dst)
        return cast("T | None", reductions.reduce(group, value, op, weight, dst, False, tag))

    def broadcast(self, value: T | None = None, *, src: int = 0, tag: object = None) -> T:
        """Give every rank a copy of one rank's value. Collective.

        Args:
            value: Anything that pickles. Only that of `src` is read.
            src: The rank whose value it is.
            tag: A label that all ranks must agree on.
        """
        return cast(T, objects.broadcast(self._open("broadcast"), value, src, tag))

    def all_gather(self, value: T, *, tag: object = None) -> list[T]:
        """Give every rank a list of all ranks' values, in rank order. Collective.

        Args:
            value: Anything that pickles. Ranks may pass different types and sizes.
            tag: A label that all ranks must agree on.
        """
        return cast("list[T]", objects.gather(self._open("all_gather"), value, None, tag))

    def gather(self, value: T, *, dst: int = 0, tag: object = None) -> list[T] | None:
        """Like `all_gather`, but only one rank gets the list, and the rest None. Collective.

        Args:
            value: Anything that pickles. Ranks may pass different types and sizes.
            dst: The rank that gets the list.
            tag: A label that all ranks must agree on.
        """
        group = self._open("gather")
        return objects.gather(group, value, group.check_rank("dst", dst), tag)

    def scatter(self, values: Sequence[T] | None = None, *, src: int = 0, tag: object = None) -> T:
        """Give each rank its own item of one rank's list. Collective.

        Args:
            values: One item for each rank. Only the list of `src` is read.
            src: The rank whose list it is.
            tag: A label that all ranks must agree on.
        """
        return cast(T, objects.scatter(self._open("scatter"), values, src, tag))

    def all_concat(
        self, value: T, *, grad: bool = False, tag: object = None, pad: float | None = None
    ) -> T:
        """Join every rank's rows in rank order. Collective.

        Args:
            value: A tensor, array or list, or dicts, tuples and dataclasses of them. Ranks may have
                different numbers of rows, or none.
            grad: Keep the result differentiable, so that each rank's rows get their gradient.
            tag: A label that all ranks must agree on.
            pad: Fill with this value, so that the other dimensions may differ too.

        Raises:
            CollectiveMismatch: The ranks differ in keys or dtypes, or without `pad` in shape.
        """
        return cast(T, concat.all_concat(self._open("all_concat"), value, grad, tag, pad))

    def any(self, flag: object, *, tag: object = None) -> bool:
        """Whether a flag is true on any rank, so that all can take the same branch. Collective.

        Args:
            flag: Anything that is true or false.
            tag: A label that all ranks must agree on.
        """
        return objects.vote(self._open("any"), "any()", flag, False, tag)

    def all(self, flag: object, *, tag: object = None) -> bool:
        """Whether a flag is true on every rank, so that all can take the same branch. Collective.

        Args:
            flag: Anything that is true or false.
            tag: A label that all ranks must agree on.
        """
        return objects.vote(self._open("all"), "all()", flag, True, tag)

    def assert_same(self, value: object, *, tag: object = None) -> None:
        """Check that every rank holds an equal value. Collective.

        Args:
            value: Plain data, tensors, a module, or an object made of those.
            tag: A label that all ranks must agree on.

        Raises:
            CollectiveMismatch: They differ. It says where, and the context stays usable.
        """
        objects.assert_same(self._open("assert_same"), value, tag)

    def sync_params(
        self,
        module_or_tensors: nn.Module | torch.Tensor | Iterable[Any],
        *,
        src: int = 0,
        tag: object = None,
    ) -> None:
        """Overwrite tensors, in place, with those of one rank. Collective.

        Args:
            module_or_tensors: A tensor, several, or a module for its parameters and buffers.
            src: The rank whose values all get.
            tag: A label that all ranks must agree on.
        """
        objects.sync_params(self._open("sync_params"), module_or_tensors, src, tag)

    def timings(self) -> list[RankTimings]:
        """Each rank's seconds of compute, data and waiting since the last call. Collective."""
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
        """Decorate a function to run only on this context's leader.

        Args:
            fn: The function, when this is used as `@ctx.leader_only` with no options.
            default: What the other ranks get, at once, in place of a result.
            share: Make each call collective: all ranks must make it, and all get the result.
        """
        return guards.decorate(fn, default, share, lambda: self)

    def from_leader(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function on the leader, and give every rank its result or exception. Collective.

        The others wait for as long as it takes.

        Args:
            fn: The function. Its result must pickle.
            *args: Passed to `fn`.
            **kwargs: Passed to `fn`.
        """
        work = functools.partial(fn, *args, **kwargs)
        return cast(T, leader.from_rank(self._open("from_leader"), 0, "from_leader()", work))

    def leader_first(self) -> AbstractContextManager[None]:
        """The leader runs the body of the `with`, and then the rest do. Collective.

        Use it to fill a cache once. The others wait for as long as it takes.
        """
        return leader.leader_first(self._open("leader_first"))

    def print(self, *values: object, **print_options: Any) -> None:
        """Print on the leader only.

        Args:
            *values: What to print.
            **print_options: Passed to `print`.
        """
        if self.is_leader:
            print(*values, **print_options)

    # Models

    def wrap_ddp(
        self, model: nn.Module, *, compare_weights: bool = True, **ddp_options: Any
    ) -> DistributedDataParallel:
        """Move a model to the device and wrap it in DDP, at any world size. Collective.

        Args:
            model: A plain module, with the same parameter names and shapes on every rank.
            compare_weights: Whether to check, at each checkpoint and at the end of the block, that
                the ranks' copies of the weights are equal. Pass False where they differ on purpose.
            **ddp_options: Passed to `DistributedDataParallel`.
        """
        session = self._open_session("wrap_ddp")
        return wrapper.wrap(
            self._open("wrap_ddp"), session.exit_hooks, model, compare_weights, ddp_options
        )

    def unwrap(self, model: nn.Module | Engine) -> nn.Module:
        """The plain module, whose state dict has the usual names.

        Args:
            model: A module, perhaps wrapped by DDP or `torch.compile`, or an engine.
        """
        return wrappers.unwrap(model)

    def to_device(self, batch: T) -> T:
        """A batch with every tensor on this rank's device.

        Args:
            batch: A tensor, or dicts, lists, tuples and dataclasses with tensors in them.
        """
        return wrappers.to_device(batch, self.device)

    def seed(self, seed: int, *, per_rank: bool = False) -> None:
        """Seed `random`, NumPy and torch, and the samplers and loaders that are made from now on.

        Args:
            seed: A whole number from 0, the same on every rank.
            per_rank: Add the rank to it, so that each has its own dropout. Samplers never do.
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
        """Make an engine that trains a model with this context's backend. Collective.

        The model moves to the device, and every rank starts from the leader's weights. If it is
        tensor-parallel, or a stage of a pipeline, all ranks that hold a part of it must call this.

        Args:
            model: A plain module, or one that `fully_shard` or `parallelize_module` has sharded.
                It may be on the `meta` device. If you use `torch.compile`, compile it first.
            optimizer: One optimizer over the model's parameters, or a list of them. With none, the
                model is frozen until the block ends, unless a DeepSpeed config defines one.
            scheduler: Stepped at each update. It may be a list, and a function of the optimizer
                may take a scheduler's place.
            clip_norm: Scale the gradient of all optimizers together down to at most this norm.
            precision: "fp32", or "bf16" or "fp16" for autocast. fp16 also scales the loss.
            dtype: Cast the floating-point parameters to this, as they are sharded.
            nonfinite: What all ranks do when an update's gradient is NaN or infinite. "skip" warns
                and leaves the weights alone, and "raise" gives `FloatingPointError`. "apply" adds
                no wait for a GPU, and lets DDP and FSDP ruin the weights. None means "skip".
            init: Called on each submodule once it has memory, as by `Module.apply`. It gives a
                model from the `meta` device its first values.
            compare_weights: Whether to check now and then that the ranks' copies of the weights
                are equal. Pass False where they differ on purpose, as in local SGD.
            outside_gradients: Whether to "keep" or "drop" the gradient that another engine's
                backward pass brings to this model. With None, a GAN's discriminator drops it, and
                any other case is an error.
            **options: The backend's own: `comm_hook` and DDP's options, or DeepSpeed's `config`.
        """
        is_first = self._open_session("prepare").state.rank == 0
        if init is not None and not callable(init):
            raise UsageError(f"init={init!r:.80} is not a function. Give one that takes a module.")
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
        """A sampler of this rank's share of a dataset, in a new order on each pass.

        Args:
            dataset: Anything with a length, the same on every rank.
            shuffle: Whether to shuffle.
            seed: Decides the order. The default is that of `ctx.seed`, or 0.
            tail: What to do when the ranks do not divide the length. "pad" repeats a few samples
                and "drop" leaves a few out; "exact" gives each rank one block, and some ranks
                one more than others. By default a sampler that shuffles pads. One that does not
                keeps the order of torch's `DistributedSampler` and repeats nothing, so that metrics
                are exact.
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
        """A `DataLoader` over this rank's share of a dataset, which a checkpoint can resume.

        Args:
            dataset: A map-style or iterable dataset, the same on every rank.
            train: If true, it shuffles and gives all ranks the same number of batches. If false,
                it keeps the order and yields each sample exactly once.
            batch_size: The number of samples in each rank's batch.
            global_batch_size: The number of samples in each update, on all ranks together. Each
                update then has the same batches and the same noise on any number of ranks. It must
                be a multiple of `batch_size`. Train on such a loader with `engine.accumulate`.
            seed: Decides the order and the workers' noise. The default is that of `ctx.seed`, or 0.
            shard: If false, the data is not shared out. A `sampler` or `batch_sampler` of your own
                is taken to be this rank's already, unless this is "sampler". For a stream, "items"
                slices it although its items differ by rank, as with private noise, and "ranks"
                slices it only among ranks, since it splits itself among workers.
            tail: How a pass for training ends if the ranks do not divide the data. With "pad",
                the default, all of it is seen and the last step repeats some. With "drop", it ends
                when the first rank runs out. A stream with `shard=False` ends on each rank by
                itself, unless this is given.
            **dataloader_options: Passed to `DataLoader`.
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
        """This rank's share of a stream, or inside a loader worker that worker's share of it.

        Args:
            iterable: Must yield the same items in the same order on every rank.
        """
        return shard_items(iterable, self.rank, self.world_size)

    def lockstep(self, iterable: Iterable[T]) -> Iterator[T]:
        """Yield items until the first rank runs out, and then end on all. Collective at each item.

        Args:
            iterable: This rank's own items, such as its batches.
        """
        return agreement.lockstep(self._open("lockstep"), iterable)

    def padded(self, batches: Iterable[T]) -> Iterator[tuple[T, bool]]:
        """Yield `(batch, real)` until the last rank runs out. Collective at each item.

        A rank that has run out repeats its last batch with `real` false, so that it can take part
        in the loop's collective calls. One that has no batch at all borrows another rank's.

        Args:
            batches: This rank's own.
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
        """`torch.save` on the leader, whole or not at all. The rest do not wait.

        Args:
            obj: What to save.
            path: The file, or a URL. Its directory is made if need be.
            storage_options: Passed to fsspec's file system, for a URL.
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
        """Have the leader read a file, and give every rank what it holds. Collective.

        Args:
            path: The file, or a URL. Only the leader needs to see it.
            storage_options: Passed to fsspec's file system, for a URL.
            **torch_load_options: Passed to `torch.load`. By default only plain data is read.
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
        """An object that saves a run's state, and restores it in place.

        Args:
            directory: Where the checkpoints go: a path, or a URL such as "s3://bucket/run". All
                ranks must reach it only if state is sharded.
            state: What to save, by name: engines, models, optimizers, loaders, dicts, or anything
                with `state_dict` and `load_state_dict`. Each rank gets its own values back.
            per_rank: The same for state that is of no use at another world size, where restoring
                it is an error. Random generators are always saved, and need not be listed.
            keep: How many of the run's last checkpoints to keep, or None for all.
            storage_options: Passed to fsspec's file system, for a URL.
            skip_frozen: Leave out the parameters that are frozen now, for as long as they keep
                their values. `restore` then needs the same base model. True makes this collective.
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
        """Until the block ends, take note of a scheduler's warning and do not die of it.

        Args:
            signals: The signals that count as a warning.
        """
        session = self._open_session("watch_preemption")
        notice = Notice(session.was_told_to_stop)
        session.notices.append(notice)
        return Preemption(self._open("watch_preemption"), signals, session.catch_signals, notice)
