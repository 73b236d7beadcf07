"""What FSDP and ZeRO-3 share in looking after sharded weights."""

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

# Telling which gathered parameters a forward pass has written to, without asking the device.
#
# Under FSDP and ZeRO-3 a forward pass sees gathered copies, which are freed afterwards. Where a
# copy has its shard's dtype and device, this rank's part of it is simply copied back. Elsewhere
# that would round the shard, or wait for the device, so it is done only for parameters that need
# it.
#
# Most writes show in a tensor's version. One through `.data` leaves no trace, so each parameter's
# values are also compared after its first two passes in training mode, and in eval mode. One that
# has changed by then is taken to change in every pass. One pass would not do, as a momentum teacher
# starts as a copy of its student, and so first changes in the second.


_COMPARED = 2


class ForwardWrites:
    """What is known of the writes to some parameters, which must outlive it."""

    def __init__(self) -> None:
        self._versions: dict[int, int] = {}
        self._passes: collections.Counter[tuple[int, bool]] = collections.Counter()
        self._always: set[int] = set()

    def were_made(
        self, gathered: torch.Tensor, part: torch.Tensor, shard: torch.Tensor, training: bool
    ) -> bool:
        """Whether the pass that has just ended may have written to a parameter.

        Args:
            gathered: The parameter as the pass saw it.
            part: The elements of `gathered` that are this rank's.
            shard: Where this rank keeps those.
            training: Whether the module is in training mode.
        """
        key, version = id(gathered), autograd_private.version(gathered)
        has_new_version = self._versions.get(key, version) != version
        self._versions[key] = version
        self._passes[key, training] += 1
        if self._passes[key, training] <= _COMPARED and not torch.equal(part, shard.to(part)):
            self._always.add(key)
        return has_new_version or key in self._always


# A model whose weights are divided among the ranks: making it whole for a while, or for good.
#
# FSDP and ZeRO-3 each work on the user's own model, and so does this. That is what makes
# `evaluating` and `editing` behave as they do under DDP: every attribute is current, and what is
# changed stays so.


#: The most of the free memory that copies which nobody has asked for may take.
_SHARE_OF_FREE_MEMORY = 0.5
#: Gathering a tensor may hold so many copies of it on the device: padded, joined and cut to size.
_COPIES_WHILE_GATHERING = 3
_EXPORT_INSIDE = "To keep its weights, call engine.export(folder) inside the block."


class ShardedWeights(ABC):
    """One sharded model. It lives as long as the model does, with or without an engine.

    Attributes:
        patches: All that makes the model differ from a plain one, but for its parameters.
        is_whole: Whether `made_whole` is entered.
        is_sharded: False once the model has been given back.
        is_offloaded: Whether the shards are kept on the CPU, where the model is then given back.
    """

    is_offloaded = False

    def __init__(self, scope: Scope, model: nn.Module) -> None:
        self._scope, self._group, self.model = scope, scope.group, model
        self.patches = Patches()
        self.is_whole, self.is_sharded = False, True

    def refuse_casts(self, patches: Patches) -> None:
        """Have `model.half()` and the like raise, since they would miss the shards."""
        for module in self.model.modules():
            if module is self.model or next(module.parameters(recurse=False), None) is not None:
                patches.intercept(module, module_private.CONVERT, _convert_unless_cast)

    @abstractmethod
    def sizes(self) -> list[int]:
        """The bytes that each sharded parameter takes when it is whole."""

    @abstractmethod
    def gather(self, device: torch.device) -> list[torch.Tensor]:
        """The whole value of each sharded parameter, on `device`. Collective."""

    @abstractmethod
    def put_in(self, values: Sequence[torch.Tensor]) -> None:
        """Have the model's parameters hold what `gather` has returned."""

    @abstractmethod
    def write_back(self) -> None:
        """Undo `put_in`, and keep this rank's part of whatever was written to the values."""

    @contextlib.contextmanager
    def made_whole(self) -> Iterator[None]:
        """A plain model with whole weights, for the length of the `with`. Collective."""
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
        """Where the model is after the block: where its shards are."""
        return torch.device("cpu") if self.is_offloaded else self._group.device

    def give_back(self, device: torch.device) -> None:
        """Leave a plain model for good, on `device`. Collective."""
        self._let_go(self.gather(device))
        self.model.to(device)  # for the buffers, and any parameters that were not sharded

    def give_back_at_exit(self) -> None:
        """Have a clean exit call `give_back`, if all ranks then have the model and room for it.

        Collective. If there is no room even now, it says so.
        """
        if all_have_room(self._scope, self.sizes(), self.home):
            hook = functools.partial(_give_back_if_kept, self._scope, weakref.ref(self))
            self._scope.exit_hooks.on_clean_exit(hook)
        else:
            self.warn_of_no_room()

    def leave_sharded(self) -> None:
        """At the end of the block, have a model that was not given back refuse to be used."""
        for module in self.model.modules() if self.is_sharded else ():
            if next(module.parameters(), None) is not None:
                module.register_forward_pre_hook(_refuse_after_the_block, prepend=True)
                module.register_state_dict_pre_hook(_refuse_after_the_block)

    def warn_of_no_room(self) -> None:
        """Say that the model stays sharded after the block."""
        if self._group.rank == 0:
            logger.warning(
                "a whole copy of this model (%.1f GB) on each rank is not sure to fit in memory, "
                "so it stays sharded when the block ends. %s",
                sum(self.sizes()) / 1e9,
                _EXPORT_INSIDE,
            )

    def _let_go(self, values: Sequence[torch.Tensor]) -> None:
        """Take everything off the model, and leave `values` in its parameters."""
        self.is_sharded = False
        self.patches.undo()
        self.put_in(values)


