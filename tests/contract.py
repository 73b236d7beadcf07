"""What every context does, however its ranks are run. Each check takes `(ctx, folder)`.

`ONE_RANK_CAN_TELL` hold when all ranks pass the same value, so they hold on the fake as well.
"""

import argparse
import collections
import copy
import enum
import math
import threading
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import distctx
from distctx import CollectiveMismatch, DistributedContext, DivergenceWarning, UsageError

ONE_RANK_CAN_TELL, NEEDS_PEERS = [], []
Pair = collections.namedtuple("Pair", "left right")


class Colour(enum.Enum):
    RED = 1


class Picky(Exception):
    def __init__(self, path, reason):
        super().__init__(f"{path}: {reason}")


class OnlyRankOneFails:
    def __reduce__(self):
        return _fail_on_rank_one, ()


def _fail_on_rank_one():
    if DistributedContext.current().rank == 1:
        raise ImportError("no module named 'private'")
    return "fine"


@ONE_RANK_CAN_TELL.append
def properties_agree(ctx, folder):
    assert ctx.is_active and ctx.device == torch.device("cpu")
    assert (ctx.is_leader, ctx.is_distributed) == (ctx.rank == 0, ctx.world_size > 1)
    assert (ctx.node.rank, ctx.node.world_size) == (ctx.local_rank, ctx.local_world_size)
    assert ctx.is_local_leader == (ctx.local_rank == 0)
    assert ctx.launch_info.world_size == ctx.process_group.size() == ctx.world_size
    assert ctx.node.num_nodes == 1 and copy.deepcopy({"ctx": ctx})["ctx"] is ctx


@ONE_RANK_CAN_TELL.append
def reductions_keep_structure_and_kind(ctx, folder):
    n = ctx.world_size
    loss = torch.tensor(2.0, requires_grad=True) * 1
    value = {"pair": Pair(1, 0.5), "loss": loss, "np": [np.float32(2), np.arange(3)], "b": True}
    total = ctx.all_reduce(value)
    assert list(total) == list(value) and type(total["pair"]) is Pair
    assert total["pair"] == (n, 0.5 * n) and type(total["pair"].left) is int and total["b"] == n
    assert total["loss"] == 2 * n and not total["loss"].requires_grad and loss == 2
    assert type(total["np"][0]) is np.float32 and total["np"][1].tolist() == [0, n, 2 * n]
    assert type(ctx.all_reduce(3, "mean")) is float
    assert ctx.all_reduce(2**70 + 1) == n * (2**70 + 1)
    assert ctx.all_reduce(2, dist.ReduceOp.PRODUCT) == 2**n
    assert ctx.all_reduce(5.0, "avg", weight=3) == 5.0
    assert (ctx.reduce(1, dst=n - 1) is None) == (ctx.rank != n - 1)


@ONE_RANK_CAN_TELL.append
def reducing_in_place_reuses_the_tensor(ctx, folder):
    for tensor in (torch.ones(4), torch.ones(400), torch.ones(40, 40).t()[::2]):
        address = tensor.data_ptr()
        assert ctx.all_reduce(tensor, inplace=True) is tensor
        assert tensor.data_ptr() == address and (tensor == ctx.world_size).all()


@ONE_RANK_CAN_TELL.append
def gathers_have_one_shape_at_every_size(ctx, folder):
    n = ctx.world_size
    assert [each.dim() for each in ctx.all_gather(torch.tensor(1.0))] == [0] * n
    assert ctx.all_concat(torch.tensor(1.0)).shape == (n,)
    assert ctx.all_concat(torch.ones(5000, 2)).shape == (5000 * n, 2)
    assert ctx.gather("x") == (["x"] * n if ctx.is_leader else None)
    assert ctx.broadcast({"k": Colour.RED}) == {"k": Colour.RED}
    assert ctx.scatter(list(range(n))) == ctx.rank
    assert ctx.any(True) is True and ctx.all(torch.tensor(False)) is False
    ctx.assert_same({"nan": math.nan, "set": {"a", "b"}, "args": argparse.Namespace(lr=1)})


