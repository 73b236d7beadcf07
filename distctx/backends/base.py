"""The `Backend` base class, and `TorchBackend`, which needs only torch.distributed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

# This module's functions take the default group as a default argument. If it were imported later,
# as creating an optimizer does, they would keep the first `with` block's group and threads alive.
import torch.distributed.nn
from torch import nn

from distctx._adapters import autograd_private, c10d_private
from distctx._internal import accelerator
from distctx._internal.threads import call_abandonably
from distctx.backends.ddp.strategy import DDPStrategy
from distctx.backends.fsdp.strategy import FSDPStrategy, is_sharded, meshes_of_units
from distctx.errors import LaunchError, UsageError
from distctx.health.recovery import ending
from distctx.launch.info import LaunchInfo
from distctx.training import frozen
from distctx.training.engine import Engine
from distctx.training.layout import data_parallel_part
from distctx.training.model import meta
from distctx.training.model.replacement import cast_parameters
from distctx.training.model.wrappers import unwrap
from distctx.training.options import (
    DEFAULT_PRECISION,
    LoopOptions,
    as_list,
    check_dtype,
    check_options,
    check_schedulers,
)
from distctx.training.strategy import Strategy

if TYPE_CHECKING:
    from distctx.context import DistributedContext

_SET_BY_THE_CONTEXT = ("backend", "init_method", "rank", "store", "timeout", "world_size")


class Backend:
    """Starts the process groups, and decides how `ctx.prepare` trains a model.

    To write your own backend, subclass this and override only what differs.

    Attributes:
        name: The backend's name in error reports. All ranks must use a backend of the same name.
        strategy: The `Strategy` class that `prepare` builds its engines on. The default is DDP.
    """

    name = "torch"
    strategy: Callable[..., Strategy] = DDPStrategy
    #: Whether a model from the `meta` device may get its values after `prepare`.
    _fills_later = True

    def start(
        self, info: LaunchInfo, *, store: dist.Store, device: torch.device, timeout: timedelta
    ) -> dist.ProcessGroup:
        """Create and return the default process group.

        Every rank calls this as it enters the `with` block, unless a default group exists already.

        Args:
            info: This rank's place in the job, with all ranks and sizes filled in.
            store: A key-value store for the rendezvous. It holds no keys from earlier blocks.
            device: This rank's device, which is already the current device.
            timeout: The timeout to give torch. It is long, because distctx's watchdog enforces the
                real deadline.
        """
        return _init_process_group(None, info, store, device, timeout, {})

    def new_group(
        self, ranks: Sequence[int], *, name: str, store: dist.Store, timeout: timedelta
    ) -> dist.ProcessGroup:
        """Create another process group: for a node, a split, or another model's gradients.

        Unlike `torch.distributed.new_group`, this is called only on the group's members.

        Args:
            ranks: The members' global ranks.
            name: The group's name. It is the same on every member, and unique within the `with`
                block.
            store: A key-value store for the rendezvous. Use keys that start with `name`.
            timeout: The timeout to give torch. It is long, because distctx's watchdog enforces the
                real deadline.
        """
        return c10d_private.new_subgroup(name, ranks, store, timeout)

    def stop(self) -> None:
        """Destroy the process groups at every exit, even after `abort` or a failed `start`."""
        ending.destroy()

    def abort(self) -> None:
        """Make every blocked collective return. Called from another thread after a failure."""
        ending.abort_groups()

    def prepare(
        self,
        ctx: DistributedContext,
        model: torch.nn.Module,
        optimizer: Any,
        **options: Any,
    ) -> Engine:
        """Create the engine that `ctx.prepare` returns.

        To add options, override this method and call `super().prepare`.

        Args:
            ctx: The context of the ranks that train together.
            model: The user's model.
            optimizer: The user's optimizer, a list of optimizers, or None.
            **options: The other arguments of `ctx.prepare`. The strategy receives `precision`,
                `clip_norm`, and any options that the engine does not use itself.
        """
        autograd_private.check()
        scope, optimizers = ctx._scope("prepare"), as_list(optimizer)
        options = {"clip_norm": None, "precision": DEFAULT_PRECISION, "dtype": None, **options}
        loop_options = LoopOptions.taken_from(options)
        check_options(model, options["clip_norm"], options["precision"])
        check_schedulers(as_list(loop_options.scheduler), optimizers)
        check_dtype(options["dtype"])
        if optimizers or self._makes_an_optimizer(model, options):
            frozen.refuse_training(model)
        else:
            frozen.freeze(scope, model, loop_options.scheduler)
        data_parallel = data_parallel_part(ctx, model, meshes_of_units(model))
        strategy = self._make_strategy(data_parallel, model, optimizers, options)
        callers = scope.group_of(set(scope.group.members).intersection(strategy.layout.stage))
        return Engine(callers, data_parallel._scope("prepare"), strategy, optimizer, loop_options)

    def _make_strategy(
        self,
        ctx: DistributedContext,
        model: nn.Module,
        optimizers: list[Any],
        options: dict[str, Any],
    ) -> Strategy:
        if is_sharded(model) and (self.strategy is DDPStrategy or not optimizers):
            return FSDPStrategy(ctx, model, optimizers, **options)
        plain = unwrap(model)
        empty = meta.fill_whole(plain, optimizers, ctx.device, options.pop("init", None))
        if empty and not self._fills_later:
            meta.refuse_empty(plain, meta.first_empty(plain, empty))
        is_trained = optimizers or self._makes_an_optimizer(model, options)
        kind = self.strategy if is_trained else frozen.FrozenStrategy
        if not kind.__module__.startswith("distctx."):  # a user's strategy need not take `dtype`
            cast_parameters(model, optimizers, options.pop("dtype"))
        strategy = kind(ctx, model, optimizers, **options)
        if empty and self._fills_later:
            patches = ctx._scope("prepare").exit_hooks.new_patches()
            meta.EmptyGuard(plain, empty, patches, lambda name: name)
        return strategy

    def _makes_an_optimizer(self, model: nn.Module, options: dict[str, Any]) -> bool:
        """Return whether the backend creates an optimizer when `prepare` is given none."""
        return False


class TorchBackend(Backend):
    """The default backend, which uses plain torch.distributed and trains with DDP.

    Args:
        name: The torch.distributed backend, such as "gloo". The default depends on the device: NCCL
            on CUDA, and Gloo on the CPU.
        **init_process_group_options: Passed to `init_process_group`. `pg_options` also applies to
            every group that is created later.
    """

    def __init__(self, name: str | None = None, **init_process_group_options: Any) -> None:
        if taken := [key for key in _SET_BY_THE_CONTEXT if key in init_process_group_options]:
            raise UsageError(
                f"TorchBackend({taken[0]}=...) is not allowed, because the context sets that "
                "argument itself. Give the context a resolver, init_method= or timeouts= instead."
            )
        self._transport = name
        self._options = init_process_group_options

    def start(
        self, info: LaunchInfo, *, store: dist.Store, device: torch.device, timeout: timedelta
    ) -> dist.ProcessGroup:
        """Create the default group with the given options. See `Backend.start`."""
        return _init_process_group(self._transport, info, store, device, timeout, self._options)

    def new_group(
        self, ranks: Sequence[int], *, name: str, store: dist.Store, timeout: timedelta
    ) -> dist.ProcessGroup:
        """Create a further group with the same `pg_options`. See `Backend.new_group`."""
        options = self._options.get("pg_options")
        return c10d_private.new_subgroup(name, ranks, store, timeout, options)


def _init_process_group(
    transport: str | None,
    info: LaunchInfo,
    store: dist.Store,
    device: torch.device,
    timeout: timedelta,
    options: dict[str, Any],
) -> dist.ProcessGroup:
    on_gpu = device.type != "cpu"
    transport = (transport or accelerator.transport_for(device.type)).lower()
    missing = ":" not in transport and not dist.is_backend_available(transport)
    if missing or (transport == "nccl" and not on_gpu):
        raise LaunchError(
            f"torch's {transport!r} backend is not available for {device}. Use TorchBackend(), "
            "which chooses the device's own: NCCL on CUDA, and Gloo on the CPU."
        )
    if on_gpu and "nccl" in transport:
        options = {"device_id": device, **options}
    # Gloo cannot be interrupted while it connects, and giving up would leave its thread behind. So
    # wait until all ranks are here before starting it.
    if store.add("ready", 1) == info.world_size:
        store.set("go", "")
    store.wait(["go"], timeout)

    def start() -> dist.ProcessGroup:
        place: dict[str, Any] = {"rank": info.rank, "world_size": info.world_size}
        dist.init_process_group(transport, store=store, timeout=timeout, **place, **options)
        assert dist.group.WORLD
        return dist.group.WORLD

    if on_gpu or transport != "gloo":
        return start()
    # Any use of the context's store raises once the job has failed.
    return call_abandonably(start, lambda waited: store.check(["go"]), ending.destroy)
