"""CUDA and NCCL, on one card. Each rank gets a host id of its own, so that NCCL lets them share."""

import time

import pytest
import torch
import torch.distributed as dist

from distctx import CollectiveMismatch, LaunchError, RankFailure
from tests import faults, jobs, training

pytestmark = pytest.mark.gpu
SHARED_CARD = [
    {
        "RANK": r,
        "WORLD_SIZE": 2,
        "NCCL_HOSTID": f"host{r}",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": 1,
    }
    for r in range(2)
]


def on_the_card(fn, **options):
    return jobs.outcomes_of(jobs.in_block(fn, device="cuda:0", **options), SHARED_CARD)


def test_one_rank_takes_the_card_and_nccl():
    main = jobs.in_block(lambda ctx: (str(ctx.device), dist.get_backend()))
    assert jobs.alone(main) == ("cuda:0", "nccl")


def test_two_ranks_that_would_share_a_card_by_accident_are_refused():
    outcomes = jobs.outcomes_of(jobs.in_block(print), SHARED_CARD, {"CUDA_VISIBLE_DEVICES": 0})
    assert all(isinstance(outcome.error, LaunchError) for outcome in outcomes)


def test_tensors_stay_on_their_side_and_reductions_do_not_wait_for_the_card():
    def rank(ctx):
        value = {
            "card": torch.full((2, 3), ctx.rank + 1.0, device=ctx.device).t(),
            "cpu": torch.ones(2),
        }
        weight = torch.tensor(2.0 * ctx.rank + 1, device=ctx.device)
        ctx.all_reduce(value["card"])
        torch.cuda.set_sync_debug_mode("error")
        mean = ctx.all_reduce(value["card"], "mean", weight=weight)
        moved = ctx.all_gather(value)[1], ctx.broadcast(value, src=1), ctx.all_concat(value)
        torch.cuda.set_sync_debug_mode("default")
        assert all(each["card"].is_cuda and each["cpu"].is_cpu for each in moved)
        assert ctx.split(ctx.rank).all_reduce(weight) == weight
        return mean.unique().tolist(), [each["card"][-1, -1].item() for each in moved]

    assert jobs.values(on_the_card(rank)) == [([1.75], [2.0] * 3)] * 2


@pytest.mark.parametrize("kind", ["ddp", 2, 3])
@pytest.mark.parametrize(
    ("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 1e-2), ("fp16", 1e-2)]
)
def test_engines_agree_with_one_process(kind, precision, tolerance):
    def rank(ctx):
        return training.with_an_engine(ctx, "SGD", 0.2, 3, precision=precision).full_state_dict()

    weights = jobs.values(on_the_card(rank, backend=training.backend(kind)))[0]
    expected = training.in_one_process("SGD", 0.2, 3)[0]
    torch.testing.assert_close(weights, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("fault", [faults.die, faults.raise_key_error])
def test_no_wrong_value_is_seen_after_an_abort(fault):
    def rank(ctx):
        total = torch.ones(1, device=ctx.device)
        if ctx.rank == 1:
            jobs.wait_for("reducing")
            time.sleep(0.5)  # for the other rank's kernel to start
            fault()
        jobs.announce("reducing")
        dist.all_reduce(total)
        print("saw", total.item(), flush=True)

    survivor = on_the_card(rank)[0]
    assert isinstance(survivor.error, RankFailure) and survivor.error.rank == 1
    assert "saw" not in survivor.output


def test_uneven_batches_are_a_mismatch():
    def rank(ctx):
        model = ctx.wrap_ddp(training.net())
        for _ in range(4 - ctx.rank):
            training.loss_of(model, ctx.to_device(training.data(4))).backward()
        torch.cuda.synchronize()

    assert all(isinstance(outcome.error, CollectiveMismatch) for outcome in on_the_card(rank))
