"""The scripts of the manual's page on layouts, against plain torch in one process."""

import os

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests import jobs, manual
from tests.export import models
from tests.test_recipes import batches
from tests.training import layouts

pytestmark = layouts.needs_recent_torch


def language_model():
    model = layouts.load("base")
    torch.manual_seed(0)
    return torch.randint(32, (16, 8)), model, lambda tokens: model(tokens, labels=tokens).loss


def perceptron(has_target):
    data = torch.randn(16, 8)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))
    return data, model, lambda x: (model(x) - has_target * x).pow(2).mean()


def mixture():
    data, model = torch.randn(16, 8), nn.Module()
    model.router, model.experts = nn.Linear(8, 2), nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def loss(x):
        outputs = torch.stack([expert(x) for expert in model.experts], dim=2)
        return (outputs * model.router(x).softmax(1)[:, None]).sum(2).pow(2).mean()

    return data, model, loss


def attention():
    data, model = torch.randn(16, 6, 8), nn.Linear(8, 24)
    attend = nn.functional.scaled_dot_product_attention
    return data, model, lambda x: (attend(*model(x).chunk(3, 2), is_causal=True) - x).pow(2).mean()


#: By a text that only it has: each script's ranks, its kind of base model, and the same plainly.
SCRIPTS = {
    "DistributedConfig": (4, "llama", language_model),
    "ColwiseParallel": (4, None, lambda: perceptron(False)),
    "Schedule1F1B": (4, None, lambda: perceptron(True)),
    "ScheduleGPipe": (4, "tied", language_model),
    "class Mixture": (2, None, mixture),
    "cp=2": (4, None, attention),
}


def test_no_script_is_left_out():
    assert sum(block.page == "layouts.md" for block in manual.BLOCKS) == len(SCRIPTS)


@pytest.mark.parametrize("marker", SCRIPTS)
def test_each_script_gives_what_one_process_does_under_both_backends(marker, tmp_path):
    code, (size, base, plainly) = manual.block_with("layouts.md", marker).code, SCRIPTS[marker]
    code = code.replace('auto(backend="fsdp")', "auto()")
    backends = ("torch", "fsdp")

    def write_bases():
        for backend in backends:
            (tmp_path / backend).mkdir()
            if base:
                layouts.write_base(base, tmp_path / backend / "base")
                models.write_tokenizer(tmp_path / backend / "base")

    def main():
        jobs.fail_on_our_warnings()
        for os.environ["DISTCTX_BACKEND"] in backends:
            os.chdir(tmp_path / os.environ["DISTCTX_BACKEND"])
            exec(compile(code, "train.py", "exec"), {"__name__": "train"})

    def compare():
        os.chdir(tmp_path / "torch")
        torch.manual_seed(0)
        data, model, loss = plainly()
        for batch in batches(data):
            model.zero_grad()
            loss(batch).backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        for folder in (tmp_path / backend / "tuned" for backend in backends):
            if base:
                models.assert_is_like_its_base(folder, torch.float32)
            exported = load_file(folder / "model.safetensors")
            exported = layouts.load(folder).state_dict() if base else exported
            torch.testing.assert_close(dict(exported), dict(model.state_dict()), rtol=0, atol=1e-6)

    layouts.alone(write_bases)
    jobs.values(layouts.outcomes(main, size))
    layouts.alone(compare)