def all_have_room(scope: Scope, sizes: Sequence[int] | None, where: torch.device) -> bool:
    """Whether every rank is sure to have room for gathering tensors of these sizes. Collective.

    It is asked beforehand, since a rank that ran out of memory in the middle of gathering would
    end a job that has finished.

    Args:
        scope: The ranks.
        sizes: In bytes. A rank passes None if it no longer has what the room is for.
        where: The device that is to keep them. They pass through the rank's own in any case.
    """
    device, fits = scope.group.device, sizes is not None
    kept = sum(sizes or ()) / _SHARE_OF_FREE_MEMORY
    if fits and where.type == "cpu":
        fits = kept <= min(memory.available() / scope.ranks_on_node, memory.left_to_this_process())
    if fits and device.type != "cpu":
        passing = _COPIES_WHILE_GATHERING * max(sizes or (), default=0)
        fits = passing + (0 if where.type == "cpu" else kept) <= accelerator.free_memory(device)
    return objects.vote(scope.group, "making sharded state whole again", fits, every=True)


def _refuse_after_the_block(*arguments: object) -> NoReturn:
    """A module's hook that raises the error for using a model that has stayed sharded."""
    raise UsageError(f"this model has stayed sharded, and its block has ended. {_EXPORT_INSIDE}")


def refuse_cast() -> NoReturn:
    """Raise the error for a change of dtype or memory format that the shards have no part in."""
    raise UsageError(
        "the model was cast after it had been sharded, which does not reach its shards. Cast it "
        "before prepare, or give prepare dtype= or precision=. engine.export takes a dtype too."
    )


def _convert_unless_cast(
    module: nn.Module, convert: Callable[..., Any], fn: Any, *args: Any, **kwargs: Any
) -> Any:
    """Try `fn` on a small tensor like each kind of parameter."""
    for dtype, device in {(parameter.dtype, parameter.device) for parameter in module.parameters()}:
        sample = torch.empty(2, 2, 2, 2, dtype=dtype, device=device)
        converted = fn(sample)
        if (converted.dtype, converted.stride()) != (dtype, sample.stride()):
            refuse_cast()
    return convert(fn, *args, **kwargs)


def refuse_use_of(optimizer: Optimizer) -> None:
    """Have an optimizer whose state stays in shards say so, or it would train and save nothing."""
    optimizer.register_step_pre_hook(_refuse_optimizer)
    optimizer.register_state_dict_pre_hook(_refuse_optimizer)


def _refuse_optimizer(*arguments: object) -> NoReturn:
    raise UsageError(
        "this optimizer's state was left in shards, because its block failed or there was no room "
        "to gather it. Make a new optimizer, and restore a checkpoint to go on."
    )


def _give_back_if_kept(scope: Scope, reference: weakref.ref[ShardedWeights]) -> None:
    """Each rank collects its garbage in its own time, so they must agree that all still have it."""
    weights = reference()
    is_here = weights is not None and weights.is_sharded
    if objects.vote(scope.group, "giving a sharded model's weights back", is_here, every=True):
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
