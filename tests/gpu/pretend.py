"""A pretend GPU, so that the code for devices runs where there is none.

`install()` makes "card" the accelerator of the calling process, for good. A card tensor is host
memory under another device label, and each operator is the CPU's. What it has of a GPU:

- Tensors of the CPU and of different cards do not mix. Backward passes run on a thread of the
  device's own, and only on the first card.
- Its process group refuses what NCCL refuses: CPU tensors, gaps, int16, and another card's tensors.
  It behaves as either of torch's two NCCL classes; see `FirstGroup` and `SecondGroup`.
- `queue.waits` counts how often the host has waited for the device to run out of work.
- After `queue.hang_at_next_collective()`, that collective returns but never ends. The host then
  blocks at its next read, and copies that it did not wait for never land, until every group that
  has such a collective is aborted.
- `pinned` lists the size of each pinned allocation, rounded up to a power of two as torch does.

It has no streams, autocast or allocator of its own, and DeepSpeed does not know it.
"""

import ctypes
import functools
import os
import threading
import time
import types

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

from distctx._adapters import c10d_private

NAME = "card"
TRANSPORT = "cardnccl"
AVAILABLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")
_DLPACK_HOST, _DLPACK_EXTENSION = 1, 12
_registrations = []
_current = [0]
pinned = []


class Queue:
    """The device's queue of work. Work is really done at once; this only keeps the books."""

    def __init__(self):
        self.waits = 0
        self.length = 0
        self._doomed = False
        self._moving = threading.Event()
        self._moving.set()
        self._held_back = []
        self._stuck_groups = set()

    @property
    def is_hung(self):
        return not self._moving.is_set()

    def hang_at_next_collective(self):
        self._doomed = True

    def begin_collective(self, group):
        if self._doomed:
            self._stuck_groups.add(id(group))
            self._moving.clear()

    def wait(self, until=None):
        """Waiting for a point that has later work behind it leaves the device busy."""
        self.waits += until in (None, self.length)
        self._moving.wait()

    def when_reached(self, action):
        if self.is_hung:
            self._held_back.append(action)
        else:
            action()

    def abort(self, group):
        self._stuck_groups.discard(id(group))
        if self._stuck_groups:
            return
        self._doomed = False
        self._moving.set()
        while self._held_back:
            self._held_back.pop(0)()


queue = Queue()


class _DLTensorHead(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("kind", ctypes.c_int32), ("index", ctypes.c_int32))


def _alias(tensor, kind, index=0):
    """The same memory on another device, by way of editing its DLPack description."""
    capsule = torch._C._to_dlpack(tensor.detach())
    address_of = ctypes.pythonapi["PyCapsule_GetPointer"]
    address_of.restype, address_of.argtypes = ctypes.c_void_p, (ctypes.py_object, ctypes.c_char_p)
    head = _DLTensorHead.from_address(address_of(capsule, b"dltensor"))
    head.kind, head.index = kind, index
    return torch._C._from_dlpack(capsule)


def _host_view(tensor):
    if tensor.is_cpu:
        return tensor.detach()
    if tensor.numel() == 0:  # a kernel may resize it, which borrowed memory cannot be
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    return _alias(tensor, _DLPACK_HOST)


def _kernel(operator, *args, **kwargs):
    changes_only_shape = torch.Tag.inplace_view in operator.tags and "resize_" not in str(operator)
    if operator.is_view or changes_only_shape:
        return operator._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)
    leaves, layout = pytree.tree_flatten((args, kwargs))
    card_tensor_of, cards = {}, set()
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, torch.device):
            leaves[place] = torch.device("cpu")
            cards.add(_current[0] if leaf.index is None else leaf.index)
        elif isinstance(leaf, torch.Tensor) and not leaf.is_cpu:
            leaves[place] = _host_view(leaf)
            card_tensor_of[id(leaves[place])] = leaf
            cards.add(leaf.device.index)
        elif isinstance(leaf, torch.Tensor) and leaf.dim() > 0:
            raise RuntimeError(f"{operator} got tensors on both the card and the CPU")
    if len(cards) > 1:
        raise RuntimeError(f"{operator} got tensors on cards {sorted(cards)}")
    index = cards.pop() if cards else _current[0]
    if operator is torch.ops.aten._local_scalar_dense.default:
        queue.wait()
    else:
        queue.length += 1

    def back_to_card(result):
        target = card_tensor_of.get(id(result))
        if target is None:
            return _alias(result, _DLPACK_EXTENSION, index)
        if target.shape != result.shape:
            target.data = _alias(result, _DLPACK_EXTENSION, index)
        return target

    args, kwargs = pytree.tree_unflatten(leaves, layout)
    return pytree.tree_map_only(torch.Tensor, back_to_card, operator(*args, **kwargs))