@ONE_RANK_CAN_TELL.append
def bad_input_is_named_and_harmless(ctx, folder):
    for call, words in [
        (lambda: ctx.all_reduce(1, "median"), "'median'.*sum, mean"),
        (lambda: ctx.all_reduce({"a": "text"}), "str.*all_gather"),
        (lambda: ctx.all_reduce(1, weight=2), "op='mean'"),
        (lambda: ctx.all_reduce(1, "mean", weight=-1), "weight=-1"),
        (lambda: ctx.all_reduce(torch.ones(2).int(), "mean", inplace=True), "cannot be in place"),
        (lambda: ctx.broadcast(1, src=ctx.world_size), f"src={ctx.world_size}"),
        (lambda: ctx.gather(1, dst=-1), "dst=-1"),
        (lambda: ctx.reduce(1, dst=None), "dst=None"),
        (lambda: ctx.scatter([0] * 99), "99 values"),
        (lambda: ctx.all_gather(threading.Lock()), "cannot be pickled"),
        (lambda: ctx.all_concat(3), "cannot join int"),
        (lambda: ctx.any(torch.ones(2)), "neither true nor false"),
        (lambda: ctx.barrier(timeout=-1), "timeout is -1"),
        (lambda: ctx.sampler(range(3), tail="even"), "tail='even'"),
        (lambda: ctx.sync_params([1]), "got int"),
        (lambda: ctx.split(math.nan), "colours"),
        (lambda: ctx.seed("7"), "seed='7'"),
        (lambda: ctx.wrap_ddp(nn.ReLU()), "nothing to train"),
        (lambda: ctx.leader_only(ctx.leader_only(print)), "already has a leader guard"),
    ]:
        with pytest.raises(UsageError, match=words):
            call()
    assert ctx.all_reduce(1) == ctx.world_size


@ONE_RANK_CAN_TELL.append
def guards_run_on_the_leader_and_refuse_collectives(ctx, folder):
    assert ctx.leader_only(lambda: 1)() == (1 if ctx.is_leader else None)
    assert ctx.leader_only(default=0)(lambda: 1)() == int(ctx.is_leader)
    assert ctx.node.leader_only(default=0)(lambda: 1)() == int(ctx.is_local_leader)
    if ctx.is_leader:
        with pytest.raises(UsageError, match="inside the leader-only"):
            ctx.leader_only(lambda: ctx.all_reduce(1))()
    with ctx.leader_first():
        assert ctx.from_leader(lambda: ctx.rank) == ctx.rank  # locally
        with pytest.raises(UsageError, match="leader_first"):
            ctx.barrier()


@ONE_RANK_CAN_TELL.append
def an_engine_trains_and_resumes(ctx, folder):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    engine = ctx.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
    loader = ctx.loader(torch.arange(96.0).view(-1, 2), train=True, batch_size=2)
    checkpoints = ctx.checkpoints(folder / "run", {"engine": engine, "loader": loader})
    assert checkpoints.restore() is None and ctx.unwrap(engine) is model
    for batch in engine.accumulate(loader, 2):
        engine.backward(engine(batch).sigmoid().mean())
        engine.step()
    checkpoints.save(engine.updates)
    trained = copy.deepcopy(model.state_dict())
    nn.init.zeros_(model[0].weight)
    assert checkpoints.restore() == math.ceil(len(loader) / 2) and loader.epoch == 1
    torch.testing.assert_close(model.state_dict(), trained, rtol=0, atol=0)


