"""Reading a DeepSpeed config, and reconciling it with the arguments of `prepare`."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import torch

from distctx.backends.deepspeed import adapter
from distctx.errors import UsageError
from distctx.training.options import AUTOCAST, DEFAULT_PRECISION

Source = Mapping[str, Any] | str | os.PathLike[str]
Config = dict[str, Any]

_SECTIONS = ("bf16", "bfloat16", "fp16", "optimizer", "scheduler", "timers", "torch_autocast")
_COUNTS = ("gradient_accumulation_steps", "train_batch_size", "train_micro_batch_size_per_gpu")
_ADAM_PARAMS = {"adam_w_mode", "betas", "eps", "lr", "weight_decay"}
#: The sections that turn on DeepSpeed's own half precision, with the `precision` of each.
_HALF_MODES = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16"}
_DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


def read(source: Source) -> Config:
    """Read a config from a dict or a file, and check the types of the settings that we use."""
    where = "the DeepSpeed config"
    if isinstance(source, (str, os.PathLike)):
        where = os.fspath(source)
        config = _parse(Path(source).expanduser())
    else:
        config = copy.deepcopy(source)
    if not isinstance(config, Mapping):
        raise UsageError(f"{where} holds {type(config).__name__}. Give a JSON object or a dict.")
    config = _without_auto(config)
    for key in (*_SECTIONS, "zero_optimization"):
        if not isinstance(config.get(key, {}), dict):
            raise UsageError(f"{where} has {key}={config[key]!r}. Make it an object: {{...}}.")
        # The parser takes any bare word for a string, and "False" would then count as true.
        if not isinstance(enabled := config.get(key, {}).get("enabled", False), (bool, int)):
            raise UsageError(f"{where} has {key}.enabled={enabled!r}. Write true or false.")
    for key in _COUNTS:
        if type(config.get(key, 1)) is not int or config.get(key, 1) < 1:
            raise UsageError(f"{where} has {key}={config[key]!r}. Give a whole number from 1.")
    clipping = config.get("gradient_clipping", 0)
    if type(clipping) not in (int, float) or not clipping >= 0:
        raise UsageError(f"{where} has gradient_clipping={clipping!r}. Give a number from 0.")
    return config


def _parse(path: Path) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        keys = [key for key, _ in pairs]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise UsageError(f"{path} has the key {twice[0]!r} twice. Keep one.")
        return dict(pairs)

    hjson = adapter.import_package("hjson")  # DeepSpeed's parser: comments, trailing commas
    try:
        text = path.read_text(encoding="utf-8-sig")
        if not text.strip():
            raise UsageError(f"the DeepSpeed config {path} is empty. Write {{}} for the defaults.")
        return hjson.loads(text, object_pairs_hook=unique)
    except OSError as error:
        raise UsageError(f"cannot read the DeepSpeed config {path}: {error.strerror}.") from None
    except hjson.HjsonDecodeError as error:
        raise UsageError(
            f"{path}, line {error.lineno}, column {error.colno}: {error.msg}."
        ) from None
    except UnicodeError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def _without_auto(section: Mapping[str, Any]) -> Config:
    """Drop the "auto" values, which Hugging Face configs use for what the script decides."""
    return {
        key: _without_auto(value) if isinstance(value, Mapping) else value
        for key, value in section.items()
        if value != "auto"
    }


def _contradiction(argument: str, setting: str) -> UsageError:
    return UsageError(
        f"{argument} contradicts the DeepSpeed config, which has {setting}. Make them agree, or "
        "drop one."
    )


def refuse_both(config: Config, key: str, argument: Any) -> None:
    """Refuse an optimizer or a scheduler that is given to `prepare` and defined by the config."""
    if argument is not None and config.get(key):
        setting = f"{key}.type={config[key].get('type')!r}"
        raise _contradiction(f"{key}={type(argument).__name__}", setting)


def stage_of(config: Config | None, zero: int | None) -> int:
    """Return the stage that `zero` or the config names. The default is 2, or 0 with a config."""
    stated = (config or {}).get("zero_optimization", {}).get("stage")
    for name, stage in (("zero", zero), ("zero_optimization.stage", stated)):
        if stage is not None and (type(stage) is not int or not 0 <= stage <= 3):
            raise UsageError(f"{name}={stage!r} is not a ZeRO stage. Use 0, 1, 2 or 3.")
    if None not in (zero, stated) and zero != stated:
        raise _contradiction(f"zero={zero}", f"zero_optimization.stage={stated}")
    default = 2 if config is None else 0
    return next(stage for stage in (zero, stated, default) if stage is not None)


@attrs.frozen
class Plan:
    """A config and the arguments of `prepare`, reconciled."""

    #: The config to give DeepSpeed.
    config: Config
    stage: int
    #: The precision of autocast. It is "fp32" too if the config casts the model itself.
    autocast: str
    #: The config's number of accumulation steps, if it has one.
    window: int | None

    @property
    def half(self) -> torch.dtype | None:
        """The dtype to which DeepSpeed's own fp16 or bf16 mode casts the model, or None."""
        enabled = (key for key in _HALF_MODES if self.config.get(key, {}).get("enabled"))
        return next((AUTOCAST[_HALF_MODES[key]] for key in enabled), None)

    @property
    def offload_devices(self) -> set[str]:
        """Where parameters or optimizer state are offloaded to: "cpu", "nvme", or nowhere."""
        zero = self.config["zero_optimization"]
        sections = [zero.get(key) or {} for key in ("offload_optimizer", "offload_param")]
        devices = {str(section.get("device", "none")) for section in sections} - {"none"}
        return devices | ({"cpu"} if zero.get("cpu_offload") else set())


