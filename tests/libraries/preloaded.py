"""What the server of the jobs on other libraries imports and prepares once."""

import gc
import importlib

import torch

MODELS = ("gpt2", "llama", "mixtral", "phi3", "qwen2", "qwen3_moe", "resnet", "t5")
NAMES = [
    "tests.preloaded",
    "peft",
    "s3fs",
    "sklearn.datasets",
    "torch.distributed.pipelining",
    "transformers.models.auto.modeling_auto",
    *(f"transformers.models.{name}.modeling_{name}" for name in MODELS),
]
if torch.__version__ >= "2.11":
    NAMES += ["bitsandbytes", "diffusers.models.unets.unet_2d", "transformers.distributed"]
    NAMES += ["torchao.optim", "torchao.quantization"]
for name in NAMES:
    importlib.import_module(name)
importlib.import_module("tests.preloaded").fill_caches_of_compiler_and_transformers()
gc.freeze()
