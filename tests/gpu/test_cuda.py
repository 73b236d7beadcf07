"""What only a real card can show: CUDA's errors and graphs, and NCCL's settings."""

import os
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

from distctx import CollectiveTimeout, RankFailure, Timeouts
from tests import jobs

pytestmark = pytest.mark.gpu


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


def test_an_error_from_nccl_itself_ends_the_job_with_its_name(real_card):
    def rank(ctx):
        group = dist.new_group(timeout=timedelta(seconds=8))
        value = torch.ones(1, device=ctx.device)
        dist.all_reduce(value, group=group)
        value.item()
        if ctx.rank == 0:
            dist.all_reduce(value, group=group)
            value.item()
        ctx.barrier()

    for outcome in real_card.block(rank, timeouts=Timeouts(collective=60)):
        assert isinstance(outcome.error, CollectiveTimeout), outcome
        assert "that group's own timeout" in str(outcome.error)


def test_a_cuda_error_on_one_rank_is_reported_to_the_other(real_card):
    def rank(ctx):
        values = torch.ones(1, device=ctx.device)
        dist.all_reduce(values)
        if ctx.rank == 1:
            values[torch.tensor([9], device=ctx.device)].item()
        ctx.barrier()

    error = real_card.block(rank)[0].error
    assert isinstance(error, RankFailure) and (error.rank, error.kind) == (1, "exception"), error
    assert "CUDA error" in str(error)


def test_a_model_in_cuda_graphs_has_its_nan_batch_named(real_card):
    def rank(ctx):
        model = nn.Linear(8, 1)
        loss_of = torch.compile(lambda x: model(x).pow(2).mean(), mode="reduce-overhead")
        engine = ctx.prepare(model, torch.optim.SGD(model.parameters()), nonfinite="raise")
        batches = [torch.ones(4, 8)] * 8 + [torch.ones(4, 8) * (torch.nan if ctx.rank else 1)]
        with pytest.raises(FloatingPointError, match="the loss was not finite on rank 1"):
            for batch in batches:
                engine.backward(loss_of(ctx.to_device(batch)))
                engine.step()
        return engine.updates

    assert real_card.run(rank) == [8, 8]


def test_sharding_divides_the_memory_and_a_background_save_pins_one_copy(real_card, tmp_path):
    def rank(ctx):
        model = nn.Sequential(*(nn.Linear(1500, 1500) for _ in range(24)))
        whole = sum(parameter.nbytes for parameter in model.parameters())
        engine = ctx.prepare(model, torch.optim.SGD(model.parameters()))
        held = torch.cuda.memory_allocated()
        checkpoints = ctx.checkpoints(tmp_path, {"engine": engine})
        checkpoints.save(1)  # so that all is imported
        before = psutil.Process().memory_info().rss
        checkpoints.save(2, background=True)
        checkpoints.wait()
        return held / whole, (psutil.Process().memory_info().rss - before) / held

    for share, copies in real_card.run(rank, backend="fsdp"):
        assert share < 0.6 and copies < 1.4
