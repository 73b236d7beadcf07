"""The kernels of the pretend GPU. Each checks its arguments as CUDA's does, and runs the CPU's."""

import contextlib
import functools
import hashlib
import struct
from typing import NamedTuple

import torch

from tests.gpu.pretend import memory
from tests.gpu.pretend.streams import current_stream, queue

aten = torch.ops.aten
_CPU_KEY = torch._C.DispatchKey.CPU
#: CUDA lets these take their indices from the CPU, by a copy that waits.
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index"}
_READS_RESULT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
#: These need only their argument's shape, and the first two queue nothing.
_LIKE = ("empty_like", "new_empty", "zeros_like", "ones_like", "new_zeros")


class Generator:
    """As CUDA's, it is a seed and an offset, and draws other numbers than the CPU's."""

    seed, offset = 0, 0

    def manual_seed(self, seed):
        self.seed, self.offset = seed % 2**64, 0

    def get_state(self, device=None):
        raw = struct.pack("Qq", self.seed, self.offset)
        return torch.tensor(list(raw), dtype=torch.uint8, device="cpu")

    def set_state(self, state, device=None):
        if not state.is_cpu:
            raise TypeError("RNG state must be a torch.ByteTensor")
        self.seed, self.offset = struct.unpack("Qq", bytes(state.tolist()))

    @contextlib.contextmanager
    def in_place_of_the_cpus(self):
        cpus, digest = torch.default_generator, hashlib.sha256(b"%d %d" % (self.seed, self.offset))
        kept = cpus.get_state()
        cpus.manual_seed(int.from_bytes(digest.digest()[:7], "big"))
        self.offset += 4
        try:
            yield
        finally:
            cpus.set_state(kept)


generator = Generator()


class _Schema(NamedTuple):
    name: str
    arguments: list
    written: set
    changes_only_shape: bool
    makes_the_host_wait: bool
    draws: bool


@functools.cache
def _schema_of(operator):
    name, tags = operator._schema.name.partition("::")[2], set(operator.tags)
    arguments = operator._schema.arguments
    return _Schema(
        name,
        [each.name for each in arguments],
        {each.name for each in arguments if each.alias_info and each.alias_info.is_write},
        operator.is_view
        or (torch.Tag.inplace_view in tags and name != "resize_")
        or name in ("set_", "is_set_to"),
        name == "equal" or (bool(tags & _READS_RESULT) and name not in _INDEXING),
        torch.Tag.nondeterministic_seeded in tags,
    )


class _Launch:
    """One call of a kernel: takes its arguments to the CPU, and its results back to the card."""

    def __init__(self, schema):
        self.schema, self.waits = schema, schema.makes_the_host_wait
        self.reads, self.writes, self.cards = [], [], set()
        #: By the `id` of each view on the CPU, the card's tensor and that view.
        self.views = {}

    def to_cpu(self, value, argument):
        if isinstance(value, (list, tuple)):
            return [self.to_cpu(each, argument) for each in value]
        if isinstance(value, torch.device):
            self.cards.add(queue.card if value.index is None else value.index)
            return torch.device("cpu")
        if isinstance(value, torch.Generator):
            raise RuntimeError("Expected a 'card' device type for generator but found 'cpu'")
        if not isinstance(value, torch.Tensor):
            return value
        is_indexing, is_written = self.schema.name in _INDEXING, argument in self.schema.written
        if is_indexing and argument == "indices":
            self.waits |= value.is_cpu or value.dtype == torch.bool
        elif value.is_cpu and (value.dim() or is_written or (is_indexing and argument == "self")):
            raise RuntimeError(f"{self.schema.name} got tensors on both the card and the CPU")
        if value.is_cpu:
            return value
        self.cards.add(value.device.index)
        if self.schema.name not in _LIKE:
            (self.writes if is_written else self.reads).append(value)
        view = memory.host_view(value)
        self.views[id(view)] = (value, view)
        return view

    def card(self):
        if len(self.cards) > 1:
            raise RuntimeError(f"{self.schema.name} got tensors on cards {sorted(self.cards)}")
        return next(iter(self.cards), queue.card)

    def to_card(self, result):
        if isinstance(result, (list, tuple)):
            return type(result)(map(self.to_card, result))
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) in self.views:
            return self.views[id(result)][0]
        if "empty" in self.schema.name:
            return memory.onto_card(memory.spoil(result), self.card())
        self.writes.append(memory.onto_card(result, self.card()))
        return self.writes[-1]


