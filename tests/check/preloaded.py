"""What the server of the checks of pretrained models imports once."""

import gc
import importlib

for name in ("tests.preloaded", "peft", "transformers.models.llama.modeling_llama"):
    importlib.import_module(name)
gc.freeze()
