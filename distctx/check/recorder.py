"""The `Observer` of a rank that `distctx check` has started."""

from __future__ import annotations

import contextlib
import os
import random
import sys
import time
import urllib.parse
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import attrs
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook as after_each_step
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_each_step

from distctx._adapters import dispatch, dtensors, opaque
from distctx._internal import frames, observer, random_state
from distctx.check.feeding import LoaderObserver
from distctx.check.records import Plan, Sketches, Update, UpdateKey, size_of, sketches_of
from distctx.checkpoint import locations
from distctx.collectives.objects import digest_of
from distctx.training.engine import Engine
from distctx.training.options import parameters_of

T = TypeVar("T")
_HALVES = (torch.float16, torch.bfloat16)
#: How many levels of attributes are searched below each of the script's variables.
_DEPTH = 2


@attrs.define
class _Trained:
    """A model that the script trains, through an engine or with a plain optimizer.

    Attributes:
        index: How many models were trained or prepared before this one.
        optimizers: The model's optimizers.
        parameters: Returns the model's parameters, each with its name.
        weights: Returns sketches of the unsharded parameters. Calling it is collective.
        count: How many updates the model has made.
        latest: The sketches after the last of those updates.
    """

    index: int
    optimizers: Sequence[Optimizer]
    parameters: Callable[[], Iterable[tuple[str, Any]]]
    weights: Callable[[], Sketches]
    count: int = 0
    latest: Sketches | None = None


