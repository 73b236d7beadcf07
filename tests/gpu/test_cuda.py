"""What only a real card can show: autocast, DeepSpeed's kernels, graphs and NCCL's settings."""

import os
import time

import pytest
import torch
from torch import nn

from tests import jobs, training
from tests.training import test_fsdp

pytestmark = pytest.mark.gpu
TOLERANCES = {"fp32": 1e-4, "bf16": 1e-2, "fp16": 1e-2}


@pytest.mark.parametrize("kind", ["ddp", "fsdp", 2, 3])
def test_engines_agree_with_one_process_at_every_precision(real_card, kind):
    if kind in (2, 3):
        pytest.importorskip("deepspeed")

    def rank(ctx):
        return {
            name: training.with_an_engine(ctx, "SGD", 0.2, 3, precision=name).full_state_dict()
            for name in TOLERANCES
        }

    expected = training.in_one_process("SGD", 0.2, 3)[0]
    for name, weights in real_card.run(rank, backend=training.backend(kind))[0].items():
        torch.testing.assert_close(weights, expected, rtol=0, atol=TOLERANCES[name])


def test_fsdp_with_tensor_parallelism_saves_in_the_background_and_resumes(real_card, tmp_path):
    def rank(ctx):
        for batches in (slice(3), slice(3, None)):
            dp, model = test_fsdp.tensor_parallel(ctx)
            engine = test_fsdp.prepared(dp, model)
            checkpoints = ctx.checkpoints(tmp_path, {"engine": engine})
            checkpoints.restore()
            weights, _ = test_fsdp.train(dp, engine, batches)
            checkpoints.save(engine.updates, background=True)
        return weights

    expected, _ = test_fsdp.in_one_process(test_fsdp.Blocks())
    weights = real_card.run(rank, 4, backend="fsdp")[0]
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)


def test_a_splits_batch_norm_sees_only_the_splits_rows(real_card):
    def rank(ctx):
        layer = ctx.split(ctx.rank == 2).wrap_ddp(nn.SyncBatchNorm(1, momentum=1.0))
        layer(torch.full((2, 1), float(ctx.rank), device=ctx.device))
        return layer.module.running_mean.item()

    assert real_card.run(rank, 3) == [0.5, 0.5, 2.0]


def test_the_watchdog_does_not_break_the_capture_of_a_graph(real_card):
    def rank(ctx):
        value, graph = torch.zeros(1, device=ctx.device), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            value += 1
            time.sleep(2.5)  # two probes of the device
        graph.replay()
        return value.item()

    assert real_card.run(rank) == [1, 1]


def test_torchs_own_watchdog_is_off_for_the_block_only(real_card):
    def read(*_):
        return os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING")

    def main():
        os.environ.pop("TORCH_NCCL_ASYNC_ERROR_HANDLING", None)
        return jobs.in_block(read)(), read()

    assert jobs.values(real_card.outcomes(main, 1)) == [("0", None)]
