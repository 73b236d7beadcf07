"""What the server of the pretend GPU's jobs imports once. The card must come before DeepSpeed."""

import gc
import importlib

from tests.gpu import pretend
from tests.gpu.pretend import zero

pretend.install()
zero.install()
for name in (
    "tests.preloaded",
    "peft",
    "sklearn.datasets",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)
importlib.import_module("tests.preloaded").fill_caches_of_compiler_and_transformers()
gc.freeze()
