"""Each layout trains as one process does, resumes under another, and exports the whole model."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from distctx import DistributedContext, cli
from tests import jobs
from tests.training import layouts
from tests.training.layouts import by_transformers, pipeline

pytestmark = layouts.needs_recent_torch

#: By name, the backend and the layout on four ranks.
LAYOUTS = {
    "ddp": ("torch", layouts.whole),
    "fsdp": ("fsdp", layouts.whole),
    "their fsdp": ("torch", by_transformers(fsdp_size=4)),
    "tp": ("torch", by_transformers(tp_size=4)),
    "tp x fsdp": ("fsdp", by_transformers(tp_size=2, fsdp_size=2)),
    "ep within tp": ("torch", by_transformers(tp_size=2, fsdp_size=2, ep_size=2)),
    "ep alone within tp": ("torch", by_transformers(tp_size=2, fsdp_size=2, ep_size=2, tp_plan={})),
    "ep across dp": ("fsdp", by_transformers(fsdp_size=4, ep_size=2)),
    "ep across both": ("torch", by_transformers(tp_size=2, fsdp_size=2, ep_size=4)),
    "gpipe x ddp": ("torch", pipeline("GPipe")),
    "gpipe x fsdp": ("fsdp", pipeline("GPipe")),
    "1f1b x ddp": ("torch", pipeline("1F1B")),
    "1f1b x fsdp": ("fsdp", pipeline("1F1B")),
    "four stages": ("torch", pipeline("1F1B", 4)),
}
#: A kind of model, the layout that begins the run, and the one that ends it.
TRIPS = [
    ("llama", "their fsdp", "gpipe x ddp"),
    pytest.param("llama", "tp x fsdp", "1f1b x fsdp", marks=pytest.mark.quick),
    ("llama", "gpipe x ddp", "tp x fsdp"),
    ("llama", "gpipe x fsdp", "four stages"),
    pytest.param("llama", "1f1b x ddp", "gpipe x fsdp", marks=pytest.mark.quick),
    ("llama", "1f1b x fsdp", "ddp"),
    ("llama", "fsdp", "1f1b x ddp"),
    ("tied", "tp x fsdp", "tp"),
    ("fused", "tp x fsdp", "tp"),
    ("fused", "tp", "fsdp"),
    ("experts", "fsdp", "ep across dp"),
    ("experts", "tp x fsdp", "ep across both"),
    ("experts", "ep within tp", "1f1b x fsdp"),
    ("experts", "ep alone within tp", "their fsdp"),
    pytest.param("experts", "ep across dp", "ep within tp", marks=pytest.mark.quick),
    ("experts", "ep across both", "ep alone within tp"),
]


def assert_same_model(model, expected):
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=2e-5)
    tokens = layouts.inputs_of(layouts.data()[:2])
    torch.testing.assert_close(model(tokens).logits, expected(tokens).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("kind", "first", "second"), TRIPS)
def test_a_run_goes_on_under_another_layout_or_in_one_process(kind, first, second, tmp_path):
    base, half = tmp_path / "base", layouts.UPDATES // 2

    def leg(name, stop):
        backend, layout = LAYOUTS[name]
        with DistributedContext.auto(backend=backend) as ctx:
            engine, backward = layout(ctx, base)
            norms = layouts.train(ctx, engine, backward, tmp_path / "run", stop)
            engine.export(tmp_path / f"export-{stop}")
            ctx.from_leader(shutil.copytree, tmp_path / "run", tmp_path / f"run-{stop}")
            return norms

    def in_one_process():
        plain = layouts.load(base)
        norms = layouts.in_one_process(plain)
        assert_same_model(layouts.load(tmp_path / f"export-{layouts.UPDATES}"), plain)
        for stop in (half, layouts.UPDATES):
            file = tmp_path / f"{stop}.safetensors"
            assert cli.main(["export", str(tmp_path / f"run-{stop}"), str(file)]) == 0
            exported = layouts.load(tmp_path / f"export-{stop}").state_dict()
            torch.testing.assert_close(load_file(file), exported, rtol=0, atol=0)
        with DistributedContext.auto() as ctx:
            engine, backward = layouts.whole(ctx, base)
            later = layouts.train(ctx, engine, backward, tmp_path / f"run-{half}")
        layouts.assert_same_norms(later, norms[half:])
        assert_same_model(engine.module, plain)
        return norms

    layouts.alone(lambda: layouts.write_base(kind, base))
    results = layouts.outcomes(lambda: leg(first, half) + leg(second, layouts.UPDATES), 4)
    every, expected = jobs.values(results), layouts.alone(in_one_process)
    for norms in every:
        layouts.assert_same_norms(norms, expected)
