"""What the server of these jobs imports once."""

import gc
import importlib

for name in (
    "tests.preloaded",
    "torch.distributed.pipelining",
    "transformers.distributed",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
    "transformers.models.phi3.modeling_phi3",
    "transformers.models.qwen3_moe.modeling_qwen3_moe",
):
    importlib.import_module(name)
gc.freeze()
