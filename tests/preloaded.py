"""What the server of `jobs` imports once, so that no rank has to."""

import gc
import glob
import importlib

import pytest  # noqa: F401
import torch
import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp
import torch.distributed.tensor.parallel

import distctx.context  # noqa: F401
from distctx.backends.deepspeed import adapter

# DeepSpeed's import may start CUDA, which forks cannot use.
if not (torch.backends.cuda.is_built() and glob.glob("/dev/nvidia*") + glob.glob("/dev/kfd")):
    adapter.load(torch.device("cpu"))
    # Every start of ZeRO imports this, and with it torch's compiler, which takes three seconds.
    importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")

gc.freeze()  # a full collection in a rank would otherwise spend 0.4 s on these imports
