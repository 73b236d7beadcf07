"""Process groups that take what NCCL takes and order their work as it does, and send by Gloo."""

import os
import types

import torch
import torch.distributed as dist

from distctx._adapters import c10d_private
from distctx.health.recovery import ending
from tests.gpu.pretend import memory, streams
from tests.gpu.pretend.streams import NAME, queue

TRANSPORT = "cardnccl"


class Options:
    def __init__(self):
        self.lazy_init, self._timeout = False, None

    def __copy__(self):
        twin = Options()
        vars(twin).update(vars(self))
        return twin


class _Work(dist.Work):
    """Its `wait` makes the current stream wait, and not the host."""

    def __init__(self, event, result):
        super().__init__()
        self.event, self._result = event, result

    def wait(self, timeout=None):
        self.event.wait()
        return True

    def is_completed(self):
        return self.event.query()

    def get_future(self):
        self.wait()
        future = torch.futures.Future()
        future.set_result(self._result)
        return future


class FirstGroup(c10d_private.CountedGroup):
    """Behaves as NCCL's class does up to torch 2.14.

    It connects on the card that it is bound to, at once, or else on that of its first tensor. It
    refuses CPU tensors, tensors with gaps, int16, and another card's tensors.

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
        self._name, self._stream = common.group_id, streams.Stream()
        self._sending = []

    @property
    def group_name(self):
        return self._name

    @property
    def _device_types(self):
        return [torch.device(NAME)]

    def getGroupName(self):
        return self._name

    def getBackendName(self):
        return TRANSPORT

    def _get_backend(self, device):
        if device.type != NAME:
            raise RuntimeError(f"No backend type associated with device type {device.type}")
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
        self.ended_by = self.ended_by or "abort"
        ending.close_gloo(self._gloo)
        queue.abort(self)

    # What all collectives share

    def _check(self, tensor):
        is_dense = torch.ops.aten.is_non_overlapping_and_dense(tensor)
        if tensor.is_cpu or tensor.dtype == torch.int16 or not is_dense:
            raise TypeError(f"NCCL would refuse {tensor.type()} with strides {tensor.stride()}")
        if self.card is None:
            self.card = (self.bound_device_id or tensor.device).index
        if tensor.device.index != self.card:
            raise TypeError(f"a group on card {self.card} got a tensor on {tensor.device}")

    def _collective(self, reads, writes, opts, send):
        """Queue `send(reads, writes)`: an `async_op` on the group's stream, else on the current."""
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for tensor in (*reads, *writes):
                self._check(tensor)
            self.started += 1
            stream = streams.current_stream()
            if getattr(opts, "asyncOp", True):
                self._stream.wait_stream(stream)
                stream = self._stream
                for tensor in (*reads, *writes):  # torch keeps them alive until it has ended
                    memory.record_stream(tensor, stream)
            memory.enqueue("collective", reads, writes, stream)
            queue.begin_collective(self)
            if not queue.is_hung:
                send(list(map(memory.host_view, reads)), list(map(memory.host_view, writes)))
            return _Work(stream.record_event(), list(writes))

    def _reduced(self, values, opts):
        """Gloo has no average."""
        op = opts.reduceOp if opts else dist.ReduceOp.SUM
        is_mean, total = op == dist.ReduceOp.AVG, values.contiguous().clone()
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.SUM if is_mean else op
        self._gloo.allreduce([total], options).wait()
        return total / self.size() if is_mean else total

    def _gathered(self, values):
        """As bytes, since Gloo takes fewer dtypes."""
        own = values.contiguous().view(-1).view(torch.uint8) if values.numel() else values
        parts = [torch.empty_like(own) for _ in range(self.size())]
        self._gloo.allgather([parts], [own]).wait()
        return [part.view(values.dtype).view(values.shape) for part in parts]

    # The collectives

    def allreduce(self, tensors, opts=None):
        def send(reads, writes):
            for tensor in writes:
                tensor.copy_(self._reduced(tensor, opts))

        return self._collective([], tensors, opts, send)

    def broadcast(self, tensors, opts):
        def send(reads, writes):
            self._gloo.broadcast(reads or writes, opts).wait()

        sides = (tensors, []) if opts.rootRank == self.rank() else ([], tensors)
        return self._collective(*sides, opts, send)

    def allgather(self, outputs, inputs, opts=None):
        def send(reads, writes):
            for target, part in zip(writes, self._gathered(reads[0]), strict=False):
                target.copy_(part.view(target.shape))

        return self._collective(inputs, outputs[0] if outputs else [], opts, send)

    def scatter(self, outputs, inputs, opts):
        def send(reads, writes):
            self._gloo.scatter(writes, [reads] if reads else [], opts).wait()

        return self._collective(inputs[0] if inputs else [], outputs, opts, send)

    def all_gather_single_coalesced(self, outputs, inputs, opts=None):
        def send(reads, writes):
            for target, own in zip(writes, reads, strict=True):
                if target.dtype != own.dtype:
                    raise TypeError("output tensor must have the same type as input tensor")
                target.copy_(torch.stack(self._gathered(own)).view(target.shape))

        return self._collective(inputs, outputs, opts, send)

    def reduce_scatter_single_coalesced(self, outputs, inputs, opts=None):
        def send(reads, writes):
            for target, own in zip(writes, reads, strict=True):
                total = self._reduced(own, opts).view(self.size(), target.numel())
                target.copy_(total[self.rank()].view(target.shape))

        return self._collective(inputs, outputs, opts, send)

    def all_gather_single(self, output, own, opts=None):
        return self.all_gather_single_coalesced([output], [own], opts)

    def reduce_scatter_single(self, output, own, opts=None):
        return self.reduce_scatter_single_coalesced([output], [own], opts)

    def all_to_all_single(self, output, own, output_sizes, input_sizes, opts=None):
        def send(reads, writes):
            self._gloo.alltoall_base(writes[0], reads[0], output_sizes, input_sizes).wait()

        return self._collective([own], [output], opts, send)

    def send(self, tensors, peer, tag):
        """Gloo's send ends only when its peer receives, so it is kept, and not waited for."""

        def send(reads, writes):
            self._sending.append(self._gloo.send([reads[0].clone()], peer, tag))

        return self._collective(tensors, [], None, send)

    def recv(self, tensors, peer, tag):
        def send(reads, writes):
            self._gloo.recv(writes, peer, tag).wait()

        return self._collective([], tensors, None, send)

    def barrier(self, opts=None):
        work = self._collective([], [], opts, lambda reads, writes: self._gloo.barrier().wait())
        queue.wait_for(work.event.clock)
        return work

    # A rank that gets no result takes part in the same way.
    allreduce_coalesced = reduce = allreduce
    gather = allgather
    # Their names in other releases of torch.
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single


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
        streams.synchronize()
