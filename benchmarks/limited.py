"""The fine-tuning example under a memory limit that a whole copy on each rank would exceed."""

import argparse
import ctypes
import functools
import resource
import tempfile
from pathlib import Path

import psutil

from benchmarks import ranks
from benchmarks.pretrained import BACKENDS, MIB, save_model
from benchmarks.timing import M_MMAP_THRESHOLD

RANKS, LAYERS = 4, 32


def save_with_tokenizer(folder, *sizes):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return save_model(folder, *sizes)


def fine_tune(ctx, folder, room):
    from distctx.examples import finetune

    def arguments(name):
        paths = {"text": folder / "text", "model": folder / name, "out": folder / f"{name}-out"}
        sizes = {"epochs": 1, "block": 4, "batch": 1, "accumulate": 1, "lr": 1e-3}
        return argparse.Namespace(**paths, **sizes, precision="fp32", lora=True, qlora=False)

    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)  # so that what is freed is given back
    finetune.run(ctx, arguments("small"))  # loads the code, which is no part of a model
    limit = psutil.Process().memory_info().data + room
    resource.setrlimit(resource.RLIMIT_DATA, (limit, resource.RLIM_INFINITY))
    finetune.run(ctx, arguments("base"))


def row(name):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "text").write_text("a b " * 18)
        ranks.run_alone(lambda: save_with_tokenizer(folder / "small", 1, 8, 8))
        size = ranks.run_alone(lambda: save_with_tokenizer(folder / "base", LAYERS))
        room = int(0.95 * size)
        rank = functools.partial(fine_tune, folder=folder, room=room)
        ranks.run(rank, RANKS, backend=BACKENDS[name])
        is_exported = (folder / "base-out" / "model" / "adapter_model.safetensors").exists()
    sizes = {"model": f"{size / MIB:.0f} MiB", "a rank may add": f"{room / MIB:.0f} MiB"}
    return {"backend": name, **sizes, "ran to its end, and exported": is_exported}


def run():
    return [row(name) for name in BACKENDS]
