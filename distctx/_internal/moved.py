"""Keeps pickles from earlier releases loadable after their classes have moved.

`torch.save(model)` stores the module path of every class in the model, including a `wrap_ddp`
wrapper, and the context if the model holds one. The tables here map old paths to current ones.
"""

import functools
import importlib
import sys
from types import ModuleType
from typing import Any

_BATCH_NORM = {
    name: f"training.model.batch_norm.{name}"
    for name in ("CpuSyncBatchNorm", "SplitSyncBatchNorm", "_Ranks")
}
_DDP = {"WatchedDDP": "backends.ddp.wrapper.WatchedDDP"}
#: For each module that is gone, the present module and name of each of its classes.
_GONE = {
    "backends.batch_norm": _BATCH_NORM,
    "launch.resolvers.explicit": {"ExplicitResolver": "launch.resolvers.general.ExplicitResolver"},
    "launch_info": {"LaunchInfo": "launch.info.LaunchInfo"},
    "lifecycle": {},
    "lifecycle.session": {"Place": "runtime.placement.RankInfo"},
    "training.batch_norm": _BATCH_NORM,
    "training.ddp": {},
    "training.ddp.wrapper": _DDP,
}
#: The same for each module that has become a package, whose `__getattr__` asks `find`.
_NOW_PACKAGES = {
    "backends.ddp": _DDP,
    "backends.deepspeed": {"DeepSpeedBackend": "backends.deepspeed.backend.DeepSpeedBackend"},
    "backends.fsdp": {"FSDPBackend": "backends.fsdp.backend.FSDPBackend"},
}


def find(former_module: str, name: str) -> Any:
    """Return a class by its former path. It is imported only now, since most of them need torch."""
    now = (_GONE | _NOW_PACKAGES)[former_module.removeprefix("distctx.")].get(name)
    if now is None:
        raise AttributeError(f"module {former_module!r} has no attribute {name!r}")
    module, _, name = now.rpartition(".")
    return getattr(importlib.import_module(f"distctx.{module}"), name)


def register() -> None:
    """Make the modules that are gone importable."""
    for name in (f"distctx.{each}" for each in _GONE):
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name])["__getattr__"] = functools.partial(find, name)