def plan(
    given: Config | None,
    zero: int | None,
    *,
    optimizer: Any,
    clip_norm: float | None,
    precision: str,
    world_size: int,
    on_cpu: bool,
) -> Plan:
    """Reconcile a config with the arguments of `prepare`. A contradiction is a `UsageError`."""
    stage, config = stage_of(given, zero), copy.deepcopy(given or {})
    refuse_both(config, "optimizer", optimizer)
    clipping = config.get("gradient_clipping")
    if None not in (clip_norm, clipping) and clip_norm != clipping:
        raise _contradiction(f"clip_norm={clip_norm}", f"gradient_clipping={clipping}")
    autocast = _settle_precision(config, precision)
    window = _take_window(config, world_size)

    config["gradient_clipping"] = clip_norm or clipping or 0.0  # DeepSpeed's default is 1.0
    zero_section = config.setdefault("zero_optimization", {})
    zero_section["stage"] = stage
    config.setdefault("zero_allow_untested_optimizer", True)
    config["zero_force_ds_cpu_optimizer"] = False
    config.setdefault("steps_per_print", None)
    # This timer waits for the device twice an update, and only that printing shows its result.
    timer = config.setdefault("timers", {}).setdefault("throughput", {})
    timer.setdefault("enabled", bool(config["steps_per_print"]))
    settled = Plan(config, stage, autocast, window)
    _prefer_torchs_adam(settled, on_cpu)
    return settled


def _prefer_torchs_adam(settled: Plan, on_cpu: bool) -> None:
    """Use torch's Adam for a config's Adam, unless the config needs a feature of DeepSpeed's.

    DeepSpeed's Adam must be compiled first. Its offloading version also keeps one step count for
    all parameters, so it cannot skip a parameter that has no gradient.
    """
    built, zero = settled.config.get("optimizer", {}), settled.config["zero_optimization"]
    if str(built.get("type")).lower() not in ("adam", "adamw"):
        return
    params = built.setdefault("params", {})
    needs_deepspeeds = (
        params.keys() - _ADAM_PARAMS
        or zero.keys() & {"reflow", "zenflow"}
        or (zero.get("offload_optimizer") or {}).get("super_offload")
        or "nvme" in settled.offload_devices
    )
    if "torch_adam" not in params and (on_cpu or not needs_deepspeeds):
        params["torch_adam"] = True
        params.setdefault("weight_decay", 0.0)  # DeepSpeed's default, where AdamW's is 0.01
        if not on_cpu:
            params["fused"] = True


def _settle_precision(config: Config, precision: str) -> str:
    cast = config.get("torch_autocast", {})
    stated = {
        f"{key}.enabled=true": name
        for key, name in _HALF_MODES.items()
        if config.get(key, {}).get("enabled")
    }
    autocast = "fp32"
    if cast.get("enabled"):
        dtype = str(cast.get("dtype", "bfloat16"))
        autocast = "bf16" if "bf" in dtype else "fp16"
        stated[f"torch_autocast.dtype={dtype!r}"] = autocast
    elif cast.get("enabled") is False and not stated:
        stated["torch_autocast.enabled=false"] = "fp32"
    for setting, name in stated.items():
        if precision is not DEFAULT_PRECISION and precision != name:
            raise _contradiction(f"precision={precision!r}", setting)
    if not stated and precision != "fp32":
        autocast = precision
        # DDP reduces gradients in fp32 under autocast, so no module's may be narrowed here.
        config["torch_autocast"] = {
            "enabled": True,
            "dtype": _DTYPES[precision],
            "lower_precision_safe_modules": [],
        }
    return autocast


def _take_window(config: Config, world_size: int) -> int | None:
    """Remove the gradient accumulation settings from the config, and return the number of steps.

    The engine accumulates gradients itself, since only that is exact for a short last window.
    """
    window: int | None = config.pop("gradient_accumulation_steps", None)
    total = config.pop("train_batch_size", None)
    micro = config.get("train_micro_batch_size_per_gpu")
    if total and micro:
        window = window or max(total // (micro * world_size), 1)
        if total != micro * window * world_size:
            raise UsageError(
                f"the DeepSpeed config has train_batch_size={total}, but {micro} a rank, "
                f"{window} steps and {world_size} ranks make {micro * window * world_size}. Drop "
                "train_batch_size, or make them agree."
            )
    config.setdefault("train_micro_batch_size_per_gpu", 1)
    config.pop("managed_gradient_accumulation", None)
    return window
