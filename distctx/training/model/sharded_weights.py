"""The handling of sharded weights that FSDP and ZeRO-3 have in common."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim import Optimizer

from distctx._adapters import autograd_private, module_private
from distctx._internal import accelerator, frames, memory
from distctx._internal.patches import Patches
from distctx._internal.terminal import logger
from distctx.collectives import objects
from distctx.errors import UsageError
from distctx.training.strategy import Scope

# Detecting which gathered parameters a forward pass has written to, without waiting for the device.
#
# Under FSDP and ZeRO-3 a forward pass sees gathered copies, which are freed afterwards. If a copy
# has the dtype and device of its shard, this rank's part of it is simply copied back. Otherwise
# that would round the shard or wait for the device, so it is done only for parameters that were
# written to.
#
# Most writes show in a tensor's version counter. A write through `.data` leaves no trace, so each
# parameter's values are also compared after its first two forward passes in training mode, and its
# first two in eval mode. A parameter that has changed by then is assumed to change in every pass.
# One pass would not be enough, because a momentum teacher starts as a copy of its student, and so
# first changes in the second pass.


_PASSES_COMPARED = 2


class ForwardWrites:
    """Tracks which parameters the forward passes write to. The parameters must outlive it."""

    def __init__(self) -> None:
        self._versions: dict[int, int] = {}
        self._passes: collections.Counter[tuple[int, bool]] = collections.Counter()
        self._always: set[int] = set()

    def were_made(
        self, gathered: torch.Tensor, part: torch.Tensor, shard: torch.Tensor, training: bool
    ) -> bool:
        """Whether the forward pass that has just ended may have written to a parameter.

        Args:
            gathered: The full parameter, as the forward pass saw it.
            part: The elements of `gathered` that belong to this rank.
            shard: The tensor in which this rank keeps those elements.
            training: Whether the module is in training mode.
        """
        key, version = id(gathered), autograd_private.version(gathered)
        has_new_version = self._versions.get(key, version) != version
        self._versions[key] = version
        self._passes[key, training] += 1
        if self._passes[key, training] <= _PASSES_COMPARED and not torch.equal(
            part, shard.to(part)
        ):
            self._always.add(key)
        return has_new_version or key in self._always


# Gathering the full weights of a sharded model, temporarily or for good.
#
# FSDP and ZeRO-3 each work on the user's own model object, and so does this. That is what makes
# `evaluating` and `editing` behave as they do under DDP: every attribute is current, and every
# change is kept.


#: The largest fraction of free memory that gathering may use if the user has not asked for it.
_FRACTION_OF_FREE_MEMORY = 0.5
#: While a tensor is gathered, the device may hold this many copies: padded, joined and trimmed.
_COPIES_WHILE_GATHERING = 3
_EXPORT_INSIDE = "To keep its weights, call engine.export(folder) inside the block."


class ShardedWeights(ABC):
    """The weights of one sharded model. It lives as long as the model, with or without an engine.

    To *give back* the model is to turn it into an ordinary, unsharded module for good.

    Attributes:
        patches: Everything that makes the model differ from an ordinary one, except its parameters.
        is_whole: Whether the code is running inside `made_whole`.
        is_sharded: False once the model has been given back.
        is_offloaded: Whether the shards are kept on the CPU. If so, the model is given back there.
    """

    is_offloaded = False

    def __init__(self, scope: Scope, model: nn.Module) -> None:
        self._scope, self._group, self.model = scope, scope.group, model
        self.patches = Patches()
        self.is_whole, self.is_sharded = False, True

    def refuse_casts(self, patches: Patches) -> None:
        """Make `model.half()` and similar calls raise, because they would not reach the shards."""
        for module in self.model.modules():
            if module is self.model or next(module.parameters(recurse=False), None) is not None:
                patches.intercept(module, module_private.CONVERT, _convert_unless_cast)

    @abstractmethod
    def sizes(self) -> list[int]:
        """The full size of each sharded parameter, in bytes."""

    @abstractmethod
    def gather(self, device: torch.device) -> list[torch.Tensor]:
        """Return the full value of each sharded parameter, on `device`. Collective."""

    @abstractmethod
    def put_in(self, values: Sequence[torch.Tensor]) -> None:
        """Put the values that `gather` has returned into the model's parameters."""

    @abstractmethod
    def write_back(self) -> None:
        """Undo `put_in`, and keep this rank's part of whatever was written to the values."""

    @contextlib.contextmanager
    def made_whole(self) -> Iterator[None]:
        """Make the model an ordinary one with full weights, inside this context. Collective."""
        if self.is_whole:
            yield
            return
        with torch.inference_mode(False), torch.no_grad():
            values = self.gather(self._group.device)
        with self.patches.suspended():
            with torch.inference_mode(False):
                self.put_in(values)
            del values
            self.is_whole = True
            try:
                yield
            finally:
                self.is_whole = False
                self.write_back()

    @property
    def home(self) -> torch.device:
        """The device of the shards, on which the model is given back after the `with` block."""
        return torch.device("cpu") if self.is_offloaded else self._group.device

    def give_back(self, device: torch.device) -> None:
        """Turn the model into an ordinary, unsharded one on `device`, for good. Collective."""
        self._let_go(self.gather(device))
        self.model.to(device)  # for the buffers, and any parameters that were not sharded

    def give_back_at_exit(self) -> None:
        """Arrange for `give_back` at a clean exit from the `with` block. Collective.

        It happens only if all ranks then still have the model, and have room for it. If there is no
        room even now, this warns at once.
        """
        if all_have_room(self._scope, self.sizes(), self.home):
            hook = functools.partial(_give_back_if_kept, self._scope, weakref.ref(self))
            self._scope.exit_hooks.on_clean_exit(hook)
        else:
            self.warn_of_no_room()

    def leave_sharded(self) -> None:
        """If the model was not given back, make it raise when it is used after the `with` block."""
        for module in self.model.modules() if self.is_sharded else ():
            if next(module.parameters(), None) is not None:
                module.register_forward_pre_hook(_refuse_after_the_block, prepend=True)
                module.register_state_dict_pre_hook(_refuse_after_the_block)

    def warn_of_no_room(self) -> None:
        """Warn that the model stays sharded after the `with` block."""
        if self._group.rank == 0:
            logger.warning(
                "a full copy of this model (%.1f GB) on each rank is not sure to fit in memory, "
                "so it stays sharded when the block ends. %s",
                sum(self.sizes()) / 1e9,
                _EXPORT_INSIDE,
            )

    def _let_go(self, values: Sequence[torch.Tensor]) -> None:
        """Remove all patches from the model, and leave `values` in its parameters."""
        self.is_sharded = False
        self.patches.undo()
        self.put_in(values)


