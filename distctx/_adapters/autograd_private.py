"""The private names of torch's tensors and of its backward pass."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch

from distctx._adapters.versions import require
from distctx._internal import frames
from distctx._internal.patches import Patches


@functools.cache
def check() -> None:
    """Refuse a torch that lacks what this module needs."""
    require(
        "torch:Tensor._backward_hooks",
        "torch:Tensor._base",
        "torch:Tensor._post_accumulate_grad_hooks",
        "torch:Tensor._version",
        "torch:_foreach_copy_",
        "torch:_foreach_mul_",
        "torch:_foreach_norm",
        "torch._C:DisableTorchFunctionSubclass",
        "torch._C:_current_autograd_node",
        "torch._C:_current_graph_task_id",
        "torch._C:_will_engine_execute_node",
        "torch.autograd:Variable._execution_engine.queue_callback",
        "torch.utils._python_dispatch:TorchDispatchMode",
    )


def backward_id() -> int:
    """A number that tells the running backward pass from any other. Outside of one it is -1."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Callbacks run in the order queued, once the running backward pass has computed everything."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def after_outermost_backward(callback: Callable[[], None]) -> None:
    """As `after_backward`, but wait for the end of any pass that the running one is inside of.

    Reentrant activation checkpointing and gradient caches make a backward pass within a node of
    another. At the end of such an inner pass that node is still current, so the callback is handed
    to hooks that the outer pass will run: the node's own, and those of the nodes that come next.
    """

    def at_the_end() -> None:
        outer = torch._C._current_autograd_node()
        if outer is None:
            callback()
            return

        def queue_again(*gradients: Any) -> None:
            while handles:
                handles.pop().remove()
            after_backward(at_the_end)

        following = (node for node, _ in outer.next_functions if node is not None)
        handles = [node.register_prehook(queue_again) for node in following]
        handles.append(outer.register_hook(queue_again))

    after_backward(at_the_end)


def is_last_pass_of_schedule(thread: int) -> bool | None:
    """Whether a pipeline schedule's running backward pass is a stage's last. None outside of one.

    torch tells that only to a stage that is DDP or FSDP, so it is read from the stack of `thread`.
    Should these names change, every pass is averaged, which is slower and as right.
    """
    stack = frames.stack_of(thread) if "torch.distributed.pipelining" in sys.modules else ()
    passes = (frame for frame in stack if frame.f_code.co_name == "backward_maybe_with_nosync")
    return next((frames.locals_of(frame).get("last_backward") for frame in passes), None)


def accumulates_into(parameters: Iterable[torch.Tensor]) -> bool:
    """Whether the running backward pass will set the `grad` of any of these."""
    with contextlib.suppress(RuntimeError), torch.enable_grad():  # raised under autograd.grad
        nodes = (
            torch.autograd.graph.get_gradient_edge(p).node for p in parameters if p.requires_grad
        )
        return any(map(torch._C._will_engine_execute_node, nodes))
    return False


def as_subclass_of_its_own(tensor: torch.Tensor, kind: type[torch.Tensor]) -> torch.Tensor:
    """As `as_subclass`, whose result is a view, and so gives away the plain tensor as its base."""
    alias = tensor.detach()
    alias.__class__ = kind
    return alias


def leave_unscaling_to_the_scaler(optimizer: Any, patches: Patches) -> None:
    """Have a `GradScaler` unscale the gradients before `step`, also for a fused optimizer.

    That would do it within its kernel, and the engine would have clipped scaled gradients by then.
    """
    if vars(optimizer).get("_step_supports_amp_scaling"):
        patches.remove_attribute(optimizer, "_step_supports_amp_scaling")


def tensor_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """What `Tensor.register_hook` was given."""
    return list((tensor._backward_hooks or {}).values())


def version(tensor: torch.Tensor) -> int:
    """A count of the in-place changes to `tensor`."""
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor of which `tensor` is a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def _by_kind(*lists: list[torch.Tensor]) -> Iterable[list[int]]:
    """The indices at which the tensors of these lists have the same devices and dtypes.

    A foreach operator is one kernel only for such tensors, and else one for each tensor.
    """
    kinds: dict[Any, list[int]] = {}
    columns = ([(tensor.device, tensor.dtype) for tensor in each] for each in lists)
    for index, kind in enumerate(zip(*columns, strict=True)):
        kinds.setdefault(kind, []).append(index)
    return kinds.values()


def norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    """The 2-norm of each. If some are offloaded to the CPU, the result is where the others are."""
    tensors = [each.coalesce().values() if each.is_sparse else each for each in tensors]
    kinds = list(_by_kind(tensors))
    parts = [torch.stack(torch._foreach_norm([tensors[i] for i in each])) for each in kinds]
    if len(parts) == 1:
        return parts[0]
    device = min(parts, key=lambda part: part.is_cpu).device
    joined = torch.cat([part.to(device, non_blocking=True) for part in parts])
    places = torch.tensor([index for each in kinds for index in each], device="cpu").argsort()
    return joined[places.to(device, non_blocking=True)]


def scale_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    """Multiply each in place by `factor`, which is on their device or on the CPU."""
    for indices in _by_kind(tensors):
        alike = [tensors[index] for index in indices]
        # One kernel needs the factor in their dtype, but float16 has no room for a small one.
        dtype = factor.dtype if alike[0].dtype == torch.float16 else alike[0].dtype
        torch._foreach_mul_(alike, factor.to(alike[0].device, dtype, non_blocking=True))


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy each source into its target, in as few kernels as the device can."""
    for indices in _by_kind(targets, sources):
        torch._foreach_copy_([targets[i] for i in indices], [sources[i] for i in indices])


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


def post_accumulate_hooks(tensor: torch.Tensor) -> Any:
    """The table that the handles of `register_post_accumulate_grad_hook` refer to."""
    return tensor._post_accumulate_grad_hooks
