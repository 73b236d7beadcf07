"""What is particular to FSDP and tensor parallelism. test_loops has what all strategies share."""

import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from distctx import (
    CheckpointError,
    CollectiveMismatch,
    CollectiveTimeout,
    DistributedContext,
    FSDPBackend,
    Timeouts,
    UsageError,
)
from distctx.backends.fsdp import adapter
from distctx.checkpoint.storage import LocalStorage
from distctx.testing import simulate
from distctx.training.model import blocks
from tests import faults, jobs, training

pytestmark = pytest.mark.skipif(not training.HAS_FSDP, reason="FSDP2 needs a GPU on this torch")


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(5), nn.Linear(5, 8), nn.Linear(8, 5)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Blocks(nn.Module):
    """With a parameter of no dimensions, which FSDP cannot shard."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(5, 3)
        self.scale = nn.Parameter(torch.tensor(0.9))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x) * self.scale


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def in_one_process(model):
    optimizer = sgd(model)
    for batch in training.data().split(24):
        training.loss_of(model, batch).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), norm.item()


def train(ctx, engine, batches=slice(None)):
    """Ranks that do not divide a batch get different numbers of rows."""
    rows = ctx.to_device(training.data())
    mine = [batch[ctx.rank :: ctx.world_size] for batch in rows.split(8)[batches]]
    for batch in engine.accumulate(mine, 3, weight=len):
        engine.backward(training.loss_of(engine, batch))
        engine.step()
    return engine.full_state_dict(), engine.grad_norm


def prepared(ctx, model, **options):
    return ctx.prepare(model, sgd(model), clip_norm=0.2, **options)


def tensor_parallel(ctx, own_fully_shard=False):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    mesh, model = ctx.mesh(dp=-1, tp=2), Blocks()
    for layer in model.layers:
        plan = {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
        parallel.parallelize_module(layer, mesh["tp"], plan)
        if own_fully_shard:
            fully_shard(layer, mesh=mesh["dp"])
    return ctx.subgroup(mesh["dp"]), model


@pytest.mark.parametrize(
    ("size", "options"),
    [(1, {}), (2, {}), (3, {}), (4, {"shard_size": 2}), (2, {"wrap": nn.Linear})],
)
def test_it_ends_where_one_process_does(size, options):
    def rank(ctx):
        engine = prepared(ctx, Blocks())
        assert engine.module.head.weight.to_local().shape[0] < 3 or size == 1
        return train(ctx, engine)

    close(jobs.run(rank, size, backend=FSDPBackend(**options))[0], in_one_process(Blocks()))


def test_shards_can_stay_within_a_node_however_ranks_are_placed():
    def rank(ctx):
        engine = prepared(ctx, Blocks())
        return engine.module.head.weight.device_mesh.mesh.tolist(), train(ctx, engine)

    ranks = [{"RANK": rank, "WORLD_SIZE": 4, "NODE_RANK": rank % 2} for rank in range(4)]
    layout, result = jobs.run(rank, ranks, backend=FSDPBackend(shard_size="node"))[0]
    assert layout == [[0, 2], [1, 3]]
    close(result, in_one_process(Blocks()))


@pytest.mark.parametrize(
    ("backend", "own_fully_shard"), [("fsdp", False), ("torch", True), ("torch", False)]
)
@pytest.mark.quick
def test_tensor_parallelism_trains_evaluates_and_resumes(backend, own_fully_shard, tmp_path):
    def rank(ctx):
        dp, model = tensor_parallel(ctx, own_fully_shard)
        engine = prepared(ctx, model, nonfinite="skip")
        assert engine.data_parallel.all_gather(ctx.rank) == dp.all_gather(ctx.rank)
        train(dp, engine, slice(3))
        with pytest.raises(CheckpointError, match="whole job's context"):
            dp.checkpoints(tmp_path / f"part{ctx.rank % 2}", {"engine": engine}).save(1)
        ctx.checkpoints(tmp_path / "run", {"engine": engine}).save(1)
        engine = prepared(*tensor_parallel(ctx, not own_fully_shard))
        ctx.checkpoints(tmp_path / "run", {"engine": engine}).restore()
        with engine.evaluating() as whole:
            for _ in range(1 + dp.rank):
                output = whole(torch.ones(1, 5)) + 0
        ctx.assert_same(output)
        return train(dp, engine, slice(3, None))

    def plain(ctx):
        engine = prepared(ctx, Blocks())
        ctx.checkpoints(tmp_path / "run", {"engine": engine}).restore()
        return train(ctx, engine, slice(3, None))

    results, expected = jobs.run(rank, 4, backend=backend), in_one_process(Blocks())
    close([results[0], results[1], simulate(plain, 1)[0]], [expected] * 3)
    assert results[2][0] is None


def test_a_nan_on_one_tensor_parallel_rank_is_skipped_by_all():
    def rank(ctx):
        dp, model = tensor_parallel(ctx)
        engine = prepared(dp, model, nonfinite="skip")
        engine.backward(training.loss_of(engine, training.data(2)))
        if ctx.rank == 3:
            model.layers[0].up.weight.grad.to_local().fill_(torch.nan)
        with pytest.warns(RuntimeWarning, match=r"skipped.*layers\.0\.up\.weight"):
            engine.step()
        return engine.full_state_dict()

    close(jobs.run(rank, 4, backend="fsdp")[:2], [Blocks().state_dict()] * 2)


def test_replicas_of_a_model_that_the_user_has_sharded_start_alike():
    def rank(ctx):
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(ctx.rank)
        model = fully_shard(nn.Linear(5, 4), mesh=ctx.mesh(replicate=2, shard=1))
        prepared(ctx, model)
        ctx.assert_same(model.weight.to_local())

    jobs.run(rank, 2)


@pytest.mark.parametrize("how", ["recomputed", "compiled", "in bf16", "with Muon"])
@pytest.mark.quick
def test_it_works_with(how):
    def build(ctx):
        from torch.distributed.fsdp import MixedPrecisionPolicy

        model, options = Blocks(), {}
        optimizers = [sgd(model)]
        if how == "recomputed":
            model.layers[0] = checkpoint_wrapper(model.layers[0])
        if how == "with Muon":
            matrices, rest = (
                [p for p in model.parameters() if (p.dim() == 2) is x] for x in (True, False)
            )
            optimizers = [torch.optim.Muon(matrices, lr=0.01), torch.optim.SGD(rest, lr=0.1)]
        if how == "compiled" and ctx.world_size > 1:
            model = torch.compile(model, backend="aot_eager")
        if how == "in bf16":
            options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
        backend = FSDPBackend(**options) if ctx.world_size > 1 else "torch"
        with DistributedContext.auto(backend=backend) as inner:
            return train(inner, inner.prepare(model, optimizers, clip_norm=0.2))[0]

    if how == "with Muon" and not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")
    tolerance = 5e-3 if how in ("in bf16", "with Muon") else 1e-5  # Muon computes in bf16
    torch.testing.assert_close(jobs.run(build, 2)[0], simulate(build, 1)[0], rtol=0, atol=tolerance)


def test_the_default_blocks():
    class Named(nn.Module):
        _no_split_modules = ["Block"]

    model, named = Blocks(), Named()
    named.inner, named.more = Blocks(), nn.ModuleList([nn.Linear(1, 1)])
    tied = training.net()
    assert set(blocks.choose(model, None)) == set(model.layers)
    assert set(blocks.choose(named, None)) == set(named.inner.layers)
    assert set(blocks.choose(tied, None)) == {tied[0], tied[6]}


def test_an_in_place_change_to_a_blocks_output_keeps_its_gradient():
    def rank(ctx):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 4), nn.ReLU(True), nn.Linear(4, 1))
        engine = prepared(ctx, model)
        engine.backward(engine(torch.ones(2, 3, 5)).sum())
        engine.step()
        return engine.full_state_dict()

    close(jobs.run(rank, 2, backend="fsdp")[0], simulate(rank, 1)[0])


def test_a_forward_pass_with_no_backward_loses_no_write_and_hides_no_update():
    def rank(ctx):
        engine = prepared(ctx, Blocks())
        for _ in range(2):
            engine.backward(training.loss_of(engine, training.data(4)))
            engine(torch.ones(1, 5))
            engine.step()
            engine(torch.ones(1, 5))
            with torch.no_grad():
                engine.module.head.weight.mul_(0.5)
        return engine.full_state_dict()

    close(jobs.run(rank, 2, backend="fsdp")[0], simulate(rank, 1)[0])


def test_a_sparse_embedding_that_is_each_ranks_own_learns_from_its_rank_alone():
    def rank(ctx):
        model = nn.Sequential(nn.Embedding(2, 1, sparse=True), nn.Linear(1, 1))
        model._ddp_params_and_buffers_to_ignore = ["0.weight"]
        nn.init.zeros_(model[0].weight)
        nn.init.ones_(model[1].weight)
        engine = ctx.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
        engine.backward(engine(torch.tensor([ctx.rank])).sum())
        engine.step()
        return model[0].weight.flatten().tolist()

    assert jobs.run(rank, 2, backend="fsdp") == [[-1, 0], [0, -1]]


def uneven_training(ctx, engine):
    for _ in range(4 - ctx.rank):
        engine.backward(training.loss_of(engine, training.data(2)))
        engine.step()
    ctx.barrier()


def uneven_evaluation(ctx, engine):
    with engine.evaluating(gather=False) as model:
        for _ in range(4 - ctx.rank):
            model(torch.ones(1, 5))
    uneven_training(ctx, engine)


def uneven_window(ctx, engine):
    for window in range(4):
        for batch in engine.accumulate([training.data(2)] * (2 + (window == 2) * ctx.rank), 3):
            engine.backward(training.loss_of(engine, batch))
            engine.step()


def different_blocks(ctx, engine):
    for step in range(4):
        if (step, ctx.rank) == (3, 1):
            engine.module.layers = engine.module.layers[::-1]
        engine.backward(training.loss_of(engine, training.data(2)))
        engine.step()


@pytest.mark.parametrize(
    "loop", [uneven_training, uneven_evaluation, uneven_window, different_blocks]
)
def test_ranks_that_part_ways_get_a_mismatch_that_names_the_cure(loop):
    main = jobs.in_block(lambda ctx: loop(ctx, prepared(ctx, Blocks())), backend="fsdp")
    for outcome in jobs.outcomes_of(main, 2):
        assert isinstance(outcome.error, CollectiveMismatch), outcome
        assert "(FSDP)" in str(outcome.error) and "ctx.padded" in str(outcome.error)


def test_torch_save_refuses_shards_and_takes_what_is_whole(tmp_path):
    def rank(ctx):
        model, path = training.net(), tmp_path / f"{ctx.rank}.pt"
        optimizer = torch.optim.AdamW(model.parameters())
        engine = ctx.prepare(model, optimizer)
        engine.backward(training.loss_of(engine, training.data(4)))
        engine.step()
        state = model.state_dict()
        clones = {name: value.cpu().clone() for name, value in state.items()}
        for shards in (state, copy.deepcopy(state), clones, optimizer.state_dict()):
            with pytest.raises(UsageError, match="holds only this rank's shard"):
                torch.save(shards, path)
        # Other pickling is as in plain torch, whose `async_save` sends shards to a process.
        assert pickle.loads(pickle.dumps(state))["6.bias"].placements == state["6.bias"].placements
        with engine.evaluating():
            torch.save(model.state_dict(), path)
        return engine.full_state_dict()

    whole = jobs.run(rank, 2, backend="fsdp")[0]
    close(torch.load(tmp_path / "1.pt"), whole)


def test_uneven_batches_are_a_mismatch_for_a_model_that_was_never_prepared():
    def rank(ctx):
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(nn.Linear(4, 4), reshard_after_forward=True)
        with torch.no_grad():
            rows = [model(x) for x in ctx.loader(torch.randn(9, 4), train=False, batch_size=4)]
        ctx.all_concat(torch.cat(rows))

    for outcome in jobs.outcomes_of(jobs.in_block(rank), 2):
        assert isinstance(outcome.error, CollectiveMismatch) and "ctx.padded" in str(outcome.error)


@pytest.mark.parametrize("parallel", [False, True])
def test_a_rank_that_is_late_inside_a_forward_pass_is_named(parallel):
    def rank(ctx):
        dp, model = tensor_parallel(ctx) if parallel else (ctx, Blocks())
        engine = prepared(dp, model)
        engine(torch.ones(1, 5))
        if ctx.rank == 1:
            model.layers[0].up.register_forward_hook(lambda *_: faults.be_late())
        ctx.barrier()
        with DistributedContext.auto(timeouts=Timeouts(collective=3)):
            engine(torch.ones(1, 5)).sum().item()

    backend = "torch" if parallel else "fsdp"
    for outcome in jobs.outcomes_of(jobs.in_block(rank, backend=backend), 2):
        assert isinstance(outcome.error, CollectiveTimeout) and outcome.error.missing == [1], (
            outcome
        )


@pytest.mark.quick
def test_the_model_is_plain_inside_evaluating_and_after_the_block_and_leaves_no_trace():
    def rank(ctx):
        engine = prepared(ctx, Blocks())
        weights = ctx.broadcast(train(ctx, engine)[0])
        with engine.evaluating() as model:
            twin = copy.deepcopy(model)
        for sharded in (model, model.layers[0]):
            with pytest.raises(UsageError, match=r"before prepare.*engine\.evaluating"):
                copy.deepcopy(sharded)
        dropped = weakref.ref(prepared(ctx, Blocks()).module)
        gc.collect()
        assert dropped() is None
        return engine.module, twin, weights

    def main():
        jobs.in_block(rank, backend="fsdp")()
        gc.collect()
        before = jobs.footprint()
        model, twin, weights = jobs.in_block(rank, backend="fsdp")()
        gc.collect()
        jobs.assert_nothing_left(before)
        for each in (model, twin):
            assert type(each) is Blocks and not adapter.units(each)
            close(copy.deepcopy(each).state_dict(), weights)
            each(torch.ones(1, 5)).sum().backward()

    jobs.values(jobs.outcomes_of(main, 2))


def test_misuse_is_named(tmp_path):
    def rank(ctx):
        model = Blocks()
        stale, second = list(model.parameters()), sgd(model.head)
        prepared(ctx, model)
        weight = model.head.weight
        for call, words in [
            (lambda: nn.utils.clip_grad_norm_(stale, 1.0), "before ctx.prepare"),
            (second.step, "before ctx.prepare"),
            (lambda: model.head(torch.ones(5)), "register_fsdp_forward_method"),
            (lambda: ctx.save(model.state_dict(), tmp_path / "x.pt"), "full_state_dict"),
            (lambda: ctx.save({"model": model}, tmp_path / "x.pt"), "full_state_dict"),
            (lambda: ctx.all_reduce(weight.norm(), "max"), "full_tensor"),
            (lambda: ctx.all_gather({"weight": weight}), "full_tensor"),
            (lambda: ctx.all_concat(weight), "full_tensor"),
            (lambda: ctx.assert_same(model), "full_tensor"),
            (lambda: ctx.sync_params(model), "engine.editing"),
            (lambda: ctx.wrap_ddp(model), "ctx.prepare"),
            (lambda: prepared(ctx, Blocks(), comm_hook=print), "no option comm_hook"),
        ]:
            with pytest.raises(UsageError, match=words):
                call()
        for backend, words in [({"shard_size": 3}, "divisor"), ({"wrap": nn.GRU}, "no module")]:
            with (
                DistributedContext.auto(backend=FSDPBackend(**backend)) as inner,
                pytest.raises(UsageError, match=words),
            ):
                prepared(inner, Blocks())

    jobs.run(rank, 2, backend="fsdp")
    assert not list(tmp_path.iterdir())
    for options in ({"wrap": "Block"}, {"shard_size": 0}, {"offload": True}):
        with pytest.raises(UsageError, match=next(iter(options))):
            FSDPBackend(**options)
    with pytest.raises(UsageError, match="processes=True"):
        simulate(lambda ctx: prepared(ctx, Blocks()), 2, backend="fsdp")


def test_a_model_that_the_user_has_sharded_can_be_saved_straight_after_an_evaluation(tmp_path):
    def build(ctx):
        from torch.distributed.fsdp import fully_shard

        model = training.net()
        fully_shard(model[6])
        state = {"model": fully_shard(model), "optimizer": torch.optim.AdamW(model.parameters())}
        return model, state["optimizer"], ctx.checkpoints(tmp_path, state)

    def rank(ctx):
        model, optimizer, checkpoints = build(ctx)
        training.loss_of(model, training.data(2)).backward()
        optimizer.step()
        with torch.no_grad():
            model(torch.ones(1, 5))
        checkpoints.save(1)
        _, again, checkpoints = build(ctx)
        return checkpoints.restore(), len(again.state) == len(optimizer.state)

    assert jobs.run(rank, 2) == [(1, True)] * 2


@pytest.mark.parametrize("kind", ["ddp", 3, "fsdp"])
@pytest.mark.quick
def test_recomputation_leaves_no_mark_on_a_checkpoint(kind, tmp_path):
    def rank(ctx):
        model = training.net()
        model[6] = checkpoint_wrapper(model[6])
        first, second = prepared(ctx, model), prepared(ctx, training.net())
        train(ctx, first)
        ctx.checkpoints(tmp_path, {"engine": first}).save(1)
        ctx.checkpoints(tmp_path, {"engine": second}).restore()
        return train(ctx, first), train(ctx, second)

    close(*jobs.run(rank, 2, backend=training.backend(kind))[0])


@pytest.mark.parametrize(("saver", "size"), [("ddp", 1), (3, 2), ("fsdp", 2), ("fsdp", 4)])
def test_a_rank_reads_only_its_own_part_whatever_wrote_the_checkpoint(saver, size, tmp_path):
    def engine_of(ctx):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 512), nn.Linear(512, 1024), nn.Linear(1024, 3))
        engine = prepared(ctx, model)
        return engine, ctx.checkpoints(tmp_path, {"engine": engine})

    def save(ctx):
        engine, checkpoints = engine_of(ctx)
        train(ctx, engine)
        checkpoints.save(1)
        return train(ctx, engine)

    def restore(ctx):
        engine, checkpoints = engine_of(ctx)
        LocalStorage.fingerprint = lambda self, name: manifest["files"][name.partition("/")[2]]
        before = jobs.bytes_read()
        checkpoints.restore()
        return jobs.bytes_read() - before, train(ctx, engine)

    expected = jobs.run(save, size, backend=training.backend(saver))[0]
    manifest = json.loads((tmp_path / "step-00000001" / "manifest.json").read_text())
    results = jobs.run(restore, 4, backend="fsdp")
    close(results[0][1], expected)
    total = sum(size for size, _ in manifest["files"].values())
    assert max(read for read, _ in results) < total * (0.6 if size == 2 else 0.35)
