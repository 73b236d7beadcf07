"""Working out which ranks share a node, and which device each rank gets."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from distctx._internal import accelerator
from distctx._internal.terminal import logger
from distctx.errors import LaunchError, UsageError


class Location(NamedTuple):
    """What one rank knows about where it is."""

    host: str
    node_rank: int | None
    local_rank: int | None
    #: Identifies the first GPU that it sees. A scheduler may show each task only its own.
    first_gpu: str | None
    #: The index of the GPU that was current when the block adopted an existing process group.
    current_gpu: int | None = None


def number_nodes(locations: Sequence[Location]) -> list[int]:
    """Return each rank's node: as the launcher gives it, or else by comparing host names."""
    given = [location.node_rank for location in locations if location.node_rank is not None]
    if len(given) == len(locations):
        order = {node: index for index, node in enumerate(sorted(set(given)))}
        return [order[node] for node in given]
    nodes: dict[tuple[str, int], int] = {}
    taken: Counter[tuple[str, int | None]] = Counter()
    numbers = []
    for location in locations:
        # A local rank that repeats under one host name belongs to another node of that name.
        twin = taken[location.host, location.local_rank]
        taken[location.host, location.local_rank] += location.local_rank is not None
        numbers.append(nodes.setdefault((location.host, twin), len(nodes)))
    return numbers


def parse_device(device: torch.device | str | int | None) -> torch.device | None:
    """The user's `device=` as a torch device. A bare number is a GPU's index."""
    try:
        if isinstance(device, int):
            return torch.device(accelerator.present() or "cuda", device)
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise UsageError(
            f"device={device!r} is not a device. Use 'cpu', 'cuda', 'cuda:<index>' or None."
        ) from None


def gpu_type(wanted: torch.device | None) -> str:
    """Return the type of device that the ranks get, which is "cpu" if they use no GPU."""
    if wanted is not None:
        return wanted.type
    found = accelerator.present()
    if found and accelerator.transport_for(found) == "gloo":
        logger.warning(
            "this machine has an %s device, but torch has no collectives for it, so the job runs "
            "on the CPU. Pass device='cpu' to silence this warning.",
            found,
        )
        return "cpu"
    return found or "cpu"


def count_gpus(kind: str) -> int:
    """How many GPUs of this type the process sees."""
    return 0 if kind == "cpu" else accelerator.count(kind)


def first_gpu(kind: str, gpus: int) -> str | None:
    """The id of the first GPU that the process sees, if it sees any."""
    if not gpus:
        return None
    properties = torch.get_device_module(kind).get_device_properties(0)
    return str(getattr(properties, "uuid", kind))


def choose_device(
    wanted: torch.device | None,
    gpus: int,
    local_rank: int,
    node: Sequence[Location],
    kind: str = "cuda",
    current: int | None = None,
) -> torch.device:
    """Return this rank's device, or raise `LaunchError` if the node has too few GPUs.

    Args:
        wanted: The device that the user asked for, if any.
        gpus: How many GPUs this process sees.
        local_rank: This process's rank on its node.
        node: The locations of all ranks on this node, so that no two share a GPU by accident.
        kind: The device type of the GPUs.
        current: This rank's `Location.current_gpu`.
    """
    if wanted is None and not gpus:
        return torch.device("cpu")
    if wanted is not None and wanted.type == "cpu":
        return wanted
    if wanted is not None and (wanted.index or 0) >= gpus:
        raise LaunchError(
            f"device={str(wanted)!r}, but this process sees {gpus} GPUs. Check "
            "CUDA_VISIBLE_DEVICES and torch's CUDA build, or pass device='cpu'."
        )
    if wanted is not None and wanted.index is not None:
        return wanted
    seen = [location.first_gpu for location in node if location.first_gpu]
    if gpus == 1 and len(set(seen)) == len(seen):
        return torch.device(kind, 0)
    chosen = {location.current_gpu for location in node}
    # The script that created the adopted group may have given each rank its own GPU already.
    if current is not None and len(chosen) == len(node):
        return torch.device(kind, current)
    own = next((each for each in node if each.local_rank == local_rank), None)
    if own and len(set(seen)) > 1:  # only the ranks that see the same GPUs divide them
        node = [each for each in node if each.first_gpu == own.first_gpu]
        local_rank = node.index(own)
    if (needed := max(len(node), local_rank + 1)) > gpus:
        raise LaunchError(
            f"{node[0].host} runs {needed} ranks but has {gpus} GPUs for them. Start one rank "
            "per GPU, or pass device='cpu'."
        )
    return torch.device(kind, local_rank)
