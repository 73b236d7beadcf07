"""`Engine`: the training step, with the same methods under every backend."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, TypeVar

import torch
from torch import nn

from distctx._adapters import module_private
from distctx._internal import observer
from distctx._internal.stateful import INTERRUPTED, Stateful
from distctx.collectives import leader, objects
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.errors import CheckpointError, UsageError
from distctx.training.loop.accumulation import Accumulation, SizedAccumulation
from distctx.training.loop.tracker import LoopTracker
from distctx.training.loop.window import Phase
from distctx.training.model import replicas
from distctx.training.model.wrappers import to_device, unwrap
from distctx.training.options import LoopOptions, as_list, check_dtype
from distctx.training.state import named_state, parts
from distctx.training.state.deferred import Deferred, whole
from distctx.training.state.named_state import once_for_tied
from distctx.training.strategy import Scope, Strategy

T = TypeVar("T")
_LOAD = "engine.load_full_state_dict()"


class Engine:
    """Trains a model with its optimizer and scheduler. `ctx.prepare` returns an engine.

    For each batch, call `backward` and then `step`. The batches that make up one optimizer update
    are called an *accumulation window*, or just a window. A window is a single batch, unless you
    loop over `accumulate`. Every rank must make the same number of updates.

    An engine that was prepared without an optimizer is *frozen*. You can call it, and gradients
    flow through it to its inputs, but `backward`, `step` and `accumulate` raise an error.

    Attributes:
        module: The model itself, without wrappers such as `torch.compile`'s. Its parameters are
            DTensors under FSDP and empty under ZeRO-3, except inside `evaluating` and `editing`,
            and once the model has been gathered at the end of the `with` block.
        data_parallel: A context over the ranks that get different batches. Use it to load data and
            to reduce metrics. It is the context on which you called `prepare`, unless tensor or
            pipeline parallelism divides the model among that context's ranks.
        optimizer: The optimizer, or the list of optimizers. Use it to read or set `param_groups`.
        scheduler: The learning-rate scheduler, the list of schedulers, or None.
    """

    def __init__(
        self, callers: Group, scope: Scope, strategy: Strategy, optimizer: Any, options: LoopOptions
    ) -> None:
        self._group, self._strategy = callers, strategy
        self.data_parallel = strategy.ctx
        self._tracker = LoopTracker(scope, strategy, options)
        self._updater = self._tracker.updater
        self.module: nn.Module = unwrap(strategy.model)
        self.optimizer: Any = _one_or_list(list(strategy.optimizers), optimizer)
        self.scheduler: Any = _one_or_list(self._updater.schedulers.all, options.scheduler)
        self._export = scope.export
        if strategy.optimizers:
            scope.engines.add(self._tracker)
        observer.current.prepared(self, self._tracker)

    @property
    def updates(self) -> int:
        """The number of updates so far, including skipped ones. A checkpoint restores it."""
        return self._updater.count

    @property
    def will_update(self) -> bool:
        """Whether this batch is the last of its accumulation window, so that `step` will update."""
        self._tracker.settle()
        return self._tracker.window.role.last

    @property
    def grad_norm(self) -> float | None:
        """The norm of the last update's gradient, before clipping.

        It is None before the first update. Reading it waits for the device.
        """
        return None if self._updater.norm is None else float(self._updater.norm)

    @property
    def loss(self) -> float | None:
        """The last update's loss, as the weighted mean over its batches on all ranks.

        It is None if none of that update's backward passes was made by `engine.backward`, or if all
        of its batches had weight 0. Reading it is not collective, so a single rank may do so, but
        it waits for the device.
        """
        return None if self._updater.loss is None else float(self._updater.loss)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Move the inputs to the device, and call the model under the engine's autocast.

        Args:
            *args: Passed to the model.
            **kwargs: Passed to the model.
        """
        if self._group.device.type != "cpu":
            args, kwargs = to_device((args, kwargs), self._group.device)
        return self._strategy.forward(*args, **kwargs)

    def backward(self, loss: torch.Tensor) -> None:
        """Accumulate this batch's gradients. Call it instead of `loss.backward()`.

        After the last batch of an accumulation window, the gradients are averaged over the ranks.

        Args:
            loss: The mean loss of the batch, computed with `engine(x)` or with the model itself. Do
                not divide it by the number of batches or of ranks, because the engine does that.
        """
        self._check_not_frozen("backward")
        self._tracker.backward(loss)

    def step(self) -> bool:
        """Finish a batch, and update the weights if it is the last of its accumulation window.

        Call it for every batch. An update clips the gradients, steps the optimizer and the
        scheduler, and zeroes the gradients.

        Returns:
            True if the window has ended with an update, even one that was skipped because its
            gradient was not finite. That is the moment to log, or to save a checkpoint.

        Raises:
            FloatingPointError: The gradient is not finite and `prepare` was given
                `nonfinite="raise"`, or 100 updates in a row have been skipped.
        """
        self._check_not_frozen("step")
        return self._tracker.step()

    def accumulate(
        self,
        batches: Iterable[T],
        steps: int | None = None,
        *,
        weight: Callable[[T], Any] | None = None,
    ) -> Iterator[T]:
        """Iterate over `batches` with gradient accumulation, so that `step` updates once a window.

        If the last accumulation window is short, its update averages over the batches that it has.
        A batch that you skip counts as a loss of zero. If you leave the loop before a window is
        complete, that window's gradients are discarded.

        Args:
            batches: This rank's batches, such as a loader. One window of them is read ahead.
            steps: The number of batches in a window. Leave it out for a loader with a
                `global_batch_size`, which decides that itself. With such a loader, `random`, NumPy
                and torch are seeded for each batch, and get their earlier state back when the loop
                ends.
            weight: A function that returns how much a batch counts, such as its number of tokens.
                The update then equals that of one big batch, made of the window's batches on all
                ranks. A batch of weight 0 adds nothing, even if its loss is NaN. Pass it on all
                ranks or on none. With a `global_batch_size`, the default is the number of samples
                in the batch.

        Returns:
            An iterator over the same batches. It has a length if `batches` has one.
        """
        self._check_not_frozen("accumulate")
        if steps is not None and (not isinstance(steps, int) or steps < 1):
            raise UsageError(
                f"accumulate got steps={steps!r}. Pass the number of batches in each update, as an "
                "integer of 1 or more."
            )
        if (configured := self._strategy.accumulation_steps) not in (None, steps):
            raise UsageError(
                f"accumulate got steps={steps}, but the DeepSpeed config has "
                f"gradient_accumulation_steps={configured}. Make them equal, or drop one."
            )
        if weight is not None and not callable(weight):
            raise UsageError(
                f"accumulate got weight={weight!r:.80}. Pass a function that takes a batch and "
                "returns how much it counts, such as weight=len."
            )
        kind = SizedAccumulation if isinstance(batches, Sized) else Accumulation
        return kind(self._tracker, batches, steps and observer.current.window_length(steps), weight)

    def discard(self) -> None:
        """Drop the gradients that have accumulated since the last update. Call it on every rank."""
        self._group.check_open("engine.discard")
        self._tracker.discard()

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Return the autocast context of `engine(x)`, for computing the loss or `model.loss(x)`."""
        return self._strategy.autocast()

    @contextlib.contextmanager
    def evaluating(self, gather: bool = True) -> Iterator[nn.Module]:
        """Yield the model in eval mode, under `no_grad` and autocast. Collective.

        Afterwards each module is back in the mode that it had before.

        Args:
            gather: Whether to gather the full weights of a sharded model, so that each rank may run
                any number of batches. Pass False for a model that does not fit on one device. All
                ranks must then run the same number of batches, which `ctx.padded` ensures.
        """
        what = "engine.evaluating()" if gather else "engine.evaluating(gather=False)"
        with self._without_gradients(what, gather) as model, self.autocast():
            modes = [(module, module.training) for module in model.modules()]
            # Autocast's cache would keep stale casts of any weight that the caller writes to.
            cached = torch.is_autocast_cache_enabled()
            torch.set_autocast_cache_enabled(False)
            # Without gathering, a sharded backend itself swaps and resizes the parameters.
            structure = module_private.Structure(model) if gather else None
            try:
                yield model.eval()
                if structure and (problem := _undo_changes_of(structure)):
                    raise UsageError(f"inside {what}, {problem}")
            finally:
                torch.set_autocast_cache_enabled(cached)
                # Restore the modes through `train`, because a model may override it to undo what
                # its `eval` has done. Parents come first, so each call only corrects the modules
                # that an earlier call has set wrongly.
                for module, training in modes:
                    if module.training != training:
                        module.train(training)
                for module, training in modes:  # an override may also set other modules' modes
                    module.training = training

    @contextlib.contextmanager
    def editing(self) -> Iterator[nn.Module]:
        """Yield the model with its full weights, under `no_grad`, for you to change. Collective.

        Afterwards every rank gets the leader's weights, so it is enough to edit them on the leader.
        You may change the values of parameters and buffers. Adding, replacing or resizing a layer
        or a parameter is undone, and raises a `UsageError`.
        """
        with self._without_gradients("engine.editing()", gather=True) as model:
            structure = module_private.Structure(model)
            yield model
            with Call(self._group, "the end of engine.editing()", patient=True) as call:
                call.exchange(problem=_undo_changes_of(structure))
            self._strategy.share_weights()

    def full_state_dict(self) -> dict[str, Any] | None:
        """Return a CPU copy of the full state dict on the leader, and None elsewhere. Collective.

        If the model is divided into parts, such as pipeline stages, all ranks that hold a part must
        call it, and the result has all parts. But if those parts have different parameters under
        the same name, the result has only the leader's part.
        """
        group, fetchers = self._weight_fetchers("engine.full_state_dict()")
        objects.named_barrier(group, "engine.full_state_dict()")

        def copy_to_leader(name: str, fetch: Callable[[], Any]) -> Any:
            value = fetch()  # every rank takes part in fetching it
            if self._group.rank != 0:
                return None
            return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value

        state = once_for_tied(copy_to_leader, fetchers)
        return state if self._group.rank == 0 else None

    def full_weights(self) -> Iterator[tuple[str, Any]]:
        """Yield each name in the state dict with its full tensor. Each item is a collective call.

        Every rank gets the tensors, one at a time, so the full model never has to fit in memory.
        Clone a tensor if you want to keep it, because it may share memory with the model.
        """
        group, fetchers = self._weight_fetchers("engine.full_weights()")
        for name, fetch in fetchers.items():
            objects.named_barrier(group, f"engine.full_weights() at {name}", patient=True)
            yield name, fetch()

    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        dtype: torch.dtype | None = None,
        max_shard_size: int | str = "5GB",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Write the model as safetensors files, gathering one tensor at a time. Collective.

        If the model has a `save_pretrained`, as those of transformers and PEFT do, the folder gets
        the files that this method would write. All ranks that hold a part of the model must call
        `export`, and the first of them writes all parts.

        Args:
            folder: A directory or a URL that the leader can reach. The weights of an earlier export
                in it are replaced, and unrelated files are left alone.
            dtype: The dtype to cast floating-point tensors to. The default keeps their own.
            max_shard_size: The largest size of one file, in bytes or as a string such as "5GB".
            storage_options: Passed to fsspec's file system, if `folder` is a URL.

        Raises:
            CheckpointError: The model could not be written. An earlier export is left intact.
        """
        self._group.check_open("engine.export")
        check_dtype(dtype)
        weights = self._strategy.weights()
        with self._strategy.naming_weights():
            self._export(
                self._strategy.holders,
                self.module,
                weights,
                observer.current.location(folder),
                dtype,
                max_shard_size,
                storage_options,
            )

    @collective
    def load_full_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Load a state dict, such as that of `full_state_dict`, on every rank. Collective.

        Args:
            state: A state dict of the unwrapped model. Only the leader's is read, so the other
                ranks may pass None.

        Raises:
            UsageError: The names or shapes in `state` do not match the model. The model has not
                been changed.
        """
        group, current = self._group, self._strategy.weights()
        with Call(group, _LOAD, patient=True) as call:
            are_alike = len(call.exchange({objects.fingerprint(list(current))}, set.union)) == 1
        if not are_alike:
            raise UsageError(
                f"{_LOAD} cannot load ranks that have parameters of their own under different "
                "names, because it sends the same tensors to every rank. Have each rank call "
                "load_state_dict(state, strict=False) inside engine.editing()."
            )
        shapes = leader.from_rank(group, 0, _LOAD, lambda: self._shapes_of(state, current))
        given: Any = state

        def fetch(name: str, dtype: torch.dtype) -> torch.Tensor:
            tensor = torch.zeros(shapes[name], dtype=dtype, device=group.device)
            if group.rank == 0:
                tensor.copy_(given[name].detach())
            objects.sync_params(group, tensor, 0, name)
            return tensor

        def defer(name: str, like: Any) -> Any:
            if name not in shapes:
                return self._strategy.ctx.broadcast(given[name] if group.rank == 0 else None)
            return Deferred(shapes[name], like.dtype, functools.partial(fetch, name, like.dtype))

        self._strategy.load_weights({name: defer(name, like) for name, like in current.items()})
        torch.clear_autocast_cache()
        self._updater.note_loaded_weights()

    def parameters(self) -> Iterator[nn.Parameter]:
        """Iterate over the model's parameters, as `engine.module.parameters()` does."""
        return self.module.parameters()

    def train(self, mode: bool = True) -> Engine:
        """Put the model in training mode, and return the engine.

        Args:
            mode: True for training mode, and False for eval mode.
        """
        self.module.train(mode)
        return self

    def eval(self) -> Engine:
        """Put the model in eval mode, and return the engine."""
        return self.train(False)

    def __distctx_stateful__(self) -> Stateful:
        return Stateful(
            "engine",
            self._capture_state,
            self._check_state,
            self._load_state,
            self.module,
            self._strategy.weights,
            is_sharded=not self._strategy.exposes_gradients,
            holders=self._strategy.holders,
            even_out=functools.partial(replicas.even_out, self._strategy)
            if self._updater.compares
            else None,
        )

    def _capture_state(self) -> dict[str, Any]:
        """The engine's part of a checkpoint. docs/format.md describes it."""
        strategy, tracker, window = self._strategy, self._tracker, self._tracker.window
        if self._updater.is_torn:
            raise CheckpointError(
                f"an update or a restore of the engine has been cut short, {INTERRUPTED}"
            )
        tracker.settle(needs_gradients=False)
        self._updater.readbacks.flush()
        is_in_its_loop = window.source is not None and window.phase is not Phase.TAKEN
        if window.has_gradients or (
            tracker.has_unused_batches and is_in_its_loop and not window.role.last
        ):
            raise CheckpointError(
                "the engine is in the middle of a window of gradient accumulation, whose gradients "
                "would be lost. Save when engine.step() returns true. To save when a signal comes, "
                "use ctx.watch_preemption(), and check its requested() at that point"
            )
        return {
            "model": strategy.weights(),
            "optimizer": _one_or_list(strategy.optimizer_states()),
            "scheduler": _one_or_list([each.state_dict() for each in self._updater.schedulers.all]),
            "scaler": strategy.scaler and strategy.scaler.state_dict(),
            "updates": self._updater.count,
        }

    def _check_state(self, saved: Mapping[str, Any]) -> None:
        """Raise `CheckpointError` unless `_load_state` can load `saved`."""
        strategy, schedulers = self._strategy, self._updater.schedulers.all
        saved = parts.own_part(strategy.holders, saved)
        named_state.check_weights(strategy.model, strategy.weights(), saved["model"])
        for part, own in (("optimizer", strategy.optimizers), ("scheduler", schedulers)):
            count = len(as_list(saved[part]))
            if bool(own) != bool(count):
                raise CheckpointError(f"only the {'engine' if own else 'checkpoint'} has a {part}")
            if len(own) != count:
                raise CheckpointError(
                    f"the engine has {len(own)} {part}s, and the checkpoint {count}"
                )
        strategy.check_optimizer_states(as_list(saved["optimizer"]))

    def _load_state(self, saved: Mapping[str, Any]) -> None:
        """Load what `_capture_state` has returned."""
        strategy, updater = self._strategy, self._updater
        saved = parts.own_part(strategy.holders, saved)
        self._tracker.restart()
        updater.count, updater.is_torn = saved["updates"], True
        updater.schedulers.are_watched = False
        strategy.load_weights(saved["model"])
        updater.note_loaded_weights()
        strategy.load_optimizer_states(as_list(saved["optimizer"]))
        for each, state in zip(updater.schedulers.all, as_list(saved["scheduler"]), strict=True):
            each.load_state_dict(state)
        if strategy.scaler and saved["scaler"]:
            strategy.scaler.load_state_dict(saved["scaler"])
        updater.is_torn = False
        torch.clear_autocast_cache()

    def _weight_fetchers(self, what: str) -> tuple[Group, dict[str, Any]]:
        """The ranks that gather the full state dict, and a function that fetches each entry.

        If the parts of the model have different parameters under one name, only this rank's part
        is fetched.
        """
        holders, weights = self._strategy.holders, self._strategy.weights()
        if holders.colliding or not holders.names_differ:
            fetchers = once_for_tied(lambda _, value: functools.partial(whole, value), weights)
            return self._group, fetchers
        fetch = functools.partial(parts.from_owner, holders, weights, what=what)
        return holders.group, {name: functools.partial(fetch, name) for name in holders.owners}

    def _shapes_of(self, state: Any, current: Mapping[str, Any]) -> dict[str, Any]:
        """Check that `state` fits the model, and return the shape of each parameter and buffer."""
        if not isinstance(state, Mapping):
            raise UsageError(
                f"{_LOAD} got {type(state).__name__} on the leader. Pass a state dict."
            )
        own = {name: state[name] for name in state if name not in self._strategy.holders.elsewhere}
        try:
            named_state.check_weights(self._strategy.model, current, own, "state dict")
        except CheckpointError as error:
            raise UsageError(f"{_LOAD} got a state that does not fit: {error}.") from None
        return {
            name: state[name].shape
            for name, like in current.items()
            if isinstance(like, (torch.Tensor, Deferred))
            and not name.endswith(module_private.EXTRA_STATE)
        }

    def _check_not_frozen(self, method: str) -> None:
        if not self._strategy.optimizers:
            raise UsageError(
                f"engine.{method}() needs an optimizer, and prepare got none, so this model is "
                "frozen. Pass an optimizer to prepare, or call the engine of the model that you "
                "train."
            )

    @contextlib.contextmanager
    def _without_gradients(self, what: str, gather: bool) -> Iterator[nn.Module]:
        objects.named_barrier(self._group, what)
        torch.clear_autocast_cache()
        weights = self._strategy.whole_weights() if gather else contextlib.nullcontext()
        was_evaluating, self._tracker.is_evaluating = self._tracker.is_evaluating, True
        try:
            with weights, torch.no_grad():
                yield self.module
        finally:
            self._tracker.is_evaluating = was_evaluating
            torch.clear_autocast_cache()


def _undo_changes_of(structure: module_private.Structure) -> str | None:
    """Undo any change to the model's structure. Returns the text of the error for it, or None."""
    if (change := structure.first_change()) is None:
        return None
    structure.restore()
    return (
        f"{change}, which the optimizer and the other ranks cannot follow, so that change has been "
        "undone. Change the model's structure before prepare, or after the block."
    )


def _one_or_list(values: list[Any], argument: Any = None) -> Any:
    """`values` if there are several or `argument` was a list, and else the only value or None."""
    if isinstance(argument, (list, tuple)) or len(values) > 1:
        return values
    return values[0] if values else None
