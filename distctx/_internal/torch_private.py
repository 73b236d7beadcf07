"""Every use of a private torch name. Tests in tests/internal fail when torch changes one."""

from __future__ import annotations

import contextlib
import copy
import functools
import importlib
import io
import struct
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.torch_version import __version__ as TORCH_VERSION
from torch.utils.data import DataLoader

_c10d: Any = dist.distributed_c10d
_native: Any = torch._C._distributed_c10d

# What a TCPStore client says first (validate, magic number, ping, nonce), and the answer.
STORE_PONG = b"dctx"
STORE_PING = struct.pack("=BIB", 0, 0x3C85F7CE, 13) + STORE_PONG


def default_store() -> dist.Store:
    """The store of torch's default group."""
    store: dist.Store = _c10d._get_default_store()
    return store


def all_groups() -> list[dist.ProcessGroup]:
    """Every process group that torch knows of."""
    return list(_c10d._world.pg_map)


def group_names() -> dict[dist.ProcessGroup, str]:
    """Their names, which a group that is written in Python cannot be asked for."""
    return dict(_c10d._world.pg_names)


def forget_failed_start() -> None:
    """A failed `init_process_group` uses up a group name, which would split the next start."""
    if not dist.is_initialized():
        _c10d._world.group_count = 0


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """On older torch this does not reach Gloo, whose groups keep the timeout they began with."""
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
    """The Gloo backend of `group`, or None."""
    with contextlib.suppress(RuntimeError):
        backend = group._get_backend(torch.device("cpu"))
        backend = getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL
        if isinstance(backend, dist.ProcessGroupGloo):
            return backend
    return None


def abort_device_groups() -> None:
    """Abort every group that is not Gloo's. NCCL's go in one step: one at a time can deadlock."""
    if dist.is_initialized() and "nccl" in dist.get_backend_config():
        _c10d._abort_process_group()
        return
    for group in all_groups():
        if gloo_behind(group) is None and hasattr(group, "abort"):  # torch 2.6 has none
            group.abort()


def gloo_device(interface: str | None) -> Any:
    """Never one that connects lazily: breaking such a group can hang, or end the process."""
    gloo: Any = dist.ProcessGroupGloo
    eager = {"lazy_init": False} if "lazy_init" in gloo.create_device.__doc__ else {}
    if interface:
        return gloo.create_device(interface=interface, **eager)
    return gloo.create_default_device(**eager)


def new_gloo(store: dist.Store, rank: int, size: int, device: Any, timeout: timedelta) -> Any:
    """A Gloo group that torch's registry knows nothing of."""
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
    """Like `new_group`, but only members call it, and it takes no name from the user's groups."""
    world: Any = dist.group.WORLD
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
        )
    finally:
        world.bound_device_id = bound
    _c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(members)}
    return cast(dist.ProcessGroup, group)


def broadcast_coalesced(group: dist.ProcessGroup, tensors: list[torch.Tensor]) -> None:
    """Overwrite `tensors` with rank 0's, in few transfers."""
    _native._broadcast_coalesced(group, tensors, 250 * 2**20, 0)


def backward_id() -> int:
    """A number that tells the running backward pass from any other."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Callbacks run in the order queued, once the running backward pass has computed everything."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def accumulates_into(parameters: Iterable[torch.Tensor]) -> bool:
    """Whether the running backward pass will set the `grad` of any of these."""
    with contextlib.suppress(RuntimeError), torch.enable_grad():  # raised under autograd.grad
        nodes = (
            torch.autograd.graph.get_gradient_edge(p).node for p in parameters if p.requires_grad
        )
        return any(map(torch._C._will_engine_execute_node, nodes))
    return False


def ddp_without_first_sync(module: torch.nn.Module, options: dict[str, Any]) -> Any:
    """A DDP model whose constructor leaves the weights as they are on each rank."""
    if TORCH_VERSION >= "2.7":
        return DistributedDataParallel(module, init_sync=False, **options)
    return _DDPWithoutFirstSync(module, **options)


class _DDPWithoutFirstSync(DistributedDataParallel):
    """torch 2.6 has no `init_sync`. It broadcasts between these two calls, all but the ignored."""

    def _build_params_for_reducer(self) -> Any:
        built = super()._build_params_for_reducer()  # type: ignore[no-untyped-call]
        self.parameters_to_ignore = {name for name, _ in self.module.named_parameters()}
        return built

    def _build_debug_param_to_name_mapping(self, parameters: Any) -> Any:
        self.parameters_to_ignore = set()
        return super()._build_debug_param_to_name_mapping(parameters)  # type: ignore[no-untyped-call]


def has_comm_hook(ddp: Any) -> bool:
    """Whether a communication hook is registered on a DDP model."""
    return bool(ddp._comm_hooks)


def remove_ddp_hooks(ddp: Any) -> None:
    """Detach a DDP model's reducer from the parameters."""
    ddp._remove_autograd_hooks()


