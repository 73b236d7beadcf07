"""Working out a rank's node, its device, and its ranks within each context."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import torch
import torch.distributed as dist

from distctx.collectives.call import Call
from distctx.collectives.group import Group
from distctx.launch.info import LaunchInfo
from distctx.rendezvous import endpoint, hardware


@attrs.frozen
class Placement:
    """A rank's place in the whole job.

    Attributes:
        info: What the launcher said, with everything that it left out filled in.
        device: The rank's device.
        nodes: The node of each rank of the job.
    """

    info: LaunchInfo
    device: torch.device
    nodes: Sequence[int]


@attrs.frozen
class RankInfo:
    """A process's ranks and sizes within one context. A pickled copy of the context keeps this."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    node_rank: int
    num_nodes: int
    device: torch.device
    launch_info: LaunchInfo


def agree_on_placement(world: Group, info: LaunchInfo, wanted: torch.device | None) -> Placement:
    """Compare hosts and GPUs with the other ranks, to fill in what the launcher did not say.

    Args:
        world: The group of all ranks. Only its exchange needs to be connected.
        info: What is known so far.
        wanted: The device that the user asked for, if any.
    """
    adopted = dist.group.WORLD
    if adopted is not None and (wanted is None or (wanted.type != "cpu" and wanted.index is None)):
        wanted = adopted.bound_device_id or wanted
    host, kind = world.state.host, hardware.gpu_type(wanted)
    gpus = hardware.count_gpus(kind)
    current = torch.get_device_module(kind).current_device() if adopted and gpus else None
    first_gpu = hardware.first_gpu(kind, gpus)
    location = hardware.Location(host, info.node_rank, info.local_rank, first_gpu, current)
    # After a rendezvous through a file there is no address, but other libraries expect MASTER_ADDR
    # and MASTER_PORT. So rank 0 offers one.
    offer = None
    if info.rank == 0:
        offer = (info.master_addr or host, info.master_port or endpoint.free_port())
    with Call(world, "entering the block") as call:
        locations, leaders_offer = call.exchange(
            ([location], offer), lambda low, high: (low[0] + high[0], low[1])
        )
    if not (info.master_addr and info.master_port):
        info = attrs.evolve(info, master_addr=leaders_offer[0], master_port=leaders_offer[1])

    nodes = hardware.number_nodes(locations)
    here = [rank for rank, node in enumerate(nodes) if node == nodes[info.rank]]
    local_rank = here.index(info.rank) if info.local_rank is None else info.local_rank
    on_node = [locations[rank] for rank in here]
    device = hardware.choose_device(wanted, gpus, local_rank, on_node, kind, current)
    complete = attrs.evolve(
        info,
        local_rank=local_rank,
        local_world_size=info.local_world_size or max(len(here), local_rank + 1),
        node_rank=nodes[info.rank],
        num_nodes=max(nodes) + 1,
    )
    return Placement(complete, device, nodes)
