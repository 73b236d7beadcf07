"""The anonymous memory that loading a real model takes, whose embedding is a fifth of it."""

import functools
import tempfile

from benchmarks import ranks
from benchmarks.pretrained import BACKENDS, MIB, anonymous, load, peak_of, save_model
from distctx.backends.deepspeed import adapter

MODEL, RANKS = "HuggingFaceTB/SmolLM2-135M-Instruct", 4


def download():
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])


def measure(ctx, small, folder):
    load(ctx, small)  # loads the code, which is no part of a model
    before = anonymous()
    engine, peak = peak_of(lambda: load(ctx, folder))
    kept = anonymous() - before
    sizes = [4 * adapter.whole_shape(each).numel() for each in engine.parameters()]
    return sum(sizes), max(sizes), ctx.all_reduce(kept, "max"), ctx.all_reduce(peak, "max")


def run():
    folder, rows = ranks.run_alone(download), []
    with tempfile.TemporaryDirectory() as small:
        ranks.run_alone(lambda: save_model(small, 1, 8, 8))
        for name, backend in BACKENDS.items():
            rank = functools.partial(measure, small=small, folder=folder)
            size, largest, kept, peak = ranks.run(rank, RANKS, backend=backend)[0]
            sizes = {"model": f"{size / MIB:.0f} MiB", "largest tensor": f"{largest / MIB:.0f} MiB"}
            shares = {
                column: f"{figure / MIB:.0f} MiB, {figure * RANKS / size:.2f} shares"
                for column, figure in (("kept", kept), ("peak", peak))
            }
            rows.append({"backend": name, **sizes, **shares})
    return rows