class Recorder(LoaderObserver):
    """Carries out a `Plan` in one rank, and fills in the rank's `Record`.

    Args:
        plan: The run's plan.
        root: The folder below which the run may write.
        stop: Ends the run.
    """

    def __init__(self, plan: Plan, root: Path, stop: Callable[[], NoReturn]) -> None:
        super().__init__(plan)
        self._root, self._stop = root, stop
        #: The model whose gradients are to be recorded at the next optimizer step.
        self._updating: _Trained | None = None
        #: Keyed by the `id` of an engine's tracker, or of a plain optimizer. The engine or the
        #: optimizer is kept too, so that the `id` stays unique.
        self._trained: dict[int, tuple[Any, _Trained]] = {}
        self._layer_names: dict[int, str] = {}
        self._due, self._last_time = list(plan.due), time.monotonic()
        self._plain_update = contextlib.ExitStack()

    def start(self, rank: int) -> None:
        """Watch this process from now on."""
        observer.current = self
        # A script that sets no seed then starts alike in each run, and still differs by rank.
        random_state.seed_all(random_state.derive_seed(rank))
        torch.compiler.set_stance("force_eager")
        register_module_forward_hook(self._note_layer)
        before_each_step(self._before_step)
        after_each_step(lambda *_: self._plain_update.close())
        if self._plan.is_survey or self._plan.fixes_noise:
            # Printing a tensor pops the mode for a moment. torch 2.6 then frees a mode that nothing
            # else refers to, and crashes when it puts it back.
            self._mode = dispatch.intercepting(self._noise.handle)
            self._mode.__enter__()

    # Calls from the engine and from checkpoints

    def prepared(self, engine: Any, steps: Any) -> None:
        """See `Observer.prepared`."""
        strategy, model = steps.strategy, engine.module
        for name, layer in model.named_modules():
            self._layer_names[id(layer)] = f"{name or 'the model'} ({type(layer).__name__})"
        if not strategy.optimizers:
            return
        if not self.record.strategy:
            self.record.data_parallel = tuple(steps.group.members)
            self.record.strategy = type(strategy).__name__
        self.record.has_own_parameters |= bool(strategy.layout.own)
        self.record.is_low_precision |= strategy.precision != "fp32"

        def weights() -> Sketches:
            buffers = {name.rpartition(".")[2] for name, _ in model.named_buffers()}
            pairs = ((n, w) for n, w in engine.full_weights() if n.split(".")[-1] not in buffers)
            return {n: s for name, w in pairs for n, s in sketches_of({name: w}).items()}

        trained = _Trained(len(self._trained), strategy.optimizers, model.named_parameters, weights)
        self._trained[id(steps)] = engine, trained
        if self._plan.perturbation:
            with engine.editing():
                self._perturb(trained)

    @contextlib.contextmanager
    def updating(self, steps: Any, has_closure: bool) -> Iterator[None]:
        """See `Observer.updating`."""
        engine, trained = self._trained[id(steps)]
        has_gradients = steps.strategy.exposes_gradients and not has_closure
        with self._recording(trained, has_gradients) as update:
            yield
            update.loss, update.norm = engine.loss, engine.grad_norm

    def window_length(self, length: int) -> int:
        """See `Observer.window_length`."""
        self.record.windows.append(length)
        theirs = self._plan.replays[0].windows if self._plan.replays else []
        return theirs[min(len(self.record.windows), len(theirs)) - 1] if theirs else length

    def location(self, location: T, is_read: bool = False) -> T | str:
        """See `Observer.location`. A location outside the run's own folder is redirected there."""
        path = locations.local_path(location)  # type: ignore[arg-type]
        if path and Path(path).resolve().is_relative_to(self._root):
            return location
        parts = str(Path(path).resolve() if path else location).split("/")
        moved = self._root.joinpath("saved", *(urllib.parse.quote(part) for part in parts))
        return str(moved) if moved.exists() or not is_read else location

    def answer(self, question: str, answer: bool) -> bool:
        """See `Observer.answer`. The answer must not depend on the clock, or runs would differ."""
        count = self.record.count
        if question == "requested":
            self.record.asks_for_preemption = True
            return self._plan.preempted is not None and count >= self._plan.preempted
        was_due, self._due = self._due, [each for each in self._due if each > count]
        return was_due != self._due

    def saving(self, step: int, background: bool) -> bool:
        """See `Observer.saving`. A run may be stopped at once, so no save is in the background."""
        self.record.saves[step] = self.record.count
        return False

    def restored(self, step: int | None) -> None:
        """See `Observer.restored`."""
        self.record.restored.append(step)

    # Updates

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        """The hook before any optimizer's step. In a script with no engine, a step is an update."""
        if not self.record.strategy:
            if id(optimizer) not in self._trained:
                self._trained[id(optimizer)] = optimizer, self._plain(optimizer)
            recording = self._recording(self._trained[id(optimizer)][1], has_gradients=True)
            self._plain_update.enter_context(recording)
        if self._updating and not self.record.pending.gradients:
            named = self._updating.parameters()
            self.record.pending.gradients = sketches_of({name: each.grad for name, each in named})

    def _plain(self, optimizer: Optimizer) -> _Trained:
        """Describe the model of an optimizer that has no engine, with the script's own names."""
        found = (_weights_in(*each, ()) for each in _script_variables())
        names = {id(tensor): name for named in found for name, tensor in named.items()}
        every = enumerate(parameters_of([optimizer]))
        named = {names.get(id(p), f"parameter {index}"): p for index, p in every}
        trained = _Trained(len(self._trained), [optimizer], named.items, lambda: sketches_of(named))
        if self._plan.perturbation:
            with torch.no_grad():
                self._perturb(trained)
        return trained

    @contextlib.contextmanager
    def _recording(self, trained: _Trained, has_gradients: bool) -> Iterator[Update]:
        """Record the update that is made inside the `with` block, or stop the run before it."""
        if trained.count == self._plan.updates:
            self._stop()
        update, key = self.record.pending, UpdateKey(trained.count + 1, trained.index)
        groups = [group for each in trained.optimizers for group in each.param_groups]
        # A script may scale its learning rate by the number of ranks.
        theirs = self._plan.replays[0].updates.get(key) if self._plan.replays else None
        for group, settings in zip(groups, theirs.settings if theirs else (), strict=False):
            group.update(settings)
        update.settings = list(map(_settings_of, groups))
        update.before = trained.latest or trained.weights()
        self._note_variables(trained)
        self._updating = trained if has_gradients else None
        yield update
        update.after = trained.latest = trained.weights()
        self.record.updates[key], self.record.pending = update, Update()
        trained.count, self._updating = key.number, None
        if not key.model:
            seconds, self._last_time = time.monotonic() - self._last_time, time.monotonic()
            self.record.seconds_per_update = min(self.record.seconds_per_update, seconds)

    def _note_variables(self, trained: _Trained) -> None:
        owned = {id(p) for _, each in self._trained.values() for _, p in each.parameters()}
        shapes = [each.shape for _, each in trained.parameters()]
        self.record.shapes.update(map(tuple, shapes))
        for name, value in _script_variables():
            found = _weights_in(name, value, shapes).items()
            outside = {key: tensor for key, tensor in found if id(tensor) not in owned}
            self.record.pending.outside.update(sketches_of(_shards_of(outside)))
            if state := _generator_state(value):
                self.record.pending.generators[name] = state
        self._noise.record_generators()

    def _perturb(self, trained: _Trained) -> None:
        """Change each weight by about a rounding error, for a control run."""
        for _, parameter in trained.parameters():
            if parameter.requires_grad and not opaque.is_opaque(parameter):
                own = dtensors.local(parameter.detach())
                wave = torch.arange(own.numel(), device="cpu").mul(1.7).sin().view(own.shape)
                own.mul_(wave.mul(self._plan.perturbation).add(1).to(own.device))

    def _note_layer(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        """The forward hook of every module. It adds up the inputs and outputs of leaf modules."""
        given = inputs[0] if inputs else None
        are_plain = type(given) is type(output) is torch.Tensor and not output.is_meta
        if are_plain and torch.is_grad_enabled() and next(layer.children(), None) is None:
            assert given is not None
            self.record.pending.shape = self.record.pending.shape or tuple(given.shape)
            self.record.is_low_precision |= output.dtype in _HALVES
            name = self._layer_names.get(id(layer), type(layer).__name__)
            before = self.record.pending.layers.get(name, (0.0, 0.0))
            self.record.pending.layers[name] = (
                before[0] + size_of(given),
                before[1] + size_of(output),
            )


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    names = ("lr", "momentum", "betas", "eps", "weight_decay")
    own = {name: group[name] for name in names if name in group}
    return {name: float(each) if torch.is_tensor(each) else each for name, each in own.items()}


# Finding the weights and the random generators that a script keeps in its own variables.


def _script_variables() -> Iterator[tuple[str, Any]]:
    """The variables of the running functions, and the attributes of the script's own objects."""
    seen: set[int] = set()

    def visit(names: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
        for name, value in list(names.items()):
            if id(value) not in seen and not name.startswith("__"):
                seen.add(id(value))
                yield prefix + name, value
                if depth and _is_users(type(value)) and not issubclass(type(value), nn.Module):
                    yield from visit(getattr(value, "__dict__", {}), f"{prefix}{name}.", depth - 1)

    for frame in reversed(list(frames.user_frames(sys._getframe()))):
        yield from visit(dict(frame.f_locals), "", _DEPTH)


def _weights_in(name: str, value: Any, shapes: Collection[Any]) -> dict[str, torch.Tensor]:
    """A variable's parameters, or its tensors if they look like a copy of a model with `shapes`."""
    kind = type(value)
    if issubclass(kind, (Engine, nn.Module)):
        named = dict((value.module if issubclass(kind, Engine) else value).named_parameters())
    elif issubclass(kind, nn.Parameter):
        named = {"data": value}
    elif issubclass(kind, (dict, list, tuple)) and len(value) <= 4 * len(shapes):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        named = {key: each for key, each in pairs if torch.is_tensor(each)}
        named = named if {each.shape for each in named.values()} >= set(shapes) else {}
    else:
        return {}
    return {f"{name}.{key}": tensor for key, tensor in named.items()}


def _shards_of(named: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """This rank's shard of each tensor. Gathering could hang if another rank lacks the variable.

    The name includes the shard's shape, so that it is not compared with a shard of another size.
    """
    shards = {name: dtensors.local(tensor.detach()) for name, tensor in named.items()}
    return {f"{name} {list(shard.shape)}": shard for name, shard in shards.items()}


def _generator_state(value: Any) -> str | None:
    """For a generator of torch, NumPy or Python, its library and a digest of its state."""
    kind, numpy = type(value), sys.modules.get("numpy.random")
    if issubclass(kind, torch.Generator):
        state = value.get_state().tolist()
    elif kind is random.Random:
        state = value.getstate()
    elif numpy and kind in (numpy.Generator, numpy.RandomState):
        state = value.bit_generator.state if kind is numpy.Generator else value.get_state()
    else:
        return None
    return f"{kind.__module__} {digest_of(repr(state).encode())}"


def _is_users(kind: type) -> bool:
    """Whether the class is from the script or its project, or is a library's weight average."""
    path = getattr(sys.modules.get(kind.__module__), "__file__", None) or os.__file__
    return not (frames.is_library(path) or frames.is_ours(path)) or hasattr(kind, "copy_to")
