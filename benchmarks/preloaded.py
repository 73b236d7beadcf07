"""What the server of `ranks` imports once: distctx, its backends and its peers."""

import gc
import glob
import importlib

import torch

from distctx.backends.deepspeed import adapter

# DeepSpeed settles on its device as it is imported, and may start CUDA, which forks cannot use.
if not glob.glob("/dev/nvidia*") + glob.glob("/dev/kfd"):
    adapter.load(torch.device("cpu"))
    importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")
for name in (
    "benchmarks.ranks",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "accelerate",
    "lightning_fabric",
    "ignite.distributed",
):
    importlib.import_module(name)

gc.freeze()  # so that no full collection in a rank has to go through these
