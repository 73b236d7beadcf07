"""Where the classes are now that a pickle written by an earlier release may name.

`torch.save(model)` stores the module path of every class in the model: of a `wrap_ddp` wrapper,
and of the context if the model holds it. Such a file must keep opening after the class has moved.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

_BATCH_NORM = {
    name: f"training.model.batch_norm.{name}"
    for name in ("CpuSyncBatchNorm", "SplitSyncBatchNorm", "_Ranks")
}
#: For each former module, the present module and name of each of its classes.
_MOVED = {
    "backends.batch_norm": _BATCH_NORM,
    "training.batch_norm": _BATCH_NORM,
    "backends.ddp": {"WatchedDDP": "training.ddp.wrapper.WatchedDDP"},
    "backends.deepspeed.backend": {"DeepSpeedBackend": "backends.deepspeed.DeepSpeedBackend"},
    "launch_info": {"LaunchInfo": "launch.info.LaunchInfo"},
    "lifecycle.session": {"Place": "runtime.placement.RankInfo"},
}


class _FormerModule(ModuleType):
    """Imports a class only when it is asked for, since most of them need torch."""

    def __getattr__(self, name: str) -> Any:
        now = _MOVED[self.__name__.removeprefix("distctx.")].get(name)
        if now is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, name = now.rpartition(".")
        return getattr(importlib.import_module(f"distctx.{module}"), name)


def register() -> None:
    """Make the former modules importable."""
    for name in _MOVED:
        sys.modules[f"distctx.{name}"] = _FormerModule(f"distctx.{name}")