def kernel(operator, *args, **kwargs):
    schema = _schema_of(operator)
    with torch._C.DisableTorchFunction():
        if schema.changes_only_shape:
            return operator._op_dk(_CPU_KEY, *args, **kwargs)
        if schema.name == "resize_":
            return _resize(*args)
        launch = _Launch(schema)
        args = list(map(launch.to_cpu, args, schema.arguments))
        kwargs = {argument: launch.to_cpu(value, argument) for argument, value in kwargs.items()}
        card = launch.card()
        is_copy = schema.name == "_foreach_copy_"
        kind = write_kind(*args[:2]) if is_copy else memory.WRITES
        with generator.in_place_of_the_cpus() if schema.draws else contextlib.nullcontext():
            result = operator(*args, **kwargs)
        for tensor, view in launch.views.values():
            if tensor.shape != view.shape:  # an `out=` that the kernel has sized
                sized = memory.onto_card(view.clone(), card)
                place = (sized.untyped_storage(), 0, sized.shape, sized.stride())
                aten.set_.source_Storage_storage_offset._op_dk(_CPU_KEY, tensor, *place)
        result = launch.to_card(result)
        if any(tensor.numel() for tensor in (*launch.reads, *launch.writes)):
            memory.enqueue(schema.name, launch.reads, launch.writes, write_kind=kind)
        if launch.waits:
            current_stream().synchronize()
        return result


def write_kind(targets, sources):
    """Whether copying these CPU tensors would change any value."""
    pairs = zip(targets, sources, strict=True)
    are_same = all(torch.equal(into, each.to(into.dtype).expand_as(into)) for into, each in pairs)
    return memory.WRITES_THE_SAME if are_same else memory.WRITES


def _resize(tensor, shape):
    needed = (tensor.storage_offset() + torch.Size(shape).numel()) * tensor.element_size()
    if needed > tensor.untyped_storage().nbytes():
        memory.resize_storage(tensor.untyped_storage(), needed)
    return aten.resize_.default._op_dk(_CPU_KEY, tensor, shape)


def foreach_kernel(operator, *args, **kwargs):
    """One kernel where CUDA has its fast path, and else one for each tensor, as there."""
    lists = [each for each in args if isinstance(each, list) and torch.is_tensor(each[0])]
    may_cast = _schema_of(operator).name == "_foreach_copy_"
    with torch._C.DisableTorchFunction():
        numbers = [each for each in args if torch.is_tensor(each) and not each.is_cpu]
        is_fast = _have_fast_path(lists, may_cast)
        is_fast &= all(number.dtype == lists[0][0].dtype for number in numbers)
    if is_fast:
        return kernel(operator, *args, **kwargs)
    return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def _have_fast_path(lists, may_cast):
    tensors = [tensor for each in lists for tensor in each]
    if any(each.is_cpu or not aten.is_non_overlapping_and_dense(each) for each in tensors):
        return False
    same_dtype = lists if may_cast else [tensors]
    same_shape = zip(*lists, strict=True)
    return all(len({tensor.dtype for tensor in each}) == 1 for each in same_dtype) and all(
        len({tensor.shape for tensor in each}) == 1 for each in same_shape
    )


def _can_share_data(own, other):
    """Lets `p.data = p.data.to(card)` keep the parameter, as between the CPU and CUDA."""
    with torch._C.DisableTorchFunction():
        keys = [torch._C._dispatch_keys(tensor) for tensor in (own, other)]
        are_subclasses = {each.has(torch._C.DispatchKey.Python) for each in keys}
        return len(are_subclasses) == 1 and not (own.is_meta or other.is_meta)


def register(any_operator, library):
    any_operator.fallback(kernel, "PrivateUse1")
    # These get a kernel by name, as torch's generic ones would otherwise beat the fallback.
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, overloaded = full_name.partition("::")
        name, _, overload = overloaded.partition(".")
        if space != "aten" or name == "copy_" or has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        if name.startswith("_foreach_") and not overload.endswith("out"):
            chosen = foreach_kernel
        elif has_kernel(full_name, "CPU") or overloaded in ("convolution", "convolution_backward"):
            chosen = kernel
        else:
            continue
        operator = getattr(getattr(aten, name), overload or "default")
        library.impl(operator, functools.partial(chosen, operator), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", _can_share_data, key)
