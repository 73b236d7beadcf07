"""Freeing a thread that is blocked in Gloo or NCCL."""

import contextlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from distctx._internal import torch_private

# Gloo keeps a set of connections for each interface, and a tag picks among them.
_UNUSED_TAGS = range(1 << 30, (1 << 30) + 8)


def close_gloo(gloo: Any) -> None:
    """Gloo's `abort` frees nothing, but a wait that times out closes all of its connections."""
    for tag in _UNUSED_TAGS[: len(torch_private.gloo_devices(gloo)) * (gloo.size() > 1)]:
        with contextlib.suppress(RuntimeError):
            gloo.recv_anysource([torch.empty(1)], tag).wait(timedelta(milliseconds=1))


def abort_groups() -> None:
    """Break every group that torch knows, the user's own included."""
    for group in torch_private.all_groups():
        if gloo := torch_private.gloo_behind(group):
            close_gloo(gloo)
    torch_private.abort_nccl()


def destroy(group: dist.ProcessGroup | None = None) -> None:
    """Destroy `group` if it still exists, or with None every group."""
    # On torch 2.6 a group's destructor keeps the GIL while it joins a Gloo thread that may need
    # it. That of the Gloo backend lets it go, so the backends must be dropped last.
    gloos = list(map(torch_private.gloo_behind, torch_private.all_groups()))
    if dist.is_initialized() and (group is None or group in torch_private.all_groups()):
        dist.destroy_process_group(group)
    del group
    gloos.clear()
