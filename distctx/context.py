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
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

from distctx import guards
from distctx._internal import random_state
from distctx.backends import choose_backend
from distctx.backends.base import Backend
from distctx.checkpoint import files
from distctx.checkpoint.checkpoints import Checkpoints
from distctx.checkpoint.preemption import Preemption
from distctx.collectives import concat, leader, objects, same
from distctx.collectives import reduce as reductions
from distctx.collectives.group import Group, outside_block
from distctx.data import streams
from distctx.data.loader import Loader
from distctx.data.sampler import ShardSampler, Tail
from distctx.errors import UsageError
from distctx.guards import Decorator, SharingDecorator
from distctx.health.interrupt import shielded
from distctx.launch.chain import AutoResolver, check_resolver
from distctx.launch.info import LaunchInfo, check_init_method
from distctx.launch.resolver import EnvResolver
from distctx.rendezvous.placement import parse_device
from distctx.runtime import open_contexts, process
from distctx.runtime.program_end import ProgramEnd
from distctx.runtime.session import Place, Session
from distctx.timeouts import Timeouts, check_timeouts
from distctx.training import models
from distctx.training.ddp import wrapper
from distctx.training.engine import DEFAULT_PRECISION, Engine

P = ParamSpec("P")
T = TypeVar("T")
D = TypeVar("D")
Device = torch.device | str | int | None
Op = str | dist.ReduceOp | dist.ReduceOp.RedOpType
_REQUIRED: Any = attrs.NOTHING


@attrs.define
class _Block:
    outermost: bool
    timeouts_before: Timeouts
    end: ProgramEnd | None = None


