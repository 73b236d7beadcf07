"""The arguments of `prepare`, and the checks on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import nn
from torch.optim import Optimizer

from distctx.errors import UsageError


def parameters_of(optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
    """Every parameter that any of `optimizers` holds."""
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]


class CombinedOptimizer(Optimizer):
    """Presents several optimizers as one, to a loss scaler or to DeepSpeed, which accept only one.

    It has parameter groups of its own, so changes to them never reach the user's optimizers.

    Args:
        optimizers: The optimizers that `step` steps, in order.
        parameters: The parameters whose gradients a scaler should unscale and check.

    Attributes:
        has_stepped: Whether `step` was called. It shows whether a scaler has skipped the step,
            without a read from the device.
    """

    def __init__(self, optimizers: Sequence[Optimizer], parameters: list[torch.Tensor]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self.optimizers = optimizers
        self.has_stepped = False

    def step(self, closure: Any = None) -> Any:
        """Step each of the optimizers."""
        for optimizer in self.optimizers:
            optimizer.step()
        self.has_stepped = True


class _Default(str):
    """A default value that equals the plain string, but shows that the caller did not pass it.

    A DeepSpeed config may override a default, but not what the caller has passed.
    """


DEFAULT_PRECISION: str = _Default("fp32")
#: What autocast computes in, for each value of `precision`.
AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
#: Options that only tune DDP, and do not change the result. Every backend accepts them, so that a
#: script runs unchanged.
DDP_TUNING = {"bucket_cap_mb", "find_unused_parameters", "gradient_as_bucket_view", "static_graph"}


def as_list(given: Any) -> list[Any]:
    """Turn an argument that is None, a single object or a list of objects into a list."""
    if isinstance(given, (list, tuple)):
        return list(given)
    return [] if given is None else [given]


@attrs.frozen
class LoopOptions:
    """The arguments of `prepare` that the engine handles itself, under every strategy."""

    scheduler: Any = None
    nonfinite: str = "skip"
    compare_weights: bool = True
    outside_gradients: str | None = None

    def __attrs_post_init__(self) -> None:
        if self.nonfinite not in ("skip", "raise", "apply"):
            raise UsageError(
                f"nonfinite={self.nonfinite!r} is unknown. Use 'skip', 'raise' or 'apply'."
            )
        if self.outside_gradients not in (None, "keep", "drop"):
            raise UsageError(
                f"outside_gradients={self.outside_gradients!r} is unknown. Use 'keep' or 'drop'."
            )

    @classmethod
    def taken_from(cls, options: dict[str, Any]) -> LoopOptions:
        """Remove these arguments from `options`, and return them."""
        return cls(**{key: options.pop(key) for key in attrs.fields_dict(cls) if key in options})


def check_options(model: Any, clip_norm: float | None, precision: str) -> None:
    """Raise `UsageError` for a model or an option that no strategy could train with."""
    if not isinstance(model, nn.Module) or isinstance(model, nn.parallel.DistributedDataParallel):
        raise UsageError(
            f"prepare got {type(model).__name__}. Pass a plain nn.Module, which prepare wraps by "
            "itself."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise UsageError("this model has lazy parameters. Run one batch through it first.")
    if precision not in AUTOCAST:
        raise UsageError(f"precision={precision!r} is unknown. Use one of {', '.join(AUTOCAST)}.")
    if clip_norm is not None and not (isinstance(clip_norm, (int, float)) and clip_norm > 0):
        raise UsageError(f"clip_norm={clip_norm!r} is not above zero. Use None for no clipping.")


def check_dtype(dtype: object) -> None:
    """Raise `UsageError` for a `dtype=` that parameters cannot be cast to."""
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UsageError(
            f"dtype={dtype!r} is not a floating-point dtype. Pass one such as torch.float32."
        )


def check_trainable(model: nn.Module) -> None:
    """Raise `UsageError` if all of the model's parameters are frozen."""
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UsageError(
            "this model has nothing to train, because none of its parameters requires a gradient. "
            "To use it frozen, call prepare with no optimizer."
        )


def check_optimizers(model: nn.Module, optimizers: Sequence[Any]) -> None:
    """Raise `UsageError` unless the optimizers hold only the model's parameters, each once."""
    for optimizer in optimizers or [None]:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise UsageError(
                f"optimizer={optimizer!r} is not a torch optimizer. Pass one to prepare."
            )
    own = set(map(id, model.parameters()))
    held = [set(map(id, parameters_of([optimizer]))) for optimizer in optimizers]
    if not all(each <= own for each in held):
        raise UsageError(
            "the optimizer holds parameters that are not the model's, so their gradients would not "
            "be averaged over the ranks. Put them in the model, and make a new optimizer for each "
            "prepare."
        )
    if sum(map(len, held)) > len(set().union(*held)):
        raise UsageError(
            "two of the optimizers hold the same parameter, which would be updated twice. Give "
            "each parameter to one of them."
        )


def check_schedulers(schedulers: Sequence[Any], optimizers: Sequence[Any]) -> None:
    """Raise `UsageError` for a scheduler that the engine could not step."""
    for scheduler in schedulers:
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            raise UsageError(
                "ReduceLROnPlateau needs a metric, which the engine does not have. Do not pass it "
                "to prepare, and step it yourself."
            )
        if not hasattr(scheduler, "step") and not callable(scheduler):
            raise UsageError(
                f"scheduler={scheduler!r} has no step(). Pass a scheduler, or a function that "
                "makes one from the optimizer."
            )
        if optimizers and getattr(scheduler, "optimizer", optimizers[0]) not in optimizers:
            raise UsageError(
                "the scheduler belongs to another optimizer. Build it on the optimizer that you "
                "pass to prepare."
            )
