"""Getting full weights and optimizer state out of ZeRO's shards, and putting them back.

ZeRO's optimizer updates its own *master* copy of this rank's piece of each parameter, and then
overwrites the model from that. DeepSpeed's public getters and setters fail before the first step,
for a second parameter group, and for sizes that the number of ranks does not divide. So this module
works from the layout of the buffers instead.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from distctx._adapters import autograd_private
from distctx._internal import accelerator, nested
from distctx._internal.patches import Patches
from distctx.backends.deepspeed import adapter
from distctx.backends.deepspeed.adapter import Piece
from distctx.collectives.group import Group
from distctx.collectives.reduce import reduce
from distctx.errors import UsageError
from distctx.training.model.replacement import move_state
from distctx.training.model.sharded_weights import ForwardWrites, all_have_room, refuse_use_of
from distctx.training.state.deferred import Deferred, flat_part, whole
from distctx.training.state.named_state import (
    SHARDED_STATE,
    NamedOptimizer,
    saved_settings,
    upgraded,
)
from distctx.training.strategy import Scope


class Shards:
    """Where this rank keeps its piece of each parameter of one model.

    Args:
        group: All ranks.
        parameters: All of the model's.
        masters: By `id`, the master piece of each parameter that is trained.
        stage: The ZeRO stage.

    Attributes:
        written: Under ZeRO-3, the `id` of each parameter whose partition has been written to.
    """

    def __init__(
        self,
        group: Group,
        parameters: Sequence[nn.Parameter],
        masters: Mapping[int, Piece],
        stage: int,
    ) -> None:
        self.masters, self._group, self._is_divided = masters, group, stage > 0
        self._shapes = {id(p): adapter.whole_shape(p) for p in parameters}
        #: Under ZeRO-3, the pieces that the model's parameters are gathered from.
        self._partitions: dict[int, Piece] = {}
        self._persistent: list[nn.Parameter] = []
        self._forward_writes = ForwardWrites()
        if stage == 3:
            for parameter in parameters:
                self._partitions[id(parameter)] = adapter.partition_of(parameter, group.rank)
            self._persistent = list(filter(adapter.is_persistent, parameters))
        self._with_pieces = [p for p in parameters if id(p) in masters and masters[id(p)].length]
        self.written = set(self._partitions)
        self._is_offloaded = any(
            masters[id(p)].buffer.device != self._source_of(p).device for p in self._with_pieces
        )
        self._checksums: torch.Tensor | None = None
        #: What `_masters_and_currents` returns, and the addresses for which that holds.
        self._views: tuple[list[torch.Tensor], list[torch.Tensor]] = ([], [])
        self._views_made_at: list[int] | None = None

    def shape(self, parameter: torch.Tensor) -> torch.Size:
        """Return the parameter's full shape."""
        return self._shapes[id(parameter)]

    def weight(self, parameter: nn.Parameter) -> Any:
        """Return the full value: from the master weights, unless the model's is as exact."""
        master = self.masters.get(id(parameter))
        as_precise = master is None or parameter.dtype == master.buffer.dtype
        if not self._is_divided or (as_precise and not self._partitions):
            return parameter.detach()
        piece = master or self._partitions[id(parameter)]
        return self.deferred(parameter, piece, piece.buffer)

    def load_weight(self, parameter: nn.Parameter, value: torch.Tensor | Deferred) -> None:
        """Overwrite every copy of the parameter that this rank has."""
        self._checksums = None
        self.written.add(id(parameter))
        if parameter.shape == value.shape:
            value = whole(value)
            parameter.data.copy_(value)
        both = (self.masters.get(id(parameter)), self._partitions.get(id(parameter)))
        if pieces := [piece for piece in both if piece is not None]:
            own = flat_part(value, pieces[0].start, pieces[0].length)  # they cover the same range
            for piece in pieces:
                piece.within(piece.buffer).copy_(own)

    def keep_gathered_values(
        self, parameters: Sequence[nn.Parameter], *, training: bool | None = None
    ) -> None:
        """Under ZeRO-3, copy the parameters that are gathered just now into their partitions.

        Args:
            parameters: Those that are not gathered are skipped.
            training: Given after a forward pass, to say whether the module is in training mode.
                An offloaded partition is then copied only if that pass may have written to it.
        """
        parts, partitions = [], []
        for parameter in filter(self._is_gathered, parameters):
            piece = self._partitions[id(parameter)]
            part, partition = piece.of(parameter), piece.within(piece.buffer)
            if (
                training is None
                or part.device == partition.device
                or self._forward_writes.were_made(parameter, part, partition, training)
            ):
                parts.append(part)
                partitions.append(partition)
                self.written.add(id(parameter))
        if any(a.device != b.device for a, b in zip(parts, partitions, strict=True)):
            parts = [part.to("cpu", non_blocking=True) for part in parts]
            accelerator.synchronize(self._group.device)  # once, and not for each of them
        autograd_private.copy_all(partitions, parts)

    def _is_gathered(self, parameter: nn.Parameter) -> bool:
        """Return whether a parameter of which this rank has a partition has its full values."""
        piece = self._partitions.get(id(parameter))
        if piece is None or not piece.length:
            return False
        return parameter.shape == self.shape(parameter) and not adapter.is_in_flight(parameter)

    def adopt_write(self, parameter: nn.Parameter) -> None:
        """Do what `adopt_writes` does, for one parameter."""
        self.keep_gathered_values([parameter])
        piece = self.masters[id(parameter)]
        _adopt(piece.within(piece.buffer), self._current_piece(parameter))

    def publish(self, parameter: nn.Parameter) -> None:
        """Bring the model up to date with the masters of one parameter. Collective."""
        piece = self.masters[id(parameter)]
        self.load_weight(parameter, self.deferred(parameter, piece, piece.buffer).fetch())

    def adopt_writes(self) -> None:
        """Bring the masters up to date with the model, or the next update would undo any write.

        A write through `.data` leaves no trace, so this copies whether or not there was one. Only
        where the masters are offloaded would that cost too much, and there checksums are compared.
        """
        self.keep_gathered_values(self._persistent)
        masters, currents = self._masters_and_currents()
        if self._checksums is not None:
            changed = (_checksums(currents) != self._checksums).tolist()
            masters, currents = (list(compress(each, changed)) for each in (masters, currents))
        alike = [
            (master.dtype, master.device) == (current.dtype, current.device)
            for master, current in zip(masters, currents, strict=True)
        ]
        autograd_private.copy_all(list(compress(masters, alike)), list(compress(currents, alike)))
        for master, current, is_copied in zip(masters, currents, alike, strict=True):
            if not is_copied:
                _adopt(master, current)

    def note_update(self) -> None:
        """Note that an update has written the weights. If masters are offloaded, take checksums."""
        self.written.update(self._partitions)
        if self._is_offloaded:
            self._checksums = _checksums(self._masters_and_currents()[1])

    def _masters_and_currents(self) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """Return this rank's master pieces, and the same elements as the model has them now."""
        sources = [self._source_of(parameter) for parameter in self._with_pieces]
        addresses = [source.data_ptr() for source in sources]
        if addresses != self._views_made_at:  # making views takes longer than the copy does
            pieces = [self.masters[id(parameter)] for parameter in self._with_pieces]
            masters = [piece.within(piece.buffer) for piece in pieces]
            self._views = (masters, list(map(self._current_piece, self._with_pieces)))
            are_views = all(source.is_contiguous() for source in sources)
            self._views_made_at = addresses if are_views else None
        return self._views

    def _current_piece(self, parameter: nn.Parameter) -> torch.Tensor:
        """The elements of the parameter that this rank has the master of, as the model has them."""
        if partition := self._partitions.get(id(parameter)):
            return partition.within(partition.buffer)
        return self.masters[id(parameter)].of(parameter)

    def _source_of(self, parameter: nn.Parameter) -> torch.Tensor:
        """The tensor that the model's forward pass takes this rank's piece from."""
        return self._partitions[id(parameter)].buffer if self._partitions else parameter

    def deferred(self, parameter: torch.Tensor, piece: Piece, source: torch.Tensor) -> Deferred:
        """Describe a tensor of the parameter's shape, whose `piece` on this rank is in `source`."""
        shape, group = self.shape(parameter), self._group

        def fetch() -> torch.Tensor:
            full = torch.zeros(math.prod(shape), dtype=source.dtype, device=group.device)
            piece.of(full).copy_(piece.within(source))
            # The other ranks add zeros. Summing as integers changes no bit, whatever the dtype.
            bits = full.view(torch.uint8 if source.element_size() % 4 else torch.int32)
            reduce(group, bits, "sum", None, None, True, "a ZeRO shard")
            return full.view(shape)

        return Deferred(shape, source.dtype, fetch, own=(piece.start, piece.within(source)))


