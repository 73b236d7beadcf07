"""The `Observer` of a rank that `distctx check` has started."""

from __future__ import annotations

import contextlib
import time
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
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
from distctx._internal import observer, random_state
from distctx.check import variables
from distctx.check.feeding import Feeding
from distctx.check.noise import Noise
from distctx.check.records import Plan, Record, Sketches, Update, UpdateKey, size_of, sketches_of
from distctx.checkpoint import locations
from distctx.collectives.objects import digest_of
from distctx.training.options import parameters_of

T = TypeVar("T")
_HALVES = (torch.float16, torch.bfloat16)


@attrs.define
class _Trained:
    """A model that the script trains, through an engine or with a plain optimizer.

    Attributes:
        index: How many were trained or prepared before it.
        optimizers: Its own.
        parameters: Returns them by name.
        weights: Returns their full values. It is collective.
        count: How many updates it has made.
        latest: Its parameters after the last of those.
    """

    index: int
    optimizers: Sequence[Optimizer]
    parameters: Callable[[], dict[str, Any]]
    weights: Callable[[], Sketches]
    count: int = 0
    latest: Sketches | None = None


class Recorder(observer.Observer):
    """Carries out a `Plan` in one rank, and fills its `Record`.

    Args:
        plan: The run's.
        root: The folder below which the run may write.
        stop: Ends the run.
    """

    def __init__(self, plan: Plan, root: Path, stop: Callable[[], NoReturn]) -> None:
        self.record = Record(data_parallel=range(plan.ranks))
        self._plan, self._root, self._stop = plan, root, stop
        self._coming = Update()
        #: The model whose gradients the next step of an optimizer shows.
        self._updating: _Trained | None = None
        #: By the `id` of an engine's `Steps` or of a plain optimizer, with that object's owner.
        self._trained: dict[int, tuple[Any, _Trained]] = {}
        self._has_engines = False
        self._layer_names: dict[int, str] = {}
        self._due, self._last_time = list(plan.due), time.monotonic()
        self._seeded: dict[str, str] = {}
        self._noise = Noise(self.record, lambda: self._coming, plan.is_tamed)
        self.feeding = Feeding(plan, self.record, self._note_batch)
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
        if self._plan.is_survey or self._plan.is_tamed:
            dispatch.intercepting(self._noise.handle).__enter__()

    # What the engine, the loader and checkpoints tell

    def prepared(self, engine: Any, steps: Any) -> None:
        """See `Observer.prepared`."""
        strategy, model = steps.strategy, engine.module
        for name, layer in model.named_modules():
            self._layer_names[id(layer)] = f"{name or 'the model'} ({type(layer).__name__})"
        if not strategy.optimizers:
            return
        if not self._has_engines:
            self.record.data_parallel = tuple(steps.group.members)
            self.record.strategy, self._has_engines = type(strategy).__name__, True
        self.record.has_own_parameters |= bool(strategy.layout.own)
        self.record.is_low_precision |= strategy.precision != "fp32"

        def weights() -> Sketches:
            buffers = {name.rpartition(".")[2] for name, _ in model.named_buffers()}
            pairs = ((n, w) for n, w in engine.full_weights() if n.split(".")[-1] not in buffers)
            return {n: s for name, w in pairs for n, s in sketches_of({name: w}).items()}

        def parameters() -> dict[str, Any]:
            return dict(model.named_parameters())

        trained = _Trained(len(self._trained), strategy.optimizers, parameters, weights)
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
        theirs = self._plan.like[0].windows if self._plan.like else []
        return theirs[min(len(self.record.windows), len(theirs)) - 1] if theirs else length

    def made_loader(self, loader: Any, train: bool) -> None:
        """See `Observer.made_loader`."""
        if train:
            self.feeding.add(loader)

    def limit(self, loader: Any) -> int | None:
        """See `Observer.limit`."""
        return self.feeding.limit(loader)

    def batches(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        """See `Observer.batches`."""
        return self.feeding.batches(loader, batches)

    def location(self, location: T, is_read: bool = False) -> T | str:
        """See `Observer.location`. All that is not below the run's own folder is moved there."""
        path = locations.local_path(location)  # type: ignore[arg-type]
        if path and Path(path).resolve().is_relative_to(self._root):
            return location
        parts = str(Path(path).resolve() if path else location).split("/")
        moved = self._root.joinpath("saved", *(urllib.parse.quote(part) for part in parts))
        return str(moved) if moved.exists() or not is_read else location

    def answer(self, question: str, answer: bool) -> bool:
        """See `Observer.answer`. It must not depend on the clock, or runs would differ."""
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
        """Any optimizer's step. In a script that has no engine, that is an update."""
        if not self._has_engines:
            if id(optimizer) not in self._trained:
                self._trained[id(optimizer)] = optimizer, self._plain(optimizer)
            self._plain_update.enter_context(self._recording(self._trained[id(optimizer)][1], True))
        if self._updating and not self._coming.gradients:
            named = self._updating.parameters().items()
            self._coming.gradients = sketches_of({name: each.grad for name, each in named})

    def _plain(self, optimizer: Optimizer) -> _Trained:
        found = (variables.weights_in(*each, ()) for each in variables.of_the_script())
        names = {id(tensor): name for named in found for name, tensor in named.items()}
        every = enumerate(parameters_of([optimizer]))
        named = {names.get(id(p), f"parameter {index}"): p for index, p in every}
        trained = _Trained(len(self._trained), [optimizer], named.copy, lambda: sketches_of(named))
        if self._plan.perturbation:
            with torch.no_grad():
                self._perturb(trained)
        return trained

    @contextlib.contextmanager
    def _recording(self, trained: _Trained, has_gradients: bool) -> Iterator[Update]:
        if trained.count == self._plan.updates:
            self._stop()
        update, key = self._coming, UpdateKey(trained.count + 1, trained.index)
        groups = [group for each in trained.optimizers for group in each.param_groups]
        # A script may scale its learning rate by the number of ranks.
        theirs = self._plan.like[0].updates.get(key) if self._plan.like else None
        for group, settings in zip(groups, theirs.settings if theirs else (), strict=False):
            group.update(settings)
        update.settings = list(map(_settings_of, groups))
        update.before = trained.latest or trained.weights()
        self._note_variables(trained)
        self._updating = trained if has_gradients else None
        yield update
        update.after = trained.latest = trained.weights()
        self.record.updates[key], self._coming, self._updating = update, Update(), None
        trained.count, self._noise.is_on = key.number, True
        if not key.model:
            seconds, self._last_time = time.monotonic() - self._last_time, time.monotonic()
            self.record.seconds_an_update = min(self.record.seconds_an_update, seconds)

    def _note_variables(self, trained: _Trained) -> None:
        owned = {id(p) for _, each in self._trained.values() for p in each.parameters().values()}
        shapes = [each.shape for each in trained.parameters().values()]
        self.record.shapes.update(map(tuple, shapes))
        for name, value in variables.of_the_script():
            found = variables.weights_in(name, value, shapes).items()
            outside = {key: tensor for key, tensor in found if id(tensor) not in owned}
            self._coming.outside.update(sketches_of(variables.shards_of(outside)))
            if state := variables.generator_state(value):
                self._coming.generators[name] = state
        for name, state in _global_generators().items():
            # In a tamed run, only what was drawn since the latest batch has seeded it counts.
            if not self._plan.is_tamed or self._seeded.get(name, state) != state:
                self._coming.generators[name] = state

    def _perturb(self, trained: _Trained) -> None:
        for parameter in trained.parameters().values():
            if parameter.requires_grad and not opaque.is_opaque(parameter):
                own = dtensors.local(parameter.detach())
                wave = torch.arange(own.numel(), device="cpu").mul(1.7).sin().view(own.shape)
                own.mul_(wave.mul(self._plan.perturbation).add(1).to(own.device))

    # Between updates

    def _note_batch(self, digest: str) -> None:
        self._coming.batches.append(digest)
        self._noise.is_on = True
        if self._plan.is_tamed and not any(f.is_global for f in self.record.feeds.values()):
            # One number for each batch, as mixup draws, is then the same on any number of ranks.
            state = torch.get_rng_state()
            random_state.seed_host(len(self.record.updates))
            torch.set_rng_state(state)
            self._seeded = _global_generators()

    def _note_layer(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        given = inputs[0] if inputs else None
        are_plain = type(given) is type(output) is torch.Tensor and not output.is_meta
        if are_plain and torch.is_grad_enabled() and next(layer.children(), None) is None:
            assert given is not None
            self._coming.shape = self._coming.shape or tuple(given.shape)
            self.record.is_low_precision |= output.dtype in _HALVES
            name = self._layer_names.get(id(layer), type(layer).__name__)
            before = self._coming.layers.get(name, (0.0, 0.0))
            self._coming.layers[name] = before[0] + size_of(given), before[1] + size_of(output)


def _settings_of(group: dict[str, Any]) -> dict[str, Any]:
    names = ("lr", "momentum", "betas", "eps", "weight_decay")
    own = {name: group[name] for name in names if name in group}
    return {name: float(each) if torch.is_tensor(each) else each for name, each in own.items()}


def _global_generators() -> dict[str, str]:
    states = random_state.capture(torch.device("cpu"))
    names = {"Python's random": "python", "np.random": "numpy"}
    return {name: digest_of(repr(states.get(key)).encode()) for name, key in names.items()}
