"""The training step that every backend offers."""

from __future__ import annotations

import contextlib
import itertools
import logging
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import nn

from distctx._internal.stateful import Stateful
from distctx.collectives.call import Call, collective
from distctx.collectives.group import Group
from distctx.errors import CheckpointError, UsageError
from distctx.training import named_state
from distctx.training.models import to_device, unwrap
from distctx.training.named_state import NamedOptimizer

logger = logging.getLogger("distctx")

T = TypeVar("T")


class _Default(str):
    """Equal to what a caller could pass, but told apart from it, so that a config may decide."""


DEFAULT_PRECISION: str = _Default("fp32")
AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def check_options(
    group: Group, model: Any, scheduler: Any, clip_norm: float | None, precision: str
) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, nn.parallel.DistributedDataParallel):
        raise UsageError(
            f"prepare got {type(model).__name__}. Pass a plain nn.Module; it wraps it."
        )
    if precision not in AUTOCAST:
        raise UsageError(f"precision={precision!r} is unknown. Use one of {', '.join(AUTOCAST)}.")
    if precision == "fp16" and group.device.type != "cuda":
        raise UsageError(f"precision='fp16' needs CUDA, not {group.device}. Use 'bf16'.")
    if clip_norm is not None and not (isinstance(clip_norm, (int, float)) and clip_norm > 0):
        raise UsageError(f"clip_norm={clip_norm!r} is not above zero. Use None for no clipping.")
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        raise UsageError("ReduceLROnPlateau needs a metric. Step it yourself, outside prepare.")


def check_optimizer(model: nn.Module, optimizer: Any, scheduler: Any) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"optimizer={optimizer!r} is not a torch optimizer. Pass one to prepare.")
    own = set(map(id, model.parameters()))
    if any(id(p) not in own for group in optimizer.param_groups for p in group["params"]):
        raise UsageError(
            "the optimizer holds parameters that are not the model's, whose gradients no rank "
            "would share. Put them in the model, and make a new optimizer for each prepare."
        )
    if getattr(scheduler, "optimizer", optimizer) is not optimizer:
        raise UsageError("the scheduler belongs to another optimizer. Build it on this one.")


def gradient_norm(parameters: Iterable[torch.Tensor]) -> torch.Tensor:
    return nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])


