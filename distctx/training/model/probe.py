"""Trying a copy of an optimizer on made-up parameters, to learn whether a backend can use it.

ZeRO gives an optimizer flat slices of parameters. An optimizer that looks at rows, norms or blocks
of elements, as Adafactor, Muon and 8-bit Adam do, then silently computes a different update. FSDP
gives it DTensors, which an optimizer with its own kernels may not accept. The optimizer's name
tells neither, so it is tested.
"""

from __future__ import annotations

import collections
import copy
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from distctx._adapters import dispatch, dtensors
from distctx._internal import frames, random_state
from distctx.training.model.replacement import move_state

_SMALL = (4, 6, 2, 2, 2)
_MOST_ELEMENTS = 2**18
_STEPS = 4
_KNOWN = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
#: An optimizer, the index of one of its parameter groups, and a parameter in that group.
Place = tuple[Optimizer, int, torch.Tensor]


def is_elementwise(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether a slice of a parameter gets the same update alone as within the full parameter.

    The test runs on `device`, where the model is going, because a capturable optimizer runs nowhere
    else. Some optimizers treat only large tensors specially, so a large shape is tested too.
    """
    for place in _places(optimizer):
        largest = place[2]
        shapes = [_SMALL[: largest.dim()], *[_shrunk(largest.shape)] * (largest.numel() > 1000)]
        if not all(_slice_moves_alike(place, _values(shape, device)) for shape in shapes):
            return False
    return True


def error_with_dtensors(optimizer: Optimizer, device: torch.device) -> Exception | None:
    """The error that the optimizer raises for DTensors but not for plain tensors. Collective."""
    for place in () if type(optimizer) in _KNOWN else _places(optimizer):
        like: Any = place[2]
        if dtensors.is_dtensor(like):
            mesh = like.device_mesh
            plain = _values([2 * mesh.size()] * min(like.dim(), 2) + [2] * (like.dim() - 2), device)
            sharded = [dtensors.distributed(each, mesh, like.placements) for each in plain[:2]]
            if (error := _error_of(place, sharded)) and not _error_of(place, list(plain[:2])):
                return error
    return None


def _places(optimizer: Optimizer) -> Iterator[Place]:
    """For each parameter group, its largest trainable parameter of each number of dimensions."""
    for index, group in enumerate(optimizer.param_groups):
        trained = sorted((p for p in group["params"] if p.requires_grad), key=torch.Tensor.numel)
        yield from ((optimizer, index, p) for p in {p.dim(): p for p in trained}.values())


def _shrunk(shape: Sequence[int]) -> list[int]:
    """A similar shape that is quick to test. Its sizes stay multiples of any usual block size."""
    sizes = list(shape)
    while math.prod(sizes) > _MOST_ELEMENTS:
        size = max(sizes)
        sizes[sizes.index(size)] = -(-size // 512) * 256 if size > 256 else size // 2
    return sizes


def _values(shape: Sequence[int], device: torch.device) -> torch.Tensor:
    """A parameter's values, and then its gradient at each step."""
    generator = torch.Generator().manual_seed(0)
    return torch.randn(_STEPS + 1, *shape, generator=generator, device="cpu").to(device)


def _slice_moves_alike(place: Place, values: torch.Tensor) -> bool:
    size = values[0].numel()
    own = slice(size // 3, size // 3 + max(size // 2 - 1, 1))
    try:
        whole, settings = _try(place, list(values))
    except Exception as error:
        frames.warn(
            f"{type(place[0]).__name__} could not be tried on a tensor ({error!r:.100}). "
            "ZeRO gives it flat slices of parameters, which is right only if it is elementwise."
        )
        return True
    try:
        part, part_settings = _try(place, list(values.view(len(values), -1)[:, own]))
    except Exception:
        return False
    same_values = torch.allclose(whole.flatten()[own], part, rtol=1e-4, atol=1e-6, equal_nan=True)
    return same_values and settings == part_settings


def _error_of(place: Place, values: Sequence[torch.Tensor]) -> Exception | None:
    try:
        _try(place, values)
    except Exception as error:
        return error
    return None


def _try(place: Place, values: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list[float]]:
    """Step a copy of the optimizer on the result of `_values`.

    Returns:
        The updated parameter, and the float settings of its group, which a step may change.
    """
    probe = nn.Parameter(values[0].clone())
    twin = _copy_for(*place, probe)
    (group,) = twin.param_groups
    if group.get("lr") is not None:
        group["lr"] = group["lr"] * 0 + 0.01  # a warm-up begins at 0, and it may be a tensor
    getattr(twin, "train", bool)()  # a schedule-free optimizer steps only in that mode
    with (
        warnings.catch_warnings(),
        random_state.preserved(),
        torch.compiler.set_stance("force_eager"),
        dispatch.intercepting(_without_noise),
    ):
        warnings.simplefilter("ignore")
        for gradient in values[1:]:
            probe.grad = gradient.clone()
            twin.step()
    return probe.detach(), [each for each in group.values() if type(each) is float]


def _without_noise(operator: Any, args: Any, kwargs: Any) -> Any:
    """Replace every random tensor with a constant, so that two runs can be compared."""
    result = operator(*args, **kwargs)
    if torch.Tag.nondeterministic_seeded in operator.tags and isinstance(result, torch.Tensor):
        result.fill_(0.5 if result.is_floating_point() else 0)
    return result


def _copy_for(
    optimizer: Optimizer, index: int, parameter: torch.Tensor, probe: nn.Parameter
) -> Optimizer:
    """A copy of the optimizer with just one group, in which `probe` stands for `parameter`."""
    state: dict[Any, Any] = collections.defaultdict(dict)
    for key, value in optimizer.state.get(parameter, {}).items():  # Adagrad has some from the start
        has_each = torch.is_tensor(value) and value.shape == parameter.shape and key != "step"
        state[probe][key] = torch.full_like(probe.data, 0.1) if has_each else copy.deepcopy(value)
    settings = {k: v for k, v in optimizer.param_groups[index].items() if k != "params"}
    groups = [{**copy.deepcopy(settings), "params": [probe]}]
    # Whatever else refers to these, such as an optimizer inside this one, gets the copies too.
    memo = {id(optimizer.state): state, id(optimizer.param_groups): groups}
    memo.update({id(p): probe for group in optimizer.param_groups for p in group["params"]})
    twin = copy.deepcopy(optimizer, memo)
    for name, value in vars(optimizer).items():  # `Optimizer.__getstate__` leaves most of these out
        if name not in vars(twin) and not hasattr(type(optimizer), name):
            setattr(twin, name, copy.deepcopy(value, memo))
    move_state([twin])
    return twin
