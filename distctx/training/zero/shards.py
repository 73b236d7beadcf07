"""Getting whole tensors out of ZeRO's flat shards, and putting them back.

DeepSpeed's public getters and setters fail before the first step, for a second parameter group
and for sizes that the ranks do not divide, so this reads the layout itself.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from distctx.collectives.group import Group
from distctx.collectives.reduce import reduce
from distctx.errors import CheckpointError
from distctx.training.named_state import Deferred, whole


class _Piece(NamedTuple):
    """`count` elements of a parameter from `start`, which this rank keeps at `offset` of `flat`."""

    flat: torch.Tensor
    offset: int
    start: int
    count: int  # type: ignore[assignment]

    def within(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().view(-1)[self.offset : self.offset + self.count]

    def fill(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        self.within(tensor).copy_(source.reshape(-1)[self.start : self.start + self.count])


def shape_of(parameter: Any) -> torch.Size:
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


class Shards:
    def __init__(self, group: Group, zero: Any, stage: int, parameters: Mapping[str, Any]) -> None:
        self._group, self._zero, self._stage, self._parameters = group, zero, stage, parameters
        lists = zero.fp16_groups if stage == 3 else zero.bit16_groups
        self._list_of = {id(p): index for index, each in enumerate(lists) for p in each}

    def weight(self, parameter: Any) -> Any:
        """From the optimizer's fp32 copy, unless the model's own is whole and as precise."""
        master = self._master(parameter)
        if self._stage < 3 and (master is None or parameter.dtype == master.flat.dtype):
            return parameter.detach()
        piece = master or self._partition(parameter)
        return self._deferred(parameter, piece, piece.flat)

    def load_weight(self, parameter: Any, value: torch.Tensor) -> None:
        if master := self._master(parameter):
            master.fill(master.flat, value)
        if self._stage == 3:
            self._partition(parameter).fill(parameter.ds_tensor, value)
        if parameter.shape == value.shape:  # ZeRO-3 keeps small parameters gathered
            parameter.data.copy_(value)

    def optimizer_state(self) -> dict[str, dict[str, Any]]:
        state = {}
        for name, parameter in self._parameters.items():
            piece = self._master(parameter)
            if piece and (flat_state := self._zero.optimizer.state.get(piece.flat)):
                state[name] = {
                    key: self._deferred(parameter, piece, value)
                    if getattr(value, "shape", None) == piece.flat.shape
                    else _copy(value)
                    for key, value in flat_state.items()
                }
        return state

    def load_optimizer(self, saved: Mapping[str, Any]) -> None:
        optimizer = self._zero.optimizer
        for group, settings in zip(optimizer.param_groups, saved["groups"], strict=True):
            group.update({key: value for key, value in settings.items() if key != "params"})
        on_device = any(g.get("fused") or g.get("capturable") for g in optimizer.param_groups)
        for flat_state in optimizer.state.values():  # in place: DeepSpeed keeps views of these
            for key, value in flat_state.items():
                flat_state[key] = value.zero_() if isinstance(value, torch.Tensor) else value and 0
        for name, parameter in self._parameters.items():
            if (piece := self._master(parameter)) is None:
                continue
            flat_state = optimizer.state[piece.flat]
            for key, value in saved["state"].get(name, {}).items():
                shape = getattr(value, "shape", None)
                if shape == shape_of(parameter) and (shape or key not in _COUNTERS):
                    if getattr(flat_state.get(key), "shape", None) != piece.flat.shape:
                        flat_state[key] = torch.zeros_like(piece.flat)
                    piece.fill(flat_state[key], whole(value))
                elif key != "step" or value >= flat_state.get(key, 0):
                    value = _copy(whole(value))
                    flat_state[key] = value.to(piece.flat.device) if on_device else value

    def drop_gradients(self) -> None:
        zero = self._zero
        zero.zero_grad()
        if self._stage < 3:
            zero._release_preflattened_grad_buffers()
            zero.averaged_gradients.clear()
            zero.all_grad_tensors.clear()
            if zero.cpu_offload:
                zero.reset_cpu_buffers()

    def _master(self, parameter: Any) -> _Piece | None:
        """None for a parameter that is not trained."""
        zero, index = self._zero, self._list_of.get(id(parameter))
        if index is None:
            return None
        if self._stage == 3:
            if getattr(zero, "swap_optimizer", False):
                raise CheckpointError("optimizer state that is offloaded to NVMe cannot be read")
            index, offset, _ = zero.grad_position[zero.get_param_id(parameter)]
            flat = zero.fp32_partitioned_groups_flat[index]
            return self._partition(parameter)._replace(flat=flat, offset=offset)
        flat, mapping = zero.single_partition_of_fp32_groups[index], parameter._hp_mapping
        if mapping is None:
            return _Piece(flat, 0, 0, 0)
        here, there = mapping.hp_fragment_address, mapping.lp_fragment_address
        return _Piece(flat, here.start, there.start, there.numel)

    def _partition(self, parameter: Any) -> _Piece:
        size = parameter.ds_tensor.numel()
        start = min(self._group.rank * size, parameter.ds_numel)
        return _Piece(parameter.ds_tensor, 0, start, min(size, parameter.ds_numel - start))

    def _deferred(self, parameter: Any, piece: _Piece, source: torch.Tensor) -> Deferred:
        shape, group = shape_of(parameter), self._group

        def fetch() -> torch.Tensor:
            full = torch.zeros(math.prod(shape), dtype=source.dtype, device=group.device)
            full[piece.start : piece.start + piece.count] = piece.within(source)
            reduce(group, full, "sum", None, None, True, "a ZeRO shard")
            return full.view(shape)

        return Deferred(shape, source.dtype, fetch)


# State that is one number for a whole parameter, which a 0-d parameter's shape would not show.
_COUNTERS = ("step", "mu_product", "eta", "mu")


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