class Engine(ABC):
    """A model with its optimizer and scheduler. Every rank must run the same steps.

    Attributes:
        module: the plain model. Under ZeRO-3 its parameters are empty until the block ends.
        optimizer: for reading or setting `param_groups`; `step` and `zero_grad` are the engine's.
        updates: how many windows have ended.
    """

    module: nn.Module
    optimizer: torch.optim.Optimizer
    _named: NamedOptimizer

    def __init__(self, group: Group, model: nn.Module, precision: str, window: int | None) -> None:
        self.module = unwrap(model)
        self.updates = 0
        self._group, self._dtype = group, AUTOCAST[precision]
        self._scheduler: Any = None
        self._scaler: Any = None
        self._norm: Any = None
        self._evaluated: nn.Module | None = None
        #: A config's accumulation steps, which a plain loop then follows.
        self._configured = window
        self._position, self._length = 0, window or 1
        self._accumulating = self._has_gradients = self._batch_has_gradients = False
        #: A window has been read from the loader, and not applied.
        self._unused_batches = False

    @property
    def grad_norm(self) -> float | None:
        """The last update's gradient norm, before clipping."""
        return None if self._norm is None else float(self._norm)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._group.device.type != "cpu":  # as DDP does
            args, kwargs = to_device((args, kwargs), self._group.device)
        if self._evaluated is not None:
            return self._evaluated(*args, **kwargs)
        return self._forward(args, kwargs)

    def backward(self, loss: torch.Tensor) -> None:
        """Add this batch's share of the window's mean gradient."""
        self._group.check_open("engine.backward")
        self._backward(loss if self._length == 1 else loss / self._length)
        self._has_gradients = self._batch_has_gradients = True

    def step(self) -> bool:
        """Call after every batch. At a window's end it updates the model and returns true."""
        self._group.check_open("engine.step")
        # Ranks share gradients in a window's last backward pass. Without it there is no update.
        updating = self._at_boundary and self._batch_has_gradients
        if updating:
            if self._update() and self._scheduler is not None:
                self._scheduler.step()
            self.updates += 1
            self._has_gradients = self._unused_batches = False
        elif self._at_boundary:
            warnings.warn(
                "engine.step() made no update, because this batch had no engine.backward(loss). "
                "Call that in place of loss.backward(); to skip a batch, skip step() too.",
                stacklevel=2,
            )
            self._drop_window()
        self._batch_has_gradients = False
        if not self._accumulating:
            self._position = (self._position + 1) % self._length
        return updating

    def accumulate(self, batches: Iterable[T], steps: int) -> Iterator[T]:
        """Yield `batches`, updating once every `steps` of them and after the last."""
        if not isinstance(steps, int) or steps < 1:
            raise UsageError(f"accumulate got steps={steps!r}. Give a whole number from 1.")
        if self._configured not in (None, steps):
            raise UsageError(
                f"accumulate got steps={steps}, but the DeepSpeed config has "
                f"gradient_accumulation_steps={self._configured}. Make them equal, or drop one."
            )
        return self._windows(iter(batches), steps)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[nn.Module]:
        """Collective. Yields the model in eval mode, for any number of batches on each rank."""
        self._meet("engine.evaluating()")
        model = self._whole_model()
        modes = [(module, module.training) for module in model.modules()]
        outer, self._evaluated = self._evaluated, model.eval()
        try:
            with torch.no_grad(), self._autocast():
                yield model
        finally:
            self._evaluated = outer
            for module, training in modes:
                module.training = training

    def full_state_dict(self) -> dict[str, Any] | None:
        """Collective: a CPU copy of the plain model's state on the leader, and None elsewhere."""
        self._meet("engine.full_state_dict()")
        leads, weights, copies = self._group.rank == 0, self._weights(), {}
        for value in weights.values():
            if id(value) not in copies:  # tied weights stay one tensor
                found = named_state.whole(value)
                if leads and isinstance(found, torch.Tensor):
                    found = found.detach().to("cpu", copy=True)
                copies[id(value)] = found if leads else None
        return {name: copies[id(value)] for name, value in weights.items()} if leads else None

    def train(self, mode: bool = True) -> Engine:
        self.module.train(mode)
        return self

    def eval(self) -> Engine:
        return self.train(False)

    # What a backend supplies

    @abstractmethod
    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

    @abstractmethod
    def _backward(self, loss: torch.Tensor) -> None: ...

    @abstractmethod
    def _update(self) -> bool:
        """Clip, update and zero the gradients. False if an overflow skipped the update."""

    @abstractmethod
    def _drop_gradients(self) -> None: ...

    def _whole_model(self) -> nn.Module:
        return self.module

    def _weights(self) -> dict[str, Any]:
        return named_state.model_state(self.module)

    def _optimizer_state(self) -> dict[str, Any]:
        return self._named.capture()

    def _load_tensors(self, weights: Mapping[str, Any], optimizer: Mapping[str, Any]) -> None:
        named_state.load_model(self.module, weights)
        self._named.load(optimizer)

    # Shared by all backends

    @property
    def _at_boundary(self) -> bool:
        return self._position == self._length - 1

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self._dtype is None:
            return contextlib.nullcontext()
        return torch.autocast(self._group.device.type, self._dtype)

    def _take_scheduler(self, scheduler: Any) -> None:
        """A function is called with the optimizer, which a config may have made."""
        built = scheduler is None or hasattr(scheduler, "step")
        self._scheduler = scheduler if built else scheduler(self.optimizer)

    @collective
    def _meet(self, what: str) -> None:
        with Call(self._group, what) as call:
            call.exchange()

    def _windows(self, batches: Iterator[T], steps: int) -> Iterator[T]:
        try:
            self._accumulating = True
            while window := list(itertools.islice(batches, steps)):
                self._drop_window()
                self._unused_batches = True
                for position, batch in enumerate(window):
                    self._position, self._length = position, len(window)
                    yield batch
            self._unused_batches = False
        finally:
            self._accumulating = False
            self._position, self._length = 0, self._configured or 1
            self._drop_window()

    def _drop_window(self) -> None:
        if self._has_gradients and self._group.is_open:
            self._drop_gradients()
        self._has_gradients = self._batch_has_gradients = False

    def __distctx_stateful__(self) -> Stateful:
        return Stateful("engine", self._capture, self._check, self._load)

    def _capture(self) -> dict[str, Any]:
        if self._has_gradients or (self._unused_batches and self._accumulating):
            raise CheckpointError(
                "the engine is in the middle of a window, whose gradients would be lost. Save "
                "when engine.step() returns true"
            )
        if self._unused_batches:
            logger.warning(
                "the loop was left in the middle of a window, so a resumed run will skip that "
                "window's batches. Leave it when engine.step() returns true."
            )
        return {
            "model": self._weights(),
            "optimizer": self._optimizer_state(),
            "scheduler": self._scheduler and self._scheduler.state_dict(),
            "scaler": self._scaler and self._scaler.state_dict(),
            "updates": self.updates,
        }

    def _check(self, saved: Mapping[str, Any]) -> None:
        named_state.check_weights(self._weights(), saved["model"])
        self._named.check(saved["optimizer"])
        if (self._scheduler is None) != (saved["scheduler"] is None):
            has = "checkpoint" if self._scheduler is None else "engine"
            raise CheckpointError(f"only the {has} has a scheduler")

    def _load(self, saved: Mapping[str, Any]) -> None:
        self._unused_batches = False
        self._drop_window()
        self._load_tensors(saved["model"], saved["optimizer"])
        for part, key in ((self._scheduler, "scheduler"), (self._scaler, "scaler")):
            if part is not None and saved[key]:
                part.load_state_dict(saved[key])
        self.updates = saved["updates"]