@NEEDS_PEERS.append
def numbers_are_those_of_one_process(ctx, folder):
    rank, n = ctx.rank, ctx.world_size
    assert ctx.all_reduce(rank + 1, "mean") == (n + 1) / 2
    forwards, backwards = {"a": 1, "b": 10}, {"b": 10, "a": 1}
    assert ctx.all_reduce(backwards if rank else forwards) == {"a": n, "b": 10 * n}
    for shape in ((), (1000,)):
        mean, count = [(1.0, 3), (2.0, 1), (math.nan, 0)][min(rank, 2)]
        result = ctx.all_reduce(torch.full(shape, mean), "mean", weight=count)
        assert (result == (1.25 if n > 1 else 1.0)).all()
        for op in ("min", "max"):
            spoiled = torch.full(shape, math.nan if rank == n - 1 else 1.0)
            assert ctx.all_reduce(spoiled, op).isnan().all()
        assert (ctx.all_reduce(torch.full(shape, 6e4).half(), "mean") == 6e4).all()
        if n > 1:
            with pytest.raises(UsageError, match=r"torch\.uint8 cannot hold"):
                ctx.all_reduce(torch.full(shape, 200, dtype=torch.uint8))
    hits = [index % 2 for index in ctx.sampler(range(10), tail="exact")]
    assert ctx.all_reduce([sum(hits), len(hits)]) == [5, 10]


@NEEDS_PEERS.append
def values_of_any_size_arrive_in_rank_order(ctx, folder):
    rank, n = ctx.rank, ctx.world_size

    def value(r):
        big = torch.full((9000 * r, 2), r).t()
        return {"big": big, "np": np.full(5000 * r, r), "list": [r + 0.5] * 9000 * r, "r": r}

    torch.testing.assert_close(ctx.all_gather(value(rank)), [value(r) for r in range(n)])
    gathered = ctx.gather(value(rank)["big"], dst=n - 1)
    torch.testing.assert_close(
        gathered, [value(r)["big"] for r in range(n)] if rank == n - 1 else None
    )
    assert ctx.broadcast(value(rank), src=n - 1)["np"].tolist() == [n - 1] * 5000 * (n - 1)
    dealt = ctx.scatter([value(r)["big"] for r in range(n)] if rank == 0 else None)
    assert torch.equal(dealt, value(rank)["big"])

    rows = [2, 0, 5, 1][rank]
    mine = torch.full((rows, 3), rank) if rows else torch.empty(0)
    joined = ctx.all_concat({"x": mine, "ids": [rank] * rows})
    assert (
        joined["x"][:, 0].tolist() == joined["ids"] == [0, 0, 2, 2, 2, 2, 2, 3][: len(joined["x"])]
    )
    assert len(joined["x"]) == sum([2, 0, 5, 1][:n]) and joined["x"].dtype == torch.int64


@NEEDS_PEERS.append
def concatenated_gradients_average_to_the_one_process_ones(ctx, folder):
    torch.manual_seed(0)
    data, model = torch.randn(2 * ctx.world_size, 3), nn.Linear(3, 2)
    reference = copy.deepcopy(model)
    (reference(data) @ reference(data).t()).logsumexp(1).mean().backward()
    wrapped = ctx.wrap_ddp(model)
    everything = ctx.all_concat(wrapped(data[2 * ctx.rank : 2 * ctx.rank + 2]), grad=True)
    (everything @ everything.t()).logsumexp(1).mean().backward()
    torch.testing.assert_close(model.weight.grad, reference.weight.grad)


@NEEDS_PEERS.append
def a_value_that_one_rank_cannot_carry_raises_on_all(ctx, folder):
    last = ctx.world_size - 1
    with pytest.raises(UsageError, match=f"rank {last}: the value cannot be pickled"):
        ctx.all_gather(threading.Lock() if ctx.rank == last else 1)
    if ctx.is_distributed:
        with pytest.raises(UsageError, match=r"rank 1: .* cannot be unpickled .*private"):
            ctx.broadcast(OnlyRankOneFails())
        with pytest.raises(CollectiveMismatch, match=r"value\['lr'\]:\n.*0\.1.*\n.*0\.2"):
            ctx.assert_same({"lr": 0.2 if ctx.rank == last else 0.1, "same": torch.ones(2)})
    ctx.barrier()


