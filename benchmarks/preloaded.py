"""What the server of `ranks` imports once: distctx, its backends and its peers."""

import gc
import importlib

import torch

from distctx._adapters import deepspeed_private

deepspeed_private.load(torch.device("cpu"))
for name in (
    "benchmarks.ranks",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "accelerate",
    "lightning_fabric",
    "ignite.distributed",
):
    importlib.import_module(name)

gc.freeze()  # so that no full collection in a rank has to go through these