class DistributedContext:
    """One rank's handle on a job. Building it does nothing; entering it joins the job.

    A method whose description starts with "Collective" must be called by every rank, in the same
    order. Each takes `tag=`: calls that meet must have equal tags.
    """

    def __init__(
        self,
        resolver: EnvResolver,
        backend: Backend,
        *,
        device: Device = None,
        timeouts: Timeouts | None = None,
    ) -> None:
        self._resolver = check_resolver(resolver)
        self._backend = choose_backend(backend)
        self._wanted_device = parse_device(device)
        self._timeouts = check_timeouts(timeouts)
        self._blocks: list[_Block] = []
        self._session: Session | None = None
        self._group: Group | None = None
        self._known_place: Place | None = None
        self._node = self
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
    ) -> DistributedContext:
        """A context for whichever launcher started this process, or for one rank if none did."""
        outer = open_contexts.innermost()
        if outer and outer._session and not outer._session.state.owns_process:
            return outer._as_simulated(backend)
        if init_method is not None:
            check_init_method(init_method)
        resolver = AutoResolver(tuple(map(check_resolver, resolvers or ())), init_method)
        chosen = outer.backend if outer and backend is None else choose_backend(backend)
        return cls(resolver, chosen, device=device, timeouts=timeouts)

    @overload
    @classmethod
    def current(cls) -> DistributedContext: ...
    @overload
    @classmethod
    def current(cls, default: D) -> DistributedContext | D: ...
    @classmethod
    def current(cls, default: Any = _REQUIRED) -> Any:
        """The innermost open context; else `default`, or a `UsageError`."""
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
        outer = self if self._blocks else open_contexts.innermost()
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
            stack[-1]._pop()
        try:
            self._session.leave(error, self._blocks[-1].outermost)
        finally:
            self._pop()

    @shielded
    def open(self) -> DistributedContext:
        """Enter the block until `close()` or the end of the program."""
        self.__enter__()
        if self._open("open").state.owns_process:
            self._blocks[-1].end = ProgramEnd(lambda error: self.__exit__(None, error, None))
        return self

    @shielded
    def close(self) -> None:
        """Collective: leave the block. Called while an exception passes, it reports that."""
        if self._session is not None:
            self.__exit__(None, self._session.passing_exception(), None)

    def _begin(self) -> Session:
        timeouts = self._timeouts or Timeouts()
        return process.enter(self._resolver, self._backend, self._wanted_device, timeouts)

    def _push(self, session: Session, outermost: bool) -> None:
        self._blocks.append(_Block(outermost, session.state.timeouts))
        session.state.timeouts = self._timeouts or session.state.timeouts
        self._bind(session, session.world)

    def _pop(self) -> None:
        block, stack = self._blocks.pop(), open_contexts.stack()
        assert self._session
        self._session.state.timeouts = block.timeouts_before
        if block.end:
            block.end.cancel()
        if stack and stack[-1] is self:
            stack.pop()

    def _bind(self, session: Session, group: Group) -> None:
        if group is not self._group:
            self._session, self._group = session, group
            self._known_place = session.place_in(group)
            node = session.node_of(group)
            self._node = self if node is group else self._derive(node)

    def _derive(self, group: Group) -> DistributedContext:
        assert self._session
        child = type(self).__new__(type(self))
        vars(child).update(vars(self), _blocks=[], _derived=True, _group=None)
        child._bind(self._session, group)
        return child

    def _as_simulated(self, backend: Backend | str | None) -> DistributedContext:
        if backend is not None and choose_backend(backend).name == "deepspeed":
            raise UsageError("DeepSpeed needs real processes. Use spawn, or processes=True.")
        return self

    def _open_session(self, what: str) -> Session:
        self._open(what).open_links(what)
        assert self._session
        return self._session

    def _open(self, what: str) -> Group:
        if self._group is None or not (self._blocks or self._derived):
            if self._group is not None:
                self._group.state.check()
            raise outside_block(what)
        return self._group

    def _guarding(self, name: str) -> AbstractContextManager[None]:
        return self._group.guarding(name) if self._group else contextlib.nullcontext()

    def __deepcopy__(self, memo: dict[int, Any]) -> DistributedContext:
        return self

    def __copy__(self) -> DistributedContext:
        return self

    def __getstate__(self) -> dict[str, Any]:
        if self._known_place is None:
            return vars(self)
        detached: dict[str, Any] = {
            "_session": None,
            "_group": None,
            "_blocks": [],
            "_derived": True,
        }
        return {**vars(self), **detached, "_resolver": None}

    def __repr__(self) -> str:
        place = self._known_place
        where = f"rank {place.rank} of {place.world_size} on {place.device}, " if place else ""
        return f"<DistributedContext {where}{'open' if self.is_active else 'not open'}>"

    # Where this rank is

    @property
    def _place(self) -> Place:
        if self._known_place is None:
            raise outside_block("asking for the rank or the device")
        return self._known_place

    @property
    def rank(self) -> int:
        return self._place.rank

    @property
    def world_size(self) -> int:
        return self._place.world_size

    @property
    def local_rank(self) -> int:
        return self._place.local_rank

    @property
    def local_world_size(self) -> int:
        return self._place.local_world_size

    @property
    def node_rank(self) -> int:
        return self._place.node_rank

    @property
    def num_nodes(self) -> int:
        return self._place.num_nodes

    @property
    def device(self) -> torch.device:
        return self._place.device

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def is_local_leader(self) -> bool:
        return self.node.rank == 0

    @property
    def is_distributed(self) -> bool:
        return self.world_size > 1

    @property
    def is_active(self) -> bool:
        group = self._group
        usable = group is not None and group.links is not None and not group.state.forked
        return usable and bool(self._blocks or self._derived)

    @property
    def launch_info(self) -> LaunchInfo:
        return self._place.launch_info

    @property
    def backend(self) -> Backend:
        return self._backend

    @property
    def process_group(self) -> dist.ProcessGroup:
        links = self._open("process_group").open_links("process_group")
        return cast(dist.ProcessGroup, links.process_group)

    @property
    def node(self) -> DistributedContext:
        """A context over this node's ranks."""
        if self._known_place is None:
            raise outside_block("ctx.node")
        return self._node

    def split(self, color: object, *, tag: object = None) -> DistributedContext:
        """Collective: a context over the ranks that passed an equal `color`."""
        return self._derive(self._open_session("split").split(self._open("split"), color, tag))

    # Collectives

    def barrier(self, timeout: float | timedelta | None = None, *, tag: object = None) -> None:
        """Collective: wait for every rank."""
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
        """Collective: the sum, mean, min, max or prod of numbers and tensors, however nested."""
        result: T = reductions.reduce(
            self._open("all_reduce"), value, op, weight, None, inplace, tag
        )
        return result

    def reduce(
        self,
        value: T,
        op: Op = "sum",
        *,
        dst: int = 0,
        weight: float | torch.Tensor | None = None,
        tag: object = None,
    ) -> T | None:
        """Collective: `all_reduce`'s result on `dst`, and None elsewhere."""
        group = self._open("reduce")
        dst = group.check_rank("dst", dst)
        return cast("T | None", reductions.reduce(group, value, op, weight, dst, False, tag))

    def broadcast(self, value: T | None = None, *, src: int = 0, tag: object = None) -> T:
        """Collective: `src`'s value."""
        result: T = objects.broadcast(self._open("broadcast"), value, src, tag)
        return result

    def all_gather(self, value: T, *, tag: object = None) -> list[T]:
        """Collective: every rank's value, in rank order."""
        return cast("list[T]", objects.gather(self._open("all_gather"), value, None, tag))

    def gather(self, value: T, *, dst: int = 0, tag: object = None) -> list[T] | None:
        """Collective: `all_gather`'s result on `dst`, and None elsewhere."""
        group = self._open("gather")
        return objects.gather(group, value, group.check_rank("dst", dst), tag)

    def scatter(self, values: Sequence[T] | None = None, *, src: int = 0, tag: object = None) -> T:
        """Collective: this rank's item of `src`'s values."""
        return cast(T, objects.scatter(self._open("scatter"), values, src, tag))

    def all_concat(self, value: T, *, grad: bool = False, tag: object = None) -> T:
        """Collective: every rank's rows or items, joined in rank order. Lengths may differ."""
        return cast(T, concat.all_concat(self._open("all_concat"), value, grad, tag))

    def any(self, flag: object, *, tag: object = None) -> bool:
        """Collective: whether `flag` is true on any rank."""
        return objects.vote(self._open("any"), "any()", flag, False, tag)

    def all(self, flag: object, *, tag: object = None) -> bool:
        """Collective: whether `flag` is true on every rank."""
        return objects.vote(self._open("all"), "all()", flag, True, tag)

    def assert_same(self, value: object, *, tag: object = None) -> None:
        """Collective: raise `CollectiveMismatch` unless every rank passed an equal value."""
        same.assert_same(self._open("assert_same"), value, tag)

    def sync_params(
        self,
        module_or_tensors: nn.Module | torch.Tensor | Iterable[Any],
        *,
        src: int = 0,
        tag: object = None,
    ) -> None:
        """Collective: overwrite tensors, or a module's parameters and buffers, with `src`'s."""
        objects.sync_params(self._open("sync_params"), module_or_tensors, src, tag)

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
        """Decorate a function to run on the leader. The rest get `default`, and do not wait.

        With `share=True` a call is collective, and every rank gets the result.
        """
        return guards.decorate(fn, default, share, lambda: self)

    def from_leader(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Collective: call `fn` on the leader, and give every rank its result or its exception."""
        work = functools.partial(fn, *args, **kwargs)
        return cast(T, leader.from_leader(self._open("from_leader"), "from_leader()", work))

    def leader_first(self) -> AbstractContextManager[None]:
        """Collective: the leader runs the body of the `with`, and then the rest do."""
        return leader.leader_first(self._open("leader_first"))

    def print(self, *values: object, **print_options: Any) -> None:
        """`print`, on the leader only."""
        if self.is_leader:
            print(*values, **print_options)

    # Models

    def wrap_ddp(self, model: nn.Module, **ddp_options: Any) -> DistributedDataParallel:
        """Collective: move `model` to the device and wrap it, at any world size."""
        return wrapper.wrap(self._open("wrap_ddp"), model, ddp_options)

    def unwrap(self, model: nn.Module | Engine) -> nn.Module:
        """The plain module behind DDP, `torch.compile` or an engine."""
        return models.unwrap(model)

    def to_device(self, batch: T) -> T:
        """The same containers, with every tensor on this rank's device."""
        return models.to_device(batch, self.device)

    def seed(self, seed: int, *, per_rank: bool = False) -> None:
        """Seed `random`, NumPy and torch, with `seed + rank` if `per_rank`, and samplers."""
        seed = random_state.check_seed(seed)
        random_state.seed_all(seed + self.rank * per_rank)
        if self._group:
            self._group.state.seed = seed

    def prepare(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None = None,
        *,
        scheduler: Any = None,
        clip_norm: float | None = None,
        precision: str = DEFAULT_PRECISION,
        **options: Any,
    ) -> Engine:
        """Collective: an engine that trains `model` with this context's backend."""
        self._open_session("prepare")
        options.update(scheduler=scheduler, clip_norm=clip_norm, precision=precision)
        return self._backend.prepare(self, model, optimizer, **options)

    # Data

    def sampler(
        self, dataset: Sized, *, shuffle: bool = True, seed: int | None = None, tail: Tail = "pad"
    ) -> DistributedSampler[Any]:
        """This rank's indices, in a new order each pass. `tail` is "pad", "drop" or "exact"."""
        return ShardSampler(self._open("sampler"), dataset, shuffle, seed, tail)

    def loader(
        self,
        dataset: Any,
        *,
        train: bool,
        batch_size: int | None = 1,
        seed: int | None = None,
        shard: bool = True,
        **dataloader_options: Any,
    ) -> Loader:
        """A resumable DataLoader: shuffled and even if `train`, else in order and exact."""
        group = self._open("loader")
        return Loader(group, dataset, train, batch_size, seed, shard, dataloader_options)

    def shard(self, iterable: Iterable[T]) -> Iterator[T]:
        """This rank's, and this loader worker's, share of a stream that all of them read."""
        return streams.shard(iterable, self.rank, self.world_size)

    def lockstep(self, iterable: Iterable[T]) -> Iterator[T]:
        """Collective, at each item: ends on all ranks when the first one runs out."""
        return streams.lockstep(self._open("lockstep"), iterable)

    # Checkpoints

    def save(self, obj: object, path: str | os.PathLike[str]) -> None:
        """`torch.save` on the leader, whole or not at all. The rest do not wait."""
        if self._group:
            self._group.state.check()
        if self.is_leader:
            with self._guarding("save()"):
                files.save(obj, path, self._group.state.check if self._group else None)

    def load(self, path: str | os.PathLike[str], **torch_load_options: Any) -> Any:
        """Collective: the leader reads the file, and every rank gets what it holds."""
        return files.load_everywhere(self._open("load"), path, torch_load_options)

    def checkpoints(
        self,
        directory: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        per_rank: Mapping[str, Any] | None = None,
        keep: int | None = 3,
    ) -> Checkpoints:
        """Saving and restoring `state`, which ranks share, and `per_rank`, which they do not."""
        return Checkpoints(self._open("checkpoints"), directory, state, per_rank or {}, keep)

    def watch_preemption(
        self, signals: Iterable[int] = (signal.SIGTERM, signal.SIGUSR1)
    ) -> Preemption:
        """Until the block ends, note these signals and do not die of them."""
        return Preemption(self._open("watch_preemption"), signals)
