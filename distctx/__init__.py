"""One context object for PyTorch training on more than one process."""

from importlib import import_module
from typing import TYPE_CHECKING

from distctx._internal import moved
from distctx.errors import (
    CheckpointError,
    CollectiveMismatch,
    CollectiveTimeout,
    DistctxError,
    DivergenceWarning,
    LaunchError,
    RankFailure,
    UsageError,
)
from distctx.guards import RankFilter, leader_only, local_leader_only
from distctx.launch.chain import resolve
from distctx.launch.info import LaunchInfo
from distctx.launch.resolver import EnvResolver
from distctx.launch.resolvers.general import ExplicitResolver
from distctx.supervision.spawn import spawn
from distctx.timeouts import Timeouts

__version__ = "0.4.0"

moved.register()

# These need torch, which `import distctx` must not load.
_LAZY = {
    "Backend": "distctx.backends.base",
    "Checkpoints": "distctx.checkpoint.checkpoints",
    "DeepSpeedBackend": "distctx.backends.deepspeed.backend",
    "DistributedContext": "distctx.context",
    "Engine": "distctx.training.engine",
    "FSDPBackend": "distctx.backends.fsdp.backend",
    "Layout": "distctx.training.layout",
    "Loader": "distctx.data.loader",
    "Preemption": "distctx.checkpoint.preemption",
    "Strategy": "distctx.training.strategy",
    "TorchBackend": "distctx.backends.base",
    "Update": "distctx.training.strategy",
    "RankTimings": "distctx.collectives.timings",
    "run": "distctx.supervision.restarts",
    "read_weights": "distctx.checkpoint.weights",
}

if TYPE_CHECKING:
    from distctx.backends.base import Backend, TorchBackend
    from distctx.backends.deepspeed.backend import DeepSpeedBackend
    from distctx.backends.fsdp.backend import FSDPBackend
    from distctx.checkpoint.checkpoints import Checkpoints
    from distctx.checkpoint.preemption import Preemption
    from distctx.checkpoint.weights import read_weights
    from distctx.collectives.timings import RankTimings
    from distctx.context import DistributedContext
    from distctx.data.loader import Loader
    from distctx.supervision.restarts import run
    from distctx.training.engine import Engine
    from distctx.training.layout import Layout
    from distctx.training.strategy import Strategy, Update
else:

    def __getattr__(name):
        if name == "testing":
            return import_module("distctx.testing")
        if name not in _LAZY:
            raise AttributeError(f"module 'distctx' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)


__all__ = [
    "Backend",
    "CheckpointError",
    "Checkpoints",
    "CollectiveMismatch",
    "CollectiveTimeout",
    "DeepSpeedBackend",
    "DistctxError",
    "DistributedContext",
    "DivergenceWarning",
    "Engine",
    "EnvResolver",
    "ExplicitResolver",
    "FSDPBackend",
    "LaunchError",
    "LaunchInfo",
    "Layout",
    "Loader",
    "Preemption",
    "RankFailure",
    "RankFilter",
    "RankTimings",
    "Strategy",
    "Timeouts",
    "TorchBackend",
    "Update",
    "UsageError",
    "leader_only",
    "local_leader_only",
    "read_weights",
    "resolve",
    "run",
    "spawn",
]
