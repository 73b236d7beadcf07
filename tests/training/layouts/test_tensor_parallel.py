"""What tensor-parallel peers must have in common, and what they need not."""

import ctypes
import resource

import psutil
import pytest
import torch
from torch import nn

from distctx import CollectiveMismatch, DistributedContext, UsageError
from tests import jobs
from tests.training import layouts

pytestmark = layouts.needs_recent_torch


class Gate(nn.Module):
    """Each peer's part of the hidden units passes `gain`, which is in no plan."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * self.gain


def prepared(ctx, middle=None, **options):
    from torch.distributed.tensor import parallel

    ctx.seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.Linear(64, 64))
    model.extend([middle or nn.ReLU(), nn.Linear(64, 8)])
    plan = {"2": parallel.ColwiseParallel(), "4": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, ctx.mesh(dp=-1, tp=2)["tp"], plan)
    return ctx.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-3), **options)


def train_on(engine, batches):
    for x in batches:
        engine.backward((engine(x).float() - x).square().mean())
        engine.step()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_kernels_that_round_differently_on_each_peer_do_not_part_their_copies(precision):
    def rank(ctx):
        engine = prepared(ctx, precision=precision)
        own = torch.Generator().manual_seed(ctx.rank)

        def round_otherwise(gradient):
            noise = torch.randn(gradient.shape, generator=own)
            return gradient + (gradient * noise * torch.finfo(gradient.dtype).eps).type_as(gradient)

        def add_the_hook(module, inputs, output):
            output.register_hook(round_otherwise)

        engine.module[0].register_forward_hook(add_the_hook)
        train_on(engine, torch.randn(35, 16, 8))
        ctx.assert_same(engine.module[0].state_dict())
        return engine.updates

    assert layouts.run(rank, 2) == [35] * 2


def test_a_layer_that_the_plan_has_missed_is_named_before_the_first_update():
    def rank(ctx):
        train_on(prepared(ctx, Gate()), torch.randn(1, 16, 8))

    outcomes = layouts.outcomes(jobs.in_block(rank), 2)
    assert jobs.all_raised(CollectiveMismatch, outcomes)
    assert all("in update 1, the gradient of 3.gain differs" in each.trace for each in outcomes)


@pytest.mark.parametrize("through", ["loader", "sampler"])
def test_data_that_is_shared_out_among_peers_is_refused_before_the_first_update(through):
    def rank(ctx):
        engine, data = prepared(ctx, compare_weights=False), torch.randn(32, 8)
        if through == "loader":
            batches = ctx.loader(data, train=True, batch_size=4)
        else:
            batches = torch.utils.data.DataLoader(data, 4, sampler=ctx.sampler(data))
        with pytest.raises(UsageError, match=r"engine\.data_parallel\.loader"):
            train_on(engine, batches)
        return engine.updates

    assert layouts.run(rank, 2) == [0] * 2


def test_transformers_meshes_work_after_earlier_blocks_of_the_process(tmp_path):
    """DTensor's caches take equal meshes for one, and would give a new tensor an old one."""

    def main():
        losses = []
        for others in (5, 0):
            with DistributedContext.auto() as ctx:
                for _ in range(others):  # torch names groups by their number
                    torch.distributed.new_group()
                engine, backward = layouts.by_transformers(tp_size=2, fsdp_size=2)(ctx, tmp_path)
                backward(layouts.data()[:2])
                engine.step()
                losses.append(engine.loss)
        return len(set(losses))

    layouts.alone(lambda: layouts.write_base("llama", tmp_path))
    assert jobs.values(layouts.outcomes(main, 4)) == [1] * 4


@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_no_rank_holds_the_whole_model_as_it_saves_restores_and_exports(kind, tmp_path):
    width, depth = 1024, 48
    size = 4 * width * width * depth

    def rank(ctx):
        from torch.distributed.tensor import parallel

        # M_MMAP_THRESHOLD: freed tensors go back to the system, and leave no holes in the heap.
        ctypes.CDLL(None).mallopt(-3, 2**17)
        mesh = ctx.mesh(**{"tp" if kind == "tensor" else "pp": 4}, dp=-1)
        model = nn.ModuleDict()
        for index in range(depth):
            if kind == "tensor" or index % 4 == ctx.rank:
                model[str(index)] = layer = nn.Linear(width, width, bias=False)
            if kind == "tensor":
                parallel.parallelize_module(layer, mesh["tp"], parallel.ColwiseParallel())
        engine = ctx.subgroup(mesh["dp"]).prepare(model, torch.optim.SGD(model.parameters()))
        checkpoints = ctx.checkpoints(tmp_path / "run", {"engine": engine})
        before = psutil.Process().memory_info().rss
        checkpoints.save(1)
        checkpoints.restore()
        engine.export(tmp_path / "export")
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before

    assert max(layouts.run(rank, 4)) < size / 2  # it has a quarter already
    assert (tmp_path / "export" / "model.safetensors").stat().st_size > size
