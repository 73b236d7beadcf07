"""The private names of torch's process groups and stores."""

from __future__ import annotations

import contextlib
import copy
import functools
import struct
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from distctx._adapters.versions import require, require_in_source, require_of

_c10d: Any = dist.distributed_c10d
_autograd: Any = torch.autograd
_native: Any = torch._C._distributed_c10d

# What a TCPStore client says first (validate, magic number, ping, nonce), and the answer.
STORE_PONG = b"dctx"
STORE_PING = struct.pack("=BIB", 0, 0x3C85F7CE, 13) + STORE_PONG


@functools.cache
def check() -> None:
    """Refuse a torch that lacks what this module needs."""
    require(
        "torch.distributed.distributed_c10d:_abort_process_group",
        "torch.distributed.distributed_c10d:_get_default_store",
        "torch.distributed.distributed_c10d:_new_process_group_helper",
        "torch.distributed.distributed_c10d:_world.group_count",
        "torch.distributed.distributed_c10d:_world.pg_group_ranks",
        "torch.distributed.distributed_c10d:_world.pg_map",
        "torch.distributed.distributed_c10d:_world.pg_names",
        "torch.distributed:ProcessGroup._device_types",
        "torch.distributed:ProcessGroup._get_backend",
        "torch.distributed:ProcessGroup._get_sequence_number_for_group",
        "torch.distributed:ProcessGroup.bound_device_id",
        "torch.distributed:ProcessGroupGloo._Options._devices",
        "torch.distributed:ProcessGroupGloo._Options._threads",
        "torch.distributed:ProcessGroupGloo._Options._timeout",
        "torch.autograd:_enable_record_function",
        "torch._C._distributed_c10d:_broadcast_coalesced",
        "torch._C._distributed_c10d:_create_work_from_future",
    )
    require_of("torch", _c10d, "set_timeout|_set_pg_timeout")
    require_in_source("torch.distributed.distributed_c10d", "wrapped_pg")


def default_store() -> dist.Store:
    """The store of torch's default group."""
    store: dist.Store = _c10d._get_default_store()
    return store


def all_groups() -> list[dist.ProcessGroup]:
    """Every process group that torch knows of."""
    return list(_c10d._world.pg_map)


def group_names() -> dict[dist.ProcessGroup, str]:
    """Return the name of every process group. A group written in Python cannot be asked for it."""
    return dict(_c10d._world.pg_names)


def forget_failed_start() -> None:
    """Reset the counter from which torch names its groups, after `init_process_group` has failed.

    The failed call uses up a name. At the next start, this rank would otherwise name its group
    differently from the ranks whose call did not fail.
    """
    if not dist.is_initialized():
        _c10d._world.group_count = 0


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """Change a group's timeout. On older torch, Gloo groups keep the timeout they began with."""
    if any(name in dist.get_backend_config(group) for name in ("gloo", "nccl")):
        setter = getattr(dist, "set_timeout", None) or _c10d._set_pg_timeout  # public from 2.14
        setter(timeout, group)


def operations(group: Any) -> int | None:
    """How many operations this rank has started on `group`; None if the backend keeps no count."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return None


class CountedGroup(dist.ProcessGroup):
    """The base of a process group written in Python. `started` counts its operations."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.started = 0

    def _get_sequence_number_for_group(self) -> int:
        return self.started


def finished_work(result: Any) -> Any:
    """A `Work` that is already done, for a Python process group to return."""
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _native._create_work_from_future(future)


def gloo_behind(group: Any) -> Any:
    """Return the Gloo backend of `group`, or None if it has none."""
    backend = _backend_for(group, torch.device("cpu"))
    return backend if isinstance(backend, dist.ProcessGroupGloo) else None


def device_backend(group: Any) -> Any:
    """Return the group's backend that is not Gloo, such as NCCL, or None if it has only Gloo."""
    if not group._device_types:  # it is written in Python, and is its own backend
        return group
    backends = (_backend_for(group, device) for device in group._device_types)
    return next((each for each in backends if not isinstance(each, dist.ProcessGroupGloo)), None)


def device_backends() -> dict[str, Any]:
    """The `device_backend` of each group that has one, by the group's name."""
    backends = {name: device_backend(group) for group, name in group_names().items()}
    return {name: backend for name, backend in backends.items() if backend is not None}


def _backend_for(group: Any, device: torch.device) -> Any:
    try:
        backend = group._get_backend(device)
    except RuntimeError:
        return None
    return getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL


