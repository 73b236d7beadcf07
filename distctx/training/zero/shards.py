"""Getting whole weights out of ZeRO's shards, and putting them back.

ZeRO's optimizer updates its own *master* copy of this rank's piece of each parameter, and then
overwrites the model from that. DeepSpeed's public getters and setters fail before the first step,
for a second parameter group and for sizes that the ranks do not divide, so this uses the layout.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from distctx._internal import deepspeed_private
from distctx._internal.deepspeed_private import Piece
from distctx.collectives.group import Group
from distctx.collectives.reduce import reduce
from distctx.training.deferred import Deferred, flat_part, whole


class Shards:
    """Where this rank keeps its piece of each parameter of one model.

    Args:
        group: All ranks.
        stage: The ZeRO stage.
        parameters: All of the model's.
        masters: By `id`, the master piece of each one that is trained.
    """

    def __init__(
        self,
        group: Group,
        stage: int,
        parameters: Sequence[nn.Parameter],
        masters: dict[int, Piece],
    ) -> None:
        self.masters = masters
        self._group, self._stage, self._parameters = group, stage, parameters
        self._shapes = {id(p): deepspeed_private.whole_shape(p) for p in parameters}
        #: Under ZeRO-3, the pieces that the model's parameters are gathered from.
        self._partitions: dict[int, Piece] = {}
        self._staying_whole: list[nn.Parameter] = []
        if stage == 3:
            for parameter in parameters:
                self._partitions[id(parameter)] = deepspeed_private.partition_of(
                    parameter, group.rank
                )
            self._staying_whole = list(filter(deepspeed_private.stays_whole, parameters))

    def shape(self, parameter: torch.Tensor) -> torch.Size:
        """The parameter's shape when it is whole."""
        return self._shapes[id(parameter)]

    def weight(self, parameter: nn.Parameter) -> Any:
        """The whole value. It comes from the master, unless the model's own is as good."""
        master = self.masters.get(id(parameter))
        as_precise = master is None or parameter.dtype == master.buffer.dtype
        if self._stage == 0 or (self._stage < 3 and as_precise):
            return parameter.detach()
        piece = master or self._partitions[id(parameter)]
        return self.deferred(parameter, piece, piece.buffer)

    def load_weight(self, parameter: nn.Parameter, value: torch.Tensor | Deferred) -> None:
        """Overwrite every copy of the parameter that this rank has."""
        if parameter.shape == value.shape:
            value = whole(value)
            parameter.data.copy_(value)
        both = (self.masters.get(id(parameter)), self._partitions.get(id(parameter)))
        if pieces := [piece for piece in both if piece is not None]:
            own = flat_part(value, pieces[0].start, pieces[0].length)  # they cover the same range
            for piece in pieces:
                piece.within(piece.buffer).copy_(own)

    def keep_whole_values(self, parameters: Sequence[nn.Parameter]) -> None:
        """Under ZeRO-3, copy parameters that are whole just now into their partitions."""
        for parameter in parameters:
            if parameter.shape == self._shapes[id(parameter)]:
                piece = self._partitions[id(parameter)]
                piece.within(piece.buffer).copy_(piece.of(parameter))

    def adopt_writes(self) -> None:
        """Bring the masters up to date with the model, or the next update would undo any write.

        A write through `.data` leaves no trace, so this copies whether or not there was one.
        """
        self.keep_whole_values(self._staying_whole)
        for parameter in self._parameters:
            piece = self.masters.get(id(parameter))
            if piece is None or not piece.length:
                continue
            partition, master = self._partitions.get(id(parameter)), piece.within(piece.buffer)
            current = partition.within(partition.buffer) if partition else piece.of(parameter)
            if current.dtype != master.dtype:  # keep the master's precision where nothing changed
                current = current.to(master.device)
                current = torch.where(master.to(current.dtype) == current, master, current)
            master.copy_(current)

    def deferred(self, parameter: torch.Tensor, piece: Piece, source: torch.Tensor) -> Deferred:
        """The whole of a tensor of the parameter's shape, whose `piece` is in `source`."""
        shape, group = self.shape(parameter), self._group

        def fetch() -> torch.Tensor:
            full = torch.zeros(math.prod(shape), dtype=source.dtype, device=group.device)
            piece.of(full).copy_(piece.within(source))
            reduce(group, full, "sum", None, None, True, "a ZeRO shard")
            return full.view(shape)

        return Deferred(shape, source.dtype, fetch)
