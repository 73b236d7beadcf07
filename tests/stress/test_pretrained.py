"""The fine-tuning example on real models: stopped, resumed and exported under each backend."""

import argparse
import functools
import re
import signal
from pydoc_data.topics import topics

import pytest
import torch

from distctx import DeepSpeedBackend
from tests import jobs
from tests.examples.exported import exported_perplexity

BACKENDS = {"DDP": "torch", "ZeRO-3": DeepSpeedBackend(zero=3), "FSDP": "fsdp"}
GPT2, LLAMA = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
#: Before and after training, for a model and whether it gets LoRA. The text is Python 3.11's.
PERPLEXITIES = {
    (GPT2, False): (98.998, 94.587),
    (GPT2, True): (98.998, 95.381),
    (LLAMA, False): (153.730, 131.531),
    (LLAMA, True): (153.730, 140.369),
    (LLAMA, "qlora"): (166.032, 154.287),
}
#: Each is a model, whether it gets LoRA, and the backends of the jobs that train it in turn.
RUNS = [(m, lora, [name] * 2) for m, lora in PERPLEXITIES for name in BACKENDS]
RUNS += [(GPT2, False, ["DDP"]), (GPT2, False, ["DDP", "FSDP", "ZeRO-3"])]


def fine_tune(ctx, arguments, stops):
    from distctx.examples import finetune

    loss_of = finetune.loss_of

    def stopping_after_one_update(model, batch):
        if stops and torch.is_grad_enabled():
            signal.raise_signal(signal.SIGTERM)
        return loss_of(model, batch)

    finetune.loss_of = stopping_after_one_update
    finetune.run(ctx, arguments)
    return jobs.my_output()


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(("model", "lora", "names"), RUNS, ids=str)
def test_each_backend_and_the_export_give_the_same_perplexity(model, lora, names, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(" ".join(topics["exceptions"].split() + topics["naming"].split())[:2400])
    sizes = {"epochs": 1, "block": 32, "batch": 1, "accumulate": 2, "lr": 1e-3 if lora else 5e-5}
    sizes.update(lora=lora is True, qlora=lora == "qlora")
    arguments = argparse.Namespace(text=text, model=model, out=tmp_path, precision="fp32", **sizes)
    output = ""
    for index, backend in enumerate(names, 1):
        rank = functools.partial(fine_tune, arguments=arguments, stops=index < len(names))
        main = jobs.in_block(rank, backend=BACKENDS[backend])
        output += jobs.values(jobs.outcomes_of(main, 2, deadline=900))[0]
    assert output.count("resumed at step") == len(names) - 1

    printed = [re.search(rf"perplexity {when} (\S+)", output)[1] for when in ("before", "after")]
    exported = jobs.alone(lambda: exported_perplexity(arguments))
    before, after = PERPLEXITIES[model, lora]
    assert [*map(float, printed), exported] == pytest.approx([before, after, after], abs=0.005)