@NEEDS_PEERS.append
def shared_guards_share_results_and_exceptions(ctx, folder):
    def fail():
        raise Picky("data.csv", "no such column")

    assert ctx.from_leader(lambda a, b: (ctx.rank, a, b), 1, b=2) == (0, 1, 2)
    assert distctx.leader_only(share=True)(lambda: ctx.rank)() == 0
    assert distctx.local_leader_only(share=True)(lambda: ctx.rank)() == ctx.rank - ctx.local_rank
    with pytest.raises(Picky, match=r"data\.csv: no such column") as caught:
        ctx.from_leader(fail)
    assert ctx.is_leader or "in fail" in str(caught.value.__cause__)
    with pytest.raises(Picky), ctx.leader_first():
        assert ctx.is_leader
        fail()
    with ctx.leader_first():
        assert ctx.is_leader != (folder / "made").exists()
        (folder / "made").touch()


@NEEDS_PEERS.append
def subgroups_count_ranks_within_themselves(ctx, folder):
    half = ctx.split(ctx.rank % 2)
    mates = list(range(ctx.rank % 2, ctx.world_size, 2))
    assert half.all_gather(ctx.rank) == mates and half.rank == ctx.rank // 2
    assert half.broadcast(torch.full((9000,), ctx.rank), src=len(mates) - 1)[0] == mates[-1]
    assert half.split("all").all_reduce(1) == len(mates)
    assert ctx.node.all_gather(ctx.node_rank) == [ctx.node_rank] * ctx.local_world_size
    model = half.wrap_ddp(nn.Linear(1, 1))
    model(torch.full((1, 1), float(ctx.rank))).sum().backward()
    assert model.module.weight.grad.item() == sum(mates) / len(mates)


@NEEDS_PEERS.append
def the_leader_may_evaluate_alone(ctx, folder):
    ctx.seed(1, per_rank=True)
    model = ctx.wrap_ddp(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        model.train()(torch.randn(4, 3)).pow(3).sum().backward()
        optimizer.step()
        with torch.no_grad():
            for _ in range(2 * ctx.is_leader):
                model.eval()(torch.randn(4, 3))
    with torch.no_grad():
        ctx.assert_same(model.eval()(torch.ones(1, 3)))


@NEEDS_PEERS.append
def files_and_parameters_reach_every_rank(ctx, folder):
    saved = {"args": argparse.Namespace(out=folder), "best": np.float64(0.5), "rank": ctx.rank}
    ctx.save(saved, folder / "new" / "file.pt")
    assert ctx.load(folder / "new" / "file.pt") == {**saved, "rank": 0}
    with pytest.raises(FileNotFoundError, match=r"absent\.pt"):
        ctx.load(folder / "absent.pt")
    norm, strided = nn.BatchNorm1d(2), torch.full((4, 4), ctx.rank, dtype=torch.int16)
    norm.running_mean += ctx.rank
    ctx.sync_params(norm, src=ctx.world_size - 1)
    ctx.sync_params([strided[:, ::2]])
    assert norm.running_mean[0] == ctx.world_size - 1
    assert strided[0].tolist() == [0, ctx.rank, 0, ctx.rank]


@NEEDS_PEERS.append
def equal_tags_make_different_lines_silent(ctx, folder):
    assert len(list(ctx.lockstep(range(5 if ctx.rank < ctx.world_size - 1 else 4)))) == 4
    with warnings.catch_warnings():
        warnings.simplefilter("error", DivergenceWarning)
        if ctx.is_leader:
            ctx.barrier()
            total = ctx.all_reduce(1, tag="count")
        else:
            ctx.barrier()
            total = ctx.all_reduce(1, tag="count")
        assert total == ctx.world_size
