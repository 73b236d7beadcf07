"""Backends, which start the process groups and decide how `ctx.prepare` trains a model."""

import os

from distctx.backends.base import Backend, TorchBackend
from distctx.backends.deepspeed.backend import DeepSpeedBackend
from distctx.backends.fsdp.backend import FSDPBackend
from distctx.errors import UsageError
from distctx.launch.resolver import clean

_BY_NAME: dict[str, type[Backend]] = {
    "torch": TorchBackend,
    "deepspeed": DeepSpeedBackend,
    "fsdp": FSDPBackend,
}


def choose_backend(backend: Backend | str | None) -> Backend:
    """Return the backend that `backend=` names. If that is None, `DISTCTX_BACKEND` decides."""
    if isinstance(backend, Backend):
        return backend
    source, name = "backend", backend
    if backend is None:
        source, name = "DISTCTX_BACKEND", clean(os.environ.get("DISTCTX_BACKEND", "")) or "torch"
    if not isinstance(name, str) or name.lower() not in _BY_NAME:
        raise UsageError(
            f"{source}={name!r} is not a backend. Use 'torch', 'fsdp', 'deepspeed' or a Backend "
            "instance. To choose torch.distributed's own backend, pass TorchBackend('gloo')."
        )
    return _BY_NAME[name.lower()]()