def is_second_nccl(backend: Any) -> bool:
    """Return whether `backend` is a `ProcessGroupNCCL2`, which backs "nccl" from torch 2.15."""
    return isinstance(backend, getattr(dist, "ProcessGroupNCCL2", ()))


def abort_in_one_step() -> None:
    """Abort and unregister all groups. `ProcessGroupNCCL` aborts its communicators together."""
    _c10d._abort_process_group()


def error_of(backend: Any) -> str | None:
    """Return the error that a backend has recorded, such as "TIMEOUT". This only reads a flag."""
    try:
        name: str = backend.get_error().name
    except (AttributeError, RuntimeError):  # torch 2.6, or a backend that keeps no such flag
        return None
    return None if name == "SUCCESS" else name


@contextlib.contextmanager
def timeout_replaced(backend: Any, timeout: timedelta) -> Iterator[None]:
    """Give a NCCL backend another timeout until the `with` block ends."""
    require_of("torch", backend, "options._timeout", "set_timeout|_set_default_timeout")
    set_to = getattr(backend, "set_timeout", None) or backend._set_default_timeout
    before = backend.options._timeout
    set_to(timeout)
    try:
        yield
    finally:
        set_to(before)


def gloo_device(interface: str | None) -> Any:
    """Create a Gloo network device on `interface`, or on the default interface if that is None.

    The device never connects lazily, since aborting a lazy group can hang or end the process.
    """
    gloo: Any = dist.ProcessGroupGloo
    eager = {"lazy_init": False} if "lazy_init" in gloo.create_device.__doc__ else {}
    if interface:
        return gloo.create_device(interface=interface, **eager)
    return gloo.create_default_device(**eager)


def new_gloo(store: dist.Store, rank: int, size: int, device: Any, timeout: timedelta) -> Any:
    """Create a Gloo group without registering it with `torch.distributed`."""
    check()
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout, options._threads = [device], timeout, 1
    return gloo(store, rank, size, options)


def gloo_devices(gloo: Any) -> list[Any]:
    """The network devices of a Gloo group, one for each interface."""
    return list(gloo.options._devices)


def new_subgroup(
    name: str, members: Sequence[int], store: dist.Store, timeout: timedelta, options: Any = None
) -> dist.ProcessGroup:
    """Like `new_group`, but only members call it, and it does not shift the user's group names."""
    world: Any = dist.group.WORLD
    if hasattr(options, "__copy__"):  # torch writes the group's name and ranks into them
        options = copy.copy(options)
    # ProcessGroupNCCL connects at its first use, on that tensor's device, unless it is given a
    # device. ProcessGroupNCCL2 picks a device by LOCAL_RANK unless it is given one, and connects at
    # once unless it is told not to. Connecting costs memory, and nothing can abort it.
    backend = device_backend(world)
    if is_second_nccl(backend):
        options = backend.Options() if options is None else options
        require_of("torch", options, "lazy_init")
        options.lazy_init = True
    # With a bound device torch would split the NCCL communicator, which needs every rank.
    bound, world.bound_device_id = world.bound_device_id, None
    try:
        group, _ = _c10d._new_process_group_helper(
            len(members),
            members.index(dist.get_rank()),
            list(members),
            dist.get_backend(),
            store,
            name,
            backend_options=options,
            timeout=timeout,
            device_id=bound if is_second_nccl(backend) else None,
        )
    finally:
        world.bound_device_id = bound
    _c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(members)}
    return cast(dist.ProcessGroup, group)


def broadcast_coalesced(group: dist.ProcessGroup, tensors: list[torch.Tensor]) -> None:
    """Overwrite `tensors` with rank 0's, in few transfers."""
    # Through `.data`, so that a graph which has saved one of them can still run backward.
    _native._broadcast_coalesced(group, [each.data for each in tensors], 250 * 2**20, 0)


class Unrecorded:
    """Hides the operations that start inside this `with` block from profilers.

    A `Work` that starts during a profile holds a pointer into that profile's events, and writes its
    end time there whenever it finishes or is dropped. If the profile is over by then, that memory
    has been freed. So whatever may outlive the call that started it must not be recorded.
    """

    def __enter__(self) -> None:
        _autograd._enable_record_function(False)

    def __exit__(self, *exception: object) -> None:
        _autograd._enable_record_function(True)


def is_in_bad_fork() -> bool:
    """Whether this process was forked after CUDA's driver had started, and so cannot use it."""
    require("torch.cuda:_is_in_bad_fork")
    return bool(torch.cuda._is_in_bad_fork())
