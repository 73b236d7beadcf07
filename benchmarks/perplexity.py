"""The fine-tuning example on distilgpt2, under each backend, and resumed across them."""

import argparse
import functools
import re
import signal
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from distctx import DeepSpeedBackend
from tests import jobs

BACKENDS = {"DDP": "torch", "ZeRO-3": DeepSpeedBackend(zero=3), "FSDP": "fsdp"}
RUNS = [["DDP"], ["ZeRO-3"], ["FSDP"], ["DDP", "FSDP", "ZeRO-3"], ["ZeRO-3", "FSDP", "DDP"]]


def fine_tune(ctx, arguments, stops):
    from distctx.examples import finetune

    loss_of = finetune.loss_of

    def stopping_after_one_update(model, batch):
        if stops and hasattr(model, "updates"):
            signal.raise_signal(signal.SIGTERM)
        return loss_of(model, batch)

    finetune.loss_of = stopping_after_one_update
    finetune.run(ctx, arguments)
    return jobs.my_output()


def row(names):
    with tempfile.TemporaryDirectory() as name:
        text = Path(name, "text.txt")
        text.write_text(" ".join(topics["exceptions"].split() + topics["naming"].split())[:2400])
        sizes = {"epochs": 1, "block": 32, "batch": 1, "accumulate": 2, "lr": 5e-5}
        arguments = argparse.Namespace(
            text=text, model="distilbert/distilgpt2", out=Path(name), precision="fp32", **sizes
        )
        output = ""
        for index, backend in enumerate(names, 1):
            rank = functools.partial(fine_tune, arguments=arguments, stops=index < len(names))
            main = jobs.in_block(rank, backend=BACKENDS[backend])
            output += jobs.values(jobs.outcomes_of(main, 2, deadline=900))[0]
    assert output.count("resumed at step") == len(names) - 1
    before, after = (
        re.search(rf"perplexity {when} (\S+)", output)[1] for when in ("before", "after")
    )
    return {"trained under": ", then ".join(names), "perplexity before": before, "after": after}


def run():
    return [row(names) for names in RUNS]
