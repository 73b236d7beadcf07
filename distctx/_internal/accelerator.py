"""The few GPU operations that distctx needs, in one form for CUDA, ROCm and XPU."""

from __future__ import annotations

from typing import Any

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
    """Wait until `device` has finished all queued work."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def free_memory(device: torch.device) -> int:
    """Return how many bytes this process can still allocate on a GPU, counting torch's cache."""
    module = torch.get_device_module(device)
    free, total = module.mem_get_info(device)
    # The limit that `set_per_process_memory_fraction` sets, where torch can be asked for it.
    fraction = getattr(module, "get_per_process_memory_fraction", lambda device: 1.0)(device)
    limit = min(free + module.memory_reserved(device), fraction * total)
    return int(limit - module.memory_allocated(device))


def mark_current_work(device: torch.device) -> Any:
    """Record an event after the work that is queued on the current stream. None on the CPU."""
    if device.type == "cpu":
        return None
    event = torch.get_device_module(device).Event()
    event.record()
    return event


def nccl_version() -> str:
    """Return NCCL's version, such as "2.27.5". On ROCm it is the version of RCCL."""
    return ".".join(map(str, torch.cuda.nccl.version()))
