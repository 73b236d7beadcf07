"""Which ranks share a node, and which device is each one's."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from distctx.errors import LaunchError, UsageError


class Location(NamedTuple):
    """What one rank knows about where it is."""

    host: str
    node_rank: int | None
    local_rank: int | None
    #: Identifies the GPU of a rank that sees exactly one.
    only_gpu: str | None


def number_nodes(locations: Sequence[Location]) -> list[int]:
    """Each rank's node. The launcher is believed; where it is silent, host names decide."""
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
            return torch.device("cuda", device)
        return None if device is None else torch.device(device)
    except (RuntimeError, TypeError):
        raise UsageError(
            f"device={device!r} is not a device. Use 'cpu', 'cuda', 'cuda:<index>' or None."
        ) from None


def count_gpus(wanted: torch.device | None) -> int:
    """How many GPUs this process sees, or 0 if it is not to use any."""
    usable = (wanted is None or wanted.type == "cuda") and torch.cuda.is_available()
    return torch.cuda.device_count() if usable else 0


def only_gpu(gpus: int) -> str | None:
    """The id of the GPU, if the process sees just one."""
    return str(torch.cuda.get_device_properties(0).uuid) if gpus == 1 else None


def choose_device(
    wanted: torch.device | None, gpus: int, local_rank: int, node: Sequence[Location]
) -> torch.device:
    """This rank's device.

    Args:
        wanted: The user's choice, if any.
        gpus: How many GPUs this process sees.
        local_rank: Its rank on its node.
        node: The ranks of its node, to notice two that would share a GPU by accident.
    """
    if wanted is None and not gpus:
        return torch.device("cpu")
    if wanted is not None and wanted.type != "cuda":
        return wanted
    if wanted is not None and (wanted.index or 0) >= gpus:
        raise LaunchError(
            f"device={str(wanted)!r}, but this process sees {gpus} GPUs. Check "
            "CUDA_VISIBLE_DEVICES and torch's CUDA build, or pass device='cpu'."
        )
    if wanted is not None and wanted.index is not None:
        return wanted
    own = [location.only_gpu for location in node if location.only_gpu]
    if gpus == 1 and len(set(own)) == len(own):
        return torch.device("cuda", 0)
    if (needed := max(len(node), local_rank + 1)) > gpus:
        raise LaunchError(
            f"{node[0].host} runs {needed} ranks but has {gpus} GPUs for them. Start one rank "
            "per GPU, or pass device='cpu'."
        )
    return torch.device("cuda", local_rank)
