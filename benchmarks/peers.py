"""The other libraries, on a default process group that already exists."""

import os

import torch.distributed as dist


def accelerator():
    from accelerate import Accelerator

    return Accelerator(cpu=True)


def fabric():
    from lightning_fabric import Fabric

    made = Fabric(accelerator="cpu", devices=dist.get_world_size(), strategy="ddp")
    made.launch()
    return made


def ignite():
    import ignite.distributed as idist

    idist.set_local_rank(int(os.environ["LOCAL_RANK"]))
    return idist
