"""What the server of `jobs` imports once, so that no rank has to."""

import contextlib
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
    # DeepSpeed asks for this whenever it considers a kernel, and each answer takes a busy second.
    cpuinfo = importlib.import_module("cpuinfo")
    cpuinfo.get_cpu_info = cpuinfo.get_cpu_info().copy


def fill_caches_of_compiler_and_transformers():
    """Do what each rank would otherwise do at its first `torch.compile` and `from_pretrained`."""
    torch.set_num_threads(1)  # so that this process starts no threads before it forks
    # With no gradient, because a process that has run a backward pass cannot fork and run another.
    torch.compile(lambda x: x * x, backend="aot_eager")(torch.ones(1))
    torch._dynamo.reset()
    with contextlib.suppress(ImportError):  # older releases of transformers have no such table
        from transformers.conversion_mapping import get_checkpoint_conversion_mapping

        get_checkpoint_conversion_mapping("llama")


gc.freeze()  # a full collection in a rank would otherwise spend 0.4 s on these imports