def copy_ddp(ddp: Any, memo: dict[int, Any]) -> Any:
    """A deep copy on the same group. torch's own needs the default one; its constructor talks."""
    twin = memo[id(ddp)] = object.__new__(type(ddp))
    memo.update({id(each): None for each in (ddp.reducer, ddp.logger)})
    memo[id(ddp.process_group)] = ddp.process_group
    vars(twin).update(copy.deepcopy({**vars(ddp), "_comm_hooks": []}, memo))
    if twin.process_group is not None and any(p.requires_grad for p in twin.parameters()):
        parameters, sparse = twin._build_params_for_reducer()
        twin._ddp_init_helper(parameters, sparse, {}, twin.static_graph)
        if twin.static_graph:
            twin.reducer._set_static_graph()
    return twin


def rebuild_buckets(ddp: Any) -> None:
    """DDP's one broadcast in a forward pass: the first after its first gradient sync."""
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True


def ignored_by_ddp(model: torch.nn.Module) -> set[str]:
    """The names of the parameters and buffers that the user has marked as each rank's own."""
    return set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))


def compiling_for_ddp(ddp: Any) -> contextlib.AbstractContextManager[Any]:
    """Have `torch.compile` split its graph at DDP's buckets, so that communication overlaps."""
    inside: contextlib.AbstractContextManager[Any] = ddp._inside_ddp_forward()
    return inside


@contextlib.contextmanager
def tensor_hooks_muted(tensors: Iterable[torch.Tensor]) -> Iterator[None]:
    """Keep the hooks of `Tensor.register_hook` from being called."""
    saved = [(t._backward_hooks, dict(t._backward_hooks)) for t in tensors if t._backward_hooks]
    for table, _ in saved:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in saved:
            table.update(hooks)


def tensor_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """What `Tensor.register_hook` was given."""
    return list((tensor._backward_hooks or {}).values())


def version(tensor: torch.Tensor) -> int:
    """A count of the in-place changes to `tensor`."""
    return tensor._version


def is_view(tensor: torch.Tensor) -> bool:
    """Whether autograd tracks `tensor` as a view of another."""
    return tensor._base is not None


def norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The 2-norm of each, in one kernel where the device has one."""
    return torch.stack([norm.to(tensors[0].device) for norm in torch._foreach_norm(tensors)])


def scale_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    """Multiply each in place, in one kernel where the device has one."""
    if tensors:
        torch._foreach_mul_(tensors, factor)


def without_subclass_dispatch() -> contextlib.AbstractContextManager[Any]:
    """Inside this, tensor subclasses behave as plain tensors."""
    return cast("contextlib.AbstractContextManager[Any]", torch._C.DisableTorchFunctionSubclass())


def dispatching(handle: Callable[[Any, Any, Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """Inside this, each operator goes to `handle`, with its arguments and keyword arguments."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return handle(func, args, kwargs or {})

    return Mode()  # type: ignore[no-untyped-call]


def hook_tables(module: Any) -> list[dict[int, Any]]:
    """A module's hooks on its forward pass and its state dict, by the ids of their handles."""
    on_loading = [module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks]
    on_forward = [module._forward_pre_hooks, module._forward_hooks]
    return [*on_forward, module._state_dict_pre_hooks, *on_loading]


