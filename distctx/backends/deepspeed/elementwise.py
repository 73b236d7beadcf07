"""Finding out whether an optimizer treats each element of a parameter by itself.

ZeRO gives an optimizer flat slices of parameters. One that looks at rows, norms or whole matrices,
as Adafactor, LAMB and Muon do, then trains something else without a word. Its name cannot tell, so
a copy of it takes a few steps on a small tensor, and another on a flat slice of that tensor.
"""

from __future__ import annotations

import collections
import copy
import math
import warnings
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from distctx._internal import frames, random_state
from distctx.training.model.casting import move_state

_SHAPE = (4, 6, 2, 2, 2)
_STEPS = 4


def is_elementwise(optimizer: Optimizer, device: torch.device) -> bool:
    """False if a slice of a parameter moves otherwise by itself than as part of the whole.

    It is tried on `device`, where the model is going, as a capturable optimizer runs nowhere else.
    """
    if type(optimizer).__module__.startswith("deepspeed."):  # their state is outside Python
        from deepspeed.runtime.zero.utils import is_zero_supported_optimizer

        return bool(is_zero_supported_optimizer(optimizer))
    for index, group in enumerate(optimizer.param_groups):
        by_dimensions = {p.dim(): p for p in group["params"] if p.requires_grad}
        for dimensions, parameter in by_dimensions.items():
            shape = _SHAPE[:dimensions] if dimensions else ()
            if not _slice_moves_alike(optimizer, index, parameter, shape, device):
                return False
    return True


def _slice_moves_alike(
    optimizer: Optimizer,
    index: int,
    parameter: torch.Tensor,
    shape: tuple[int, ...],
    device: torch.device,
) -> bool:
    size = math.prod(shape)
    length = max(size // 2 - 1, 1)
    # The first row is the parameter, and the others are its gradients.
    values = torch.randn(_STEPS + 1, size, generator=torch.Generator().manual_seed(0), device="cpu")
    values = values.to(device)
    with random_state.preserved():
        draws = random_state.fingerprint()
        try:
            whole, settings = _try(optimizer, index, parameter, values.view(-1, *shape))
        except Exception as error:
            frames.warn(
                f"{type(optimizer).__name__} could not be tried on a tensor ({error!r:.100}). "
                "ZeRO gives it flat slices of parameters, which is right only if it is elementwise."
            )
            return True
        if random_state.fingerprint() != draws:  # it adds noise, so no two runs are alike
            return True
        try:
            part, part_settings = _try(optimizer, index, parameter, values[:, :length])
        except Exception:
            return False
    same_values = torch.allclose(whole[:length], part, rtol=1e-4, atol=1e-6, equal_nan=True)
    return same_values and settings == part_settings


def _try(
    optimizer: Optimizer, index: int, parameter: torch.Tensor, values: torch.Tensor
) -> tuple[torch.Tensor, list[float]]:
    """Step a copy of the optimizer on `values`. Returns them, and the numbers in its group."""
    probe = nn.Parameter(values[0].clone())
    twin = _copy_for(optimizer, index, parameter, probe)
    (group,) = twin.param_groups
    if group.get("lr") is not None:
        group["lr"] = 0.01  # a warm-up begins at 0
    getattr(twin, "train", bool)()  # a schedule-free optimizer steps only in that mode
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for gradient in values[1:]:
            probe.grad = gradient.clone()
            twin.step()
    return probe.detach().flatten(), [each for each in group.values() if type(each) is float]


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
    for name, value in vars(optimizer).items():  # which its own `__getstate__` leaves out
        if name not in vars(twin) and not hasattr(type(optimizer), name):
            setattr(twin, name, copy.deepcopy(value, memo))
    move_state([twin])
    return twin
