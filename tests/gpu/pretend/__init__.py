"""A pretend GPU, so that the code for devices runs where there is none.

`install()` makes "card" the accelerator of the calling process, for good. A card tensor is host
memory under another device label, and every operator is the CPU's and runs at once. The rest is
bookkeeping, which says what a real GPU would have done with the same calls.

| Module | What it has of a GPU |
| --- | --- |
| `streams` | streams and events, a count of the host's waits, and collectives that never end |
| `memory` | a limit on memory, and the search for races between streams |
| `operators` | kernels that refuse mixed devices, a count of them, and a random generator |
| `copies` | pinned memory, and copies that arrive only once the host has waited for them |
| `autocast` | CUDA's autocast rules |
| `nccl` | process groups that behave as each of torch's two NCCL classes does |
| `zero` | DeepSpeed's accelerator, and its Adam kernels |

Backward passes run on a thread of the device's own, and only on the first card. There is no
Inductor, so compile with `backend="aot_eager"`.
"""

import functools
import inspect
import os
import types

import torch
import torch.cuda.nccl
import torch.distributed as dist
from torch.utils import backend_registration

from tests.gpu.pretend import autocast, copies, nccl, operators, streams
from tests.gpu.pretend.memory import allocator
from tests.gpu.pretend.nccl import FirstGroup, Options, SecondGroup
from tests.gpu.pretend.streams import NAME, queue

__all__ = ["FirstGroup", "Options", "SecondGroup", "allocator", "queue"]

TRANSPORT = nccl.TRANSPORT
AVAILABLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend") and hasattr(
    torch.UntypedStorage, "_swap_data_ptr_"
)
_hardware = types.SimpleNamespace(count=0, uuid="", group_class=None)
#: torch takes a library's kernels away when it is collected.
_libraries = []


def install(count=1, uuid="one card", group_class=FirstGroup):
    """Give this process `count` cards, and process groups of `group_class`.

    A further call changes only those, so a fork of a process that has the card can choose its own.
    """
    vars(_hardware).update(count=count, uuid=uuid, group_class=group_class)
    if _libraries:
        return
    backend_registration._setup_privateuseone_for_python_backend(NAME, _device_module())
    any_operator, aten = (torch.library.Library(space, "IMPL") for space in ("_", "aten"))
    _libraries.extend([any_operator, aten])
    operators.register(any_operator, aten)
    copies.register(aten)
    autocast.register(any_operator, aten)
    torch.accelerator.current_stream = streams.current_stream
    torch.accelerator.synchronize = streams.synchronize
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # transformers has none for this device

    _hide_from_the_compiler()

    dist.Backend.backend_capability["gloo"].append(NAME)  # as it has CUDA
    torch.cuda.nccl.version = lambda: (2, 27, 0)
    # These two take no process group that is written in Python.
    dist.distributed_c10d._get_split_source = _do_nothing
    dist.distributed_c10d._maybe_attach_flight_recorder = _do_nothing
    dist.ProcessGroupNCCL2 = SecondGroup
    dist.Backend.register_backend(TRANSPORT, _new_group, extended_api=True, devices=[NAME])


def _hide_from_the_compiler():
    """A real device's kernels and collectives are C++, of which Dynamo sees no frames."""
    frames = torch._C._dynamo.eval_frame
    with_callees = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for owner in (autocast, copies, operators, streams, nccl.FirstGroup):
        for function in filter(inspect.isfunction, vars(owner).values()):
            frames.set_code_exec_strategy(function.__code__, with_callees)


def _new_group(common, options):
    return _hardware.group_class(common, options)


def _do_nothing(*args, **kwargs):
    pass


def _answer(value):
    return lambda *args, **kwargs: value


def _properties(device=None):
    return types.SimpleNamespace(uuid=_hardware.uuid, name=NAME, total_memory=allocator.capacity)


def _set_device(device):
    queue.card = device if isinstance(device, int) else torch.device(device).index


def _device_module():
    """What `torch.cuda` is to CUDA."""
    module, generator = types.ModuleType(f"torch.{NAME}"), operators.generator
    vars(module).update(
        _is_in_bad_fork=_answer(False),
        is_available=_answer(True),
        is_initialized=_answer(True),
        device_count=lambda: _hardware.count,
        current_device=lambda: queue.card,
        set_device=_set_device,
        device=lambda device: streams.use_stream(None),
        get_device_name=_answer(NAME),
        get_device_capability=_answer((9, 0)),
        get_device_properties=_properties,
        is_bf16_supported=_answer(True),
        get_amp_supported_dtype=_answer([torch.float16, torch.bfloat16]),
        nccl=torch.cuda.nccl,
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.use_stream,
        set_stream=streams.set_stream,
        current_stream=streams.current_stream,
        default_stream=_answer(streams.default_stream),
        is_current_stream_capturing=_answer(False),
        synchronize=streams.synchronize,
        manual_seed=generator.manual_seed,
        manual_seed_all=generator.manual_seed,
        initial_seed=lambda: generator.seed,
        get_rng_state=generator.get_state,
        set_rng_state=generator.set_state,
        empty_cache=_do_nothing,
        memory_stats=lambda device=None: {},
        mem_get_info=lambda device=None: (allocator.capacity - allocator.used, allocator.capacity),
        reset_peak_memory_stats=allocator.reset_peak,
    )
    for kind in ("allocated", "reserved"):
        vars(module)[f"memory_{kind}"] = functools.partial(_read_allocator, "used")
        vars(module)[f"max_memory_{kind}"] = functools.partial(_read_allocator, "peak")
    return module


def _read_allocator(figure, device=None):
    return getattr(allocator, figure)
