"""What starts the process group and trains a model on it."""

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
    """The backend that the user's `backend=` means. With None, `DISTCTX_BACKEND` decides."""
    if isinstance(backend, Backend):
        return backend
    source, name = "backend", backend
    if backend is None:
        source, name = "DISTCTX_BACKEND", clean(os.environ.get("DISTCTX_BACKEND", "")) or "torch"
    if not isinstance(name, str) or name.lower() not in _BY_NAME:
        raise UsageError(
            f"{source}={name!r} is not a backend. Use 'torch', 'fsdp', 'deepspeed' or a Backend "
            "instance; TorchBackend('gloo') chooses the transport."
        )
    return _BY_NAME[name.lower()]()