def all_have_room(scope: Scope, sizes: Sequence[int] | None, where: torch.device) -> bool:
    """Whether every rank is sure to have room to gather tensors of these sizes. Collective.

    This is checked beforehand, because a rank that ran out of memory while gathering would fail a
    job that has already finished its work.

    Args:
        scope: Has the ranks.
        sizes: The sizes in bytes. A rank passes None if it no longer has the tensors.
        where: The device that will keep the tensors. They are gathered on the rank's own device in
            any case.
    """
    device, fits = scope.group.device, sizes is not None
    kept = sum(sizes or ()) / _FRACTION_OF_FREE_MEMORY
    if fits and where.type == "cpu":
        fits = kept <= min(memory.available() / scope.ranks_on_node, memory.left_to_this_process())
    if fits and device.type != "cpu":
        temporary = _COPIES_WHILE_GATHERING * max(sizes or (), default=0)
        fits = temporary + (0 if where.type == "cpu" else kept) <= accelerator.free_memory(device)
    return objects.vote(scope.group, "checking for room to gather sharded state", fits, every=True)


def _refuse_after_the_block(*arguments: object) -> NoReturn:
    """A module's hook that raises the error for using a model that has stayed sharded."""
    raise UsageError(f"this model has stayed sharded, and its block has ended. {_EXPORT_INSIDE}")


def refuse_cast() -> NoReturn:
    """Raise the error for a change of dtype or memory format that has not reached the shards."""
    raise UsageError(
        "the model was cast after it had been sharded, which does not reach its shards. Cast it "
        "before prepare, or give prepare dtype= or precision=. engine.export takes a dtype too."
    )


def _convert_unless_cast(
    module: nn.Module, convert: Callable[..., Any], fn: Any, *args: Any, **kwargs: Any
) -> Any:
    """Raise if `fn` would cast a parameter, which is tested on a small tensor of each kind."""
    for dtype, device in {(parameter.dtype, parameter.device) for parameter in module.parameters()}:
        sample = torch.empty(2, 2, 2, 2, dtype=dtype, device=device)
        converted = fn(sample)
        if (converted.dtype, converted.stride()) != (dtype, sample.stride()):
            refuse_cast()
    return convert(fn, *args, **kwargs)


def refuse_use_of(optimizer: Optimizer) -> None:
    """Make an optimizer whose state stays sharded raise, instead of training or saving nothing."""
    optimizer.register_step_pre_hook(_refuse_optimizer)
    optimizer.register_state_dict_pre_hook(_refuse_optimizer)


def _refuse_optimizer(*arguments: object) -> NoReturn:
    raise UsageError(
        "this optimizer's state was left in shards, because its block failed or there was no room "
        "to gather it. Make a new optimizer, and restore a checkpoint to go on."
    )


def _give_back_if_kept(scope: Scope, reference: weakref.ref[ShardedWeights]) -> None:
    """Give the model back if all ranks still have it. They collect garbage at different times."""
    weights = reference()
    is_here = weights is not None and weights.is_sharded
    if objects.vote(scope.group, "gathering a sharded model at the exit", is_here, every=True):
        assert weights
        if all_have_room(scope, weights.sizes(), weights.home):
            weights.give_back(weights.home)
        else:
            weights.warn_of_no_room()
    elif is_here:
        del weights
        gc.collect()
        if reference() is not None:
            frames.warn(
                "a model stays sharded, because other ranks have dropped their shards of it. Keep "
                "it on every rank, or take engine.full_state_dict() first."
            )