def _adopt(master: torch.Tensor, current: torch.Tensor) -> None:
    """Copy `current` into `master`, but keep the master's precision where nothing has changed."""
    current = current.to(master.device)
    master.copy_(torch.where(master.to(current.dtype) == current, master, current))


def _checksums(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return a checksum of each tensor, on their device. Running sums also detect a reordering."""
    integers = {2: torch.int16, 4: torch.int32, 8: torch.int64}
    bits = (tensor.view(integers[tensor.element_size()]) for tensor in tensors)
    return torch.stack([each.cumsum(0, dtype=torch.int32).sum() for each in bits])


# State that is one number for each parameter. A 0-d parameter's shape would not show that.
_COUNTERS = ("step", "mu_product", "eta", "mu")


class ShardedOptimizerState:
    """Reads and writes the state of one optimizer, of which this rank has only pieces.

    The state is keyed by parameter name, in the form that every strategy uses.

    Args:
        named: The optimizer, with the names that its parameters had before ZeRO replaced them.
        parameters: The model's, by name.
        pieces: By `id`, each trained parameter's piece of the tensor that the optimizer steps.
        shards: Joins the pieces.
    """

    def __init__(
        self,
        named: NamedOptimizer,
        parameters: Mapping[str, nn.Parameter],
        pieces: Mapping[int, Piece],
        shards: Shards,
    ) -> None:
        self.named, self._parameters, self._shards = named, parameters, shards
        self._refusals = Patches()
        own = [name for names in named.groups for name in names]
        self._held = {
            name: (parameters[name], pieces[id(parameters[name])])
            for name in own
            if id(parameters[name]) in pieces
        }

    def give_back_at_exit(self, scope: Scope) -> None:
        """Attach this object to the optimizer, which may outlive its engine, until the exit."""
        optimizer = self.named.optimizer
        vars(optimizer)[SHARDED_STATE] = self
        self._refusals.add_hook(optimizer.register_state_dict_pre_hook(_refuse_state_dict))
        self._refusals.add_hook(optimizer.register_load_state_dict_pre_hook(_refuse_state_dict))
        reference = weakref.ref(optimizer)
        scope.exit_hooks.on_clean_exit(functools.partial(_give_back_if_kept, scope, reference))
        scope.exit_hooks.on_any_exit(_refuse_if_left, reference)

    def full_sizes(self) -> list[int]:
        """Return the size in bytes of each of the state's full tensors."""
        leaves = (leaf for _, leaf in nested.leaves(self._by_name()))
        return [leaf.nbytes for leaf in leaves if isinstance(leaf, Deferred)]

    @property
    def home(self) -> torch.device:
        """Where the state is given back: where the model's parameters are by then."""
        return next(iter(self._parameters.values())).device

    def give_back(self) -> None:
        """Give the optimizer the model's parameters again, with their full state. Collective."""
        optimizer, saved = self.named.optimizer, self._by_name()
        del vars(optimizer)[SHARDED_STATE]
        self._refusals.undo()
        optimizer.state.clear()
        for group, names in zip(optimizer.param_groups, self.named.groups, strict=False):
            group["params"] = [self._parameters[name] for name in names]
        for name, state in saved.items():
            parameter = self._parameters[name]
            for key, value in state.items():
                if isinstance(value, Deferred):
                    state[key] = value.fetch().to(parameter.device, parameter.dtype)
            optimizer.state[parameter] = state
        move_state([optimizer])

    def capture(self) -> dict[str, Any]:
        """The optimizer's part of a checkpoint."""
        return self.named.describe(self._by_name())

    def _by_name(self) -> dict[str, dict[str, Any]]:
        """Return the state by parameter name. Elementwise tensors are fetched on demand."""
        state = {}
        for name, (parameter, piece) in self._held.items():
            if own := self.named.optimizer.state.get(piece.buffer):
                state[name] = {
                    key: self._shards.deferred(parameter, piece, value)
                    if getattr(value, "shape", None) == piece.buffer.shape
                    else _copy(value)
                    for key, value in own.items()
                }
        return state

    def load(self, saved: Mapping[str, Any]) -> None:
        """The inverse of `capture`."""
        for group, settings in zip(self.named.optimizer.param_groups, saved["groups"], strict=True):
            group.update(saved_settings(settings))
        self.load_tensors(upgraded(saved)["state"])

    def load_tensors(self, saved: Mapping[str, Mapping[str, Any]]) -> None:
        """Replace the state of every parameter with what `saved` has under its name."""
        optimizer = self.named.optimizer
        on_device = any(g.get("fused") or g.get("capturable") for g in optimizer.param_groups)
        optimizer.state.clear()
        for name, (parameter, piece) in self._held.items():
            for key, value in saved.get(name, {}).items():
                own, shape = optimizer.state[piece.buffer], getattr(value, "shape", None)
                if shape == self._shards.shape(parameter) and (shape or key not in _COUNTERS):
                    if key not in own:
                        own[key] = torch.zeros_like(piece.buffer)
                    piece.within(own[key]).copy_(flat_part(value, piece.start, piece.length))
                elif key != "step" or value >= own.get(key, 0):  # a shared buffer has one count
                    own[key] = _copy(whole(value))
                    if key == "step" and type(optimizer).__module__.startswith("torch."):
                        own[key] = torch.as_tensor(own[key], dtype=torch.float32)  # from an int
                    if on_device and torch.is_tensor(own[key]):
                        own[key] = own[key].to(piece.buffer.device)


def _refuse_state_dict(*arguments: object) -> NoReturn:
    raise UsageError(
        "under ZeRO an optimizer has only this rank's slice of its state, so its state_dict() "
        "would not resume a run. Save and restore the engine with ctx.checkpoints, or load a "
        "state dict into the optimizer before prepare."
    )


def _give_back_if_kept(scope: Scope, reference: weakref.ref[Optimizer]) -> None:
    optimizer = reference()
    state = vars(optimizer).get(SHARDED_STATE) if optimizer else None
    sizes, home = (state.full_sizes(), state.home) if state else (None, scope.group.device)
    if all_have_room(scope, sizes, home):
        assert state
        state.give_back()


def _refuse_if_left(reference: weakref.ref[Optimizer]) -> None:
    optimizer = reference()
    if optimizer and (state := vars(optimizer).pop(SHARDED_STATE, None)):
        state._refusals.undo()
        refuse_use_of(optimizer)


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
