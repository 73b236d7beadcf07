"""One parallel layout of each kind on a GPU, against one plain process on the CPU."""

import pytest
from safetensors.torch import load_file

from tests.gpu.models import close
from tests.training import layouts
from tests.training.layouts import test_experts

pytestmark = layouts.needs_recent_torch


def tensor_parallel(ctx, base):
    from torch.distributed.tensor import parallel

    model, axis = layouts.load(base).to(ctx.device), ctx.mesh(dp=-1, tp=2)["tp"]
    plan = {"gate_proj": parallel.ColwiseParallel(), "up_proj": parallel.ColwiseParallel()}
    plan["down_proj"] = parallel.RowwiseParallel()
    for layer in model.model.layers:
        parallel.parallelize_module(layer.mlp, axis, plan)
    return layouts.calling_the_engine(ctx, model)


def resumed_and_exported(ctx, layout, folder):
    norms = layouts.train(ctx, *layout(ctx), folder / "run", 3)
    engine, backward = layout(ctx)
    norms += layouts.train(ctx, engine, backward, folder / "run")
    engine.export(folder / "export")
    return norms


def assert_as_expected(norms, folder, model, call=None):
    layouts.assert_same_norms(norms, layouts.in_one_process(model, call), rel=1e-3)
    close(load_file(folder / "export" / "model.safetensors"), dict(model.state_dict()), 2e-4)


@pytest.mark.parametrize(
    ("layout", "backend"),
    [
        (tensor_parallel, "fsdp"),
        (layouts.pipeline("1F1B"), "torch"),
        (layouts.pipeline("GPipe"), "fsdp"),
    ],
    ids=["tp x fsdp", "1f1b x ddp", "gpipe x fsdp"],
)
def test_a_llama_in_parts_trains_resumes_and_exports(card, layout, backend, tmp_path):
    pytest.importorskip("transformers")
    base = tmp_path / "base"

    def rank(ctx):
        ctx.from_leader(layouts.write_base, "llama", base)
        return resumed_and_exported(ctx, lambda ctx: layout(ctx, base), tmp_path)

    norms = card.run(rank, 4, backend=backend)[0]
    assert_as_expected(norms, tmp_path, layouts.load(base))


@pytest.mark.parametrize("backend", ["torch", "fsdp"])
def test_experts_that_each_rank_owns_train_resume_and_export(card, backend, tmp_path):
    def rank(ctx):
        return resumed_and_exported(ctx, test_experts.with_own_experts, tmp_path)

    model = test_experts.Mixture()
    assert_as_expected(card.run(rank, backend=backend)[0], tmp_path, model, model)


def test_experts_in_a_dtensor_train_resume_and_export(card, tmp_path):
    def rank(ctx):
        return resumed_and_exported(ctx, test_experts.with_experts_in_a_dtensor, tmp_path)

    model = test_experts.Stacked()
    assert_as_expected(card.run(rank, backend="fsdp")[0], tmp_path, model, model)
