"""The few things that distctx asks of a GPU, in the same way for CUDA, ROCm and XPU."""

from __future__ import annotations

import torch
import torch.distributed as dist


def present() -> str | None:
    """The device type of this machine's accelerator, such as "cuda", if it has one."""
    found = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return found.type if found else None


def transport_for(device_type: str) -> str:
    """torch's backend for tensors on such a device: NCCL for CUDA, Gloo for the CPU, and so on."""
    return str(dist.Backend.default_device_backend_map.get(device_type, "gloo"))


def count(device_type: str) -> int:
    """How many such devices this process sees."""
    module = getattr(torch, device_type, None)
    return int(module.device_count()) if module and module.is_available() else 0


def synchronize(device: torch.device) -> None:
    """Wait until `device` has done all that it was given."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def nccl_version() -> str:
    """Such as "2.27.5". ROCm's RCCL answers under the same name."""
    return ".".join(map(str, torch.cuda.nccl.version()))