def _copy(target, source, non_blocking=False):
    transfer = functools.partial(_host_view(target).copy_, _host_view(source))
    if target.is_cpu and non_blocking:
        queue.when_reached(transfer)
        return target
    if target.is_cpu or (source.is_cpu and not non_blocking):  # as on CUDA, in both directions
        queue.wait()
    transfer()
    return target


def _to_copy(source, *, dtype=None, device=None, non_blocking=False, **layout):
    """torch's own would ask the device for pinned memory."""
    target = torch.empty_like(source, dtype=dtype, device=device)
    return _copy(target, source, non_blocking)


class _Event:
    def __init__(self, enable_timing=False):
        self._position = self._time = None

    def record(self):
        self._position = queue.length
        queue.when_reached(lambda: setattr(self, "_time", time.perf_counter()))

    def query(self):
        return self._time is not None

    def elapsed_time(self, later):
        return (later._time - self._time) * 1000

    def synchronize(self):
        queue.wait(self._position)


class Options:
    def __init__(self):
        self.lazy_init, self._timeout = False, None

    def __copy__(self):
        twin = Options()
        vars(twin).update(vars(self))
        return twin


class FirstGroup(c10d_private.CountedGroup):
    """Moves card tensors over Gloo, and behaves as NCCL's class does up to torch 2.14.

    It connects on the card that it is bound to, at once, or else on that of its first tensor.

    Attributes:
        card: The index of the card that it has connected on, or None.
        error: What `get_error` names.
        ended_by: "abort" or "shutdown", whichever came first.
    """

    Options = Options
    supports_splitting = True

    def __init__(self, common, options):
        super().__init__(common.group_rank, common.group_size)
        self._gloo = dist.ProcessGroupGloo(common.store, self.rank(), self.size(), common.timeout)
        self.options = options or Options()
        self.options._timeout = common.timeout
        self.card, self.error, self.ended_by = None, "SUCCESS", None
        self._name = common.group_id

    @property
    def group_name(self):
        return self._name

    def getBackendName(self):
        return TRANSPORT

    def _get_backend(self, device):
        if device.type != NAME:
            raise RuntimeError(f"no backend for {device}")
        return self

    def eager_connect_single_device(self, device):
        self.bound_device_id, self.card = device, device.index

    def get_error(self):
        return types.SimpleNamespace(name=self.error)

    def set_timeout(self, timeout):
        self.options._timeout = timeout

    def shutdown(self):
        self.ended_by = self.ended_by or "shutdown"

    def abort(self):
        from distctx.health.recovery import release

        self.ended_by = self.ended_by or "abort"
        release.close_gloo(self._gloo)
        queue.abort(self)

    def _collective(self, name, *args):
        for tensor in filter(torch.is_tensor, pytree.tree_leaves(args)):
            dense = torch.ops.aten.is_non_overlapping_and_dense(tensor)
            if tensor.is_cpu or tensor.dtype == torch.int16 or not dense:
                raise TypeError(f"NCCL would refuse {tensor.type()} with strides {tensor.stride()}")
            if self.card is None:
                self.card = (self.bound_device_id or tensor.device).index
            if tensor.device.index != self.card:
                raise TypeError(f"a group on card {self.card} got a tensor on {tensor.device}")
        self.started += 1
        queue.begin_collective(self)
        if not queue.is_hung:
            on_host = pytree.tree_map_only(torch.Tensor, _host_view, args)
            getattr(self._gloo, name)(*on_host).wait()
        return c10d_private.finished_work(args[0])

    def allreduce(self, tensors, opts=None):
        return self._collective("allreduce", tensors, opts or dist.AllreduceOptions())

    def broadcast(self, tensors, opts):
        return self._collective("broadcast", tensors, opts)

    def allgather(self, outputs, inputs, opts=None):
        return self._collective("allgather", outputs, inputs)

    def gather(self, outputs, inputs, opts):
        return self._collective("gather", outputs, inputs, opts)

    def scatter(self, outputs, inputs, opts):
        return self._collective("scatter", outputs, inputs, opts)


