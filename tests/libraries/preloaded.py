"""What the server of these jobs imports once."""

import gc
import importlib

for name in (
    "tests.preloaded",
    "bitsandbytes",
    "diffusers.models.unets.unet_2d",
    "peft",
    "torchao.optim",
    "torchao.quantization",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
    "transformers.models.resnet.modeling_resnet",
    "transformers.models.t5.modeling_t5",
):
    importlib.import_module(name)
gc.freeze()