@contextlib.contextmanager
def hooks_hidden(
    model: torch.nn.Module, hides: Callable[[int, Any], bool], for_good: bool = False
) -> Iterator[None]:
    """Take some hooks off all modules. `hides` is given the id of a hook's handle, and the hook."""
    tables = [table for module in model.modules() for table in hook_tables(module)]
    before = [dict(table) for table in tables]
    hidden = {key for table in before for key, hook in table.items() if hides(key, hook)}
    for table in tables:
        for key in hidden.intersection(table):
            del table[key]
    try:
        yield
    finally:  # in their old order, with any that the user has added or removed meanwhile
        for table, old in () if for_good else zip(tables, before, strict=True):
            hooks = {key: hook for key, hook in old.items() if key in hidden or key in table}
            hooks.update(table)
            table.clear()
            table.update(hooks)


def convert_tensors(model: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """What `Module.to` does, with any function of a parameter or buffer."""
    model._apply(convert)


def local_tensor(dtensor: Any) -> torch.Tensor:
    """`to_local()` at a hundredth of its cost, and outside autograd."""
    local: torch.Tensor = dtensor._local_tensor
    return local


def root_mesh(mesh: Any) -> Any:
    """The mesh that `mesh` was sliced from, or itself."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    return importlib.import_module("torch.distributed.device_mesh")._mesh_resources.get_root_mesh(
        mesh
    )


def release_mesh(mesh: Any) -> None:
    """Have a mesh let go of its groups. DTensor's caches would keep both alive for good."""
    getattr(mesh, "_pg_registry", {}).clear()
    if tensors := sys.modules.get("torch.distributed.tensor"):
        propagator = tensors.DTensor._op_dispatcher.sharding_propagator
        propagator.propagate_op_sharding.cache.cache_clear()
        getattr(torch._C, "_clear_DTensor_sharding_propagator_cache", lambda: None)()


CHECKPOINT_WRAPPER_STEP = "_checkpoint_wrapped_module"


def post_accumulate_hooks(tensor: torch.Tensor) -> Any:
    """The table that the handles of `register_post_accumulate_grad_hook` refer to."""
    return tensor._post_accumulate_grad_hooks


def compiler_loaded() -> bool:
    """Whether anything has imported `torch.compile`'s machinery, which takes seconds."""
    return "torch._dynamo" in sys.modules


def child_of(model: Any, name: str) -> torch.nn.Module | None:
    """Unlike `getattr`, this never looks through a wrapper."""
    children: dict[str, torch.nn.Module] = getattr(model, "__dict__", {}).get("_modules", {})
    return children.get(name)


def behind_compile(model: Any) -> torch.nn.Module | None:
    """The module that `torch.compile` wrapped, or None."""
    return child_of(model, "_orig_mod")


EXTRA_STATE = "_extra_state"
#: The method that `load_state_dict` calls on each module, for that module's own tensors.
LOAD_OWN_STATE = "_load_from_state_dict"


def reset_parameter_table(module: Any) -> dict[str, Any]:
    """Give a module a plain dict of parameters. Updating its `vars` with the result undoes it."""
    before, module._parameters = module._parameters, dict(dict.items(module._parameters))
    return {"_parameters": before}


def belongs_in_dcp_metadata(module: str, name: str) -> bool:
    """Whether the index of a distributed checkpoint may name this class or function."""
    if module == "torch":
        return name == "Size" or isinstance(getattr(torch, name, None), torch.dtype)
    if module == "torch.distributed.checkpoint.metadata":
        found = getattr(sys.modules[module], name, None)
        return isinstance(found, type) and found.__module__ == module
    return (module.removesuffix("._local"), name) in (
        ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
        ("torch.serialization", "_get_layout"),
        ("pathlib", "PosixPath"),
    )


def dcp_storage_info(file: str, start: int, length: int) -> Any:
    """What the index of a distributed checkpoint holds to say where a chunk is."""
    filesystem = importlib.import_module("torch.distributed.checkpoint.filesystem")
    return filesystem._StorageInfo(file, start, length)


def unpickle_saved(data: bytes, memory_for: Callable[[str, int], torch.Tensor]) -> Any:
    """Load the pickle of a `torch.save` archive, as `weights_only` would, but no tensor's data.

    `memory_for` is given the name and size of each record of data, and returns bytes for it.
    """
    unpickler = torch._weights_only_unpickler.Unpickler(io.BytesIO(data), encoding="utf-8")

    def storage_for(saved: tuple[Any, ...]) -> Any:
        _, kind, record, _, count = saved
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        memory = memory_for(record, count * dtype.itemsize).untyped_storage()
        return torch.storage.TypedStorage(wrap_storage=memory, dtype=dtype, _internal=True)

    unpickler.persistent_load = storage_for  # type: ignore[method-assign]
    return unpickler.load()


def address_of(storage: Any) -> int:
    """Where a storage's memory is. Asking a typed one in public gives a warning."""
    return int(getattr(storage, "_untyped_storage", storage).data_ptr())


def numpy_globals() -> list[Any]:
    """What a pickled NumPy array or scalar names, under NumPy 1 and 2."""
    try:
        import numpy
    except ImportError:
        return []
    builders = [numpy.zeros(1).__reduce__()[0], numpy.float32(0).__reduce__()[0]]
    renamed = [
        (builder, f"numpy.{core}.multiarray.{builder.__name__}")  # type: ignore[union-attr]
        for builder in builders
        for core in ("core", "_core")
    ]
    dtypes = {type(numpy.dtype(code)) for code in "?bhilqBHILQefdFDSUMm"}
    return [*renamed, numpy.ndarray, numpy.dtype, *dtypes]


class PlannedLoader(DataLoader[Any]):
    """A DataLoader whose subclass chooses which indices each pass fetches."""

    def _plan(self, indices: Iterable[Any]) -> Iterable[Any]:
        return indices

    @property
    def _index_sampler(self) -> Iterable[Any]:
        return self._plan(super()._index_sampler)

    def _start_with(self, new_workers: bool, **replaced: Any) -> Iterator[Any]:
        """torch's own iterator, as if some attributes had other values."""
        if new_workers:
            self._iterator = None
        twin = copy.copy(self)
        vars(twin).update(replaced)
        iterator = DataLoader.__iter__(twin)
        self._iterator = twin._iterator
        return iterator


class _LoaderTimers(threading.local):
    timer: Callable[..., Any] | None = None


_loader_timers, _timed_threads = _LoaderTimers(), list[int]()
_BatchIterator: Any = torch.utils.data.dataloader._BaseDataLoaderIter
_plain_next = _BatchIterator.__next__


def _timed_next(iterator: Any) -> Any:
    timer = _loader_timers.timer
    return timer(_plain_next, iterator) if timer else _plain_next(iterator)


@contextlib.contextmanager
def timing_loaders(timer: Callable[..., Any]) -> Iterator[None]:
    """Have each batch that this thread takes from any `DataLoader` come by `timer(fetch, it)`."""
    _loader_timers.timer = timer
    _timed_threads.append(threading.get_ident())
    _BatchIterator.__next__ = _timed_next
    try:
        yield
    finally:
        _loader_timers.timer = None
        _timed_threads.pop()
        if not _timed_threads:
            _BatchIterator.__next__ = _plain_next


def redirect_termination(iterator: Any, number: int) -> None:
    """Have torch and multiprocessing end an iterator's workers with this signal, not SIGTERM."""
    for worker in getattr(iterator, "_workers", ()):
        worker._popen.terminate = functools.partial(
            _signal_worker, weakref.ref(worker._popen), number
        )


def _signal_worker(reference: weakref.ref[Any], number: int) -> None:
    if process := reference():
        process._send_signal(number)


def set_worker_info(info: object) -> None:
    """In a loader worker, have `get_worker_info` return `info`."""
    importlib.import_module("torch.utils.data._utils.worker")._worker_info = info  # type: ignore[attr-defined]