class SecondGroup(FirstGroup):
    """Behaves as NCCL's class does from torch 2.15.

    Given no card, it takes that of LOCAL_RANK. It connects at once, unless its options say
    `lazy_init`. And its abort waits for the device, and so for every other group's stuck kernel.
    """

    def __init__(self, common, options):
        super().__init__(common, options)
        by_local_rank = int(os.environ.get("LOCAL_RANK", 0)) % torch.card.device_count()
        self.eager_connect_single_device(torch.device(NAME, by_local_rank))

    def eager_connect_single_device(self, device):
        self.bound_device_id = device
        self.card = None if self.options.lazy_init else device.index

    def abort(self):
        super().abort()
        queue.wait()


def _pin(tensor):
    pinned.append(1 << (tensor.nbytes - 1).bit_length())
    return tensor.clone()


def _operators_with_cpu_kernels():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        if not full_name.startswith("aten::") or full_name == "aten::copy_":
            continue
        if has_kernel(full_name, "CPU") and not has_kernel(full_name, "CompositeImplicitAutograd"):
            name, _, overload = full_name.removeprefix("aten::").partition(".")
            yield getattr(getattr(torch.ops.aten, name), overload or "default")


def _module_to(module, *args, plain=torch.nn.Module.to, **kwargs):
    """torch keeps a parameter's identity between the CPU and CUDA, but here must be told to."""
    torch.__future__.set_swap_module_params_on_conversion(
        any(parameter.is_cpu for parameter in module.parameters())
    )
    try:
        return plain(module, *args, **kwargs)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def install(count=1, uuid="one card", group_class=FirstGroup):
    """Give this process `count` cards, and process groups of `group_class`."""
    generator, current = torch.Generator(), _current
    functions = types.SimpleNamespace(
        Event=_Event,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: current[0],
        device_count=lambda: count,
        get_amp_supported_dtype=list,
        get_device_name=lambda device: NAME,
        get_device_properties=lambda index: types.SimpleNamespace(uuid=uuid),
        get_rng_state=lambda device: generator.get_state(),
        is_available=lambda: True,
        is_initialized=lambda: True,
        manual_seed_all=generator.manual_seed,
        set_device=lambda device: current.__setitem__(0, torch.device(device).index),
        set_rng_state=lambda state, device: generator.set_state(state),
        synchronize=lambda device=None: queue.wait(),
    )
    backend_registration._setup_privateuseone_for_python_backend(NAME, functions)
    any_operator, aten = (torch.library.Library(space, "IMPL") for space in ("_", "aten"))
    _registrations.extend([any_operator, aten])
    any_operator.fallback(_kernel, "PrivateUse1")
    aten.impl("copy_", _copy, "PrivateUse1")
    aten.impl("_to_copy", _to_copy, "PrivateUse1")
    for operator in _operators_with_cpu_kernels():  # or generic kernels would beat the fallback
        aten.impl(operator, functools.partial(_kernel, operator), "PrivateUse1")
    torch.nn.Module.to = _module_to
    torch.Tensor.pin_memory = _pin
    torch.cuda.nccl.version = lambda: (2, 0, 0)
    dist.distributed_c10d._get_split_source = lambda *group: None  # it takes no Python class
    dist.ProcessGroupNCCL2 = SecondGroup
    dist.Backend.register_backend(TRANSPORT, group_class, extended_api=True, devices=[NAME])
