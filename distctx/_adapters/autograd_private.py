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
    )


def backward_id() -> int:
    """Return a number that identifies the running backward pass, or -1 if none is running."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` once the running backward pass has computed every gradient.

    Callbacks run in the order in which they were queued.
    """
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def after_outermost_backward(callback: Callable[[], None]) -> None:
    """Like `after_backward`, but also wait for any backward pass that encloses the running one.

    Reentrant activation checkpointing and gradient caches run a backward pass inside a node of
    another. When such an inner pass ends, that node is still the current one. The callback is then
    handed to hooks that the outer pass will run: on that node, and on the nodes that come next.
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
    """Return whether the running backward pass is a stage's last, or None outside a pipeline.

    torch tells this only to a stage that is wrapped in DDP or FSDP, so it is read from the stack of
    `thread`. If torch renames these functions, the gradients of every backward pass are averaged,
    which is slower but still correct.
    """
    stack = frames.stack_of(thread) if "torch.distributed.pipelining" in sys.modules else ()
    passes = (frame for frame in stack if frame.f_code.co_name == "backward_maybe_with_nosync")
    return next((frames.locals_of(frame).get("last_backward") for frame in passes), None)


def accumulates_into(parameters: Iterable[torch.Tensor]) -> bool:
    """Return whether the running backward pass will set the `grad` of any of `parameters`."""
    with contextlib.suppress(RuntimeError), torch.enable_grad():  # raised under autograd.grad
        nodes = (
            torch.autograd.graph.get_gradient_edge(p).node for p in parameters if p.requires_grad
        )
        return any(map(torch._C._will_engine_execute_node, nodes))
    return False


def detached_as(tensor: torch.Tensor, kind: type[torch.Tensor]) -> torch.Tensor:
    """Like `as_subclass`, but the result is no view, whose base would expose the plain tensor."""
    alias = tensor.detach()
    alias.__class__ = kind
    return alias


def leave_unscaling_to_the_scaler(optimizer: Any, patches: Patches) -> None:
    """Have a `GradScaler` unscale the gradients before `step`, even for a fused optimizer.

    A fused optimizer would unscale inside its kernel, by which time the engine would have clipped
    gradients that were still scaled.
    """
    if vars(optimizer).get("_step_supports_amp_scaling"):
        patches.remove_attribute(optimizer, "_step_supports_amp_scaling")


def tensor_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    """Return the hooks that were added with `Tensor.register_hook`."""
    return list((tensor._backward_hooks or {}).values())


def version(tensor: torch.Tensor) -> int:
    """Return the tensor's version counter, which every in-place change increases."""
    return tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor of which `tensor` is a view, or `tensor` itself if it is no view."""
    return tensor if tensor._base is None else tensor._base


def _by_kind(*lists: list[torch.Tensor]) -> Iterable[list[int]]:
    """Group the indices of parallel lists of tensors by the tensors' devices and dtypes.

    A foreach operator runs as one kernel only within such a group. Otherwise it launches one kernel
    for each tensor.
    """
    kinds: dict[Any, list[int]] = {}
    columns = ([(tensor.device, tensor.dtype) for tensor in each] for each in lists)
    for index, kind in enumerate(zip(*columns, strict=True)):
        kinds.setdefault(kind, []).append(index)
    return kinds.values()


def norms(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Return the 2-norm of each tensor, stacked on the GPU unless all of them are on the CPU."""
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
    """Multiply each tensor in place by `factor`, which is on their device or on the CPU."""
    for indices in _by_kind(tensors):
        alike = [tensors[index] for index in indices]
        # A single kernel needs the factor in the tensors' dtype, but a small factor would underflow
        # in float16.
        dtype = factor.dtype if alike[0].dtype == torch.float16 else alike[0].dtype
        torch._foreach_mul_(alike, factor.to(alike[0].device, dtype, non_blocking=True))


def copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    """Copy each source into its target, in as few kernels as the device can."""
    for indices in _by_kind(targets, sources):
        torch._foreach_copy_([targets[i] for i in indices], [sources[i] for i in indices])


def without_subclass_dispatch() -> contextlib.AbstractContextManager[Any]:
    """Return a context manager inside which tensor subclasses behave as plain tensors."""
    return cast("contextlib.AbstractContextManager[Any]", torch._C.DisableTorchFunctionSubclass())


def post_accumulate_hooks(tensor: torch.Tensor) -> Any:
    """Return the dict of hooks from `register_post_accumulate_grad_hook`, or None."""
    return tensor._post_accumulate_grad_hooks
