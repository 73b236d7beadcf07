"""What must hold on a GPU. Each test runs on the pretend card, and on a real one under `-m gpu`."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distctx
from distctx import CollectiveMismatch, CollectiveTimeout, LaunchError, RankFailure, Timeouts
from distctx.cli import doctor
from tests import faults, jobs, training


def test_one_rank_takes_the_card_and_its_transport(card):
    main = jobs.in_block(lambda ctx: (str(ctx.device), dist.get_backend(), doctor.examine(ctx)))
    ((device, transport, report),) = jobs.values(card.outcomes(main, 1))
    assert (device, transport, report["ok"]) == (f"{card.name}:0", card.transport, True)


def test_two_ranks_that_would_share_a_card_by_accident_are_refused(card):
    for outcome in card.outcomes(jobs.in_block(print)):
        assert isinstance(outcome.error, LaunchError) and "device='cpu'" in str(outcome.error)


def test_ranks_can_stay_on_the_cpu(card):
    main = jobs.in_block(lambda ctx: (str(ctx.device), ctx.all_reduce(1)), device="cpu")
    assert jobs.values(card.outcomes(main)) == [("cpu", 2)] * 2


def test_tensors_stay_on_their_side_and_collectives_do_not_wait_for_the_card(card):
    def rank(ctx):
        strided = torch.full((2, 3), ctx.rank + 1.0, device=ctx.device).t()
        value = {"card": strided, "cpu": torch.ones(9000)}
        weight = torch.tensor(2.0 * ctx.rank + 1, device=ctx.device)

        def communicate():
            mean = ctx.all_reduce(strided, "mean", weight=weight)
            moved = [ctx.all_gather(value)[1], ctx.broadcast(value, src=1), ctx.all_concat(value)]
            return mean, [*moved, ctx.scatter([value, value], src=1)]

        communicate()  # NCCL connects at first use
        with card.never_waiting():
            mean, moved = communicate()
        assert all(each["card"].device == ctx.device and each["cpu"].is_cpu for each in moved)
        assert ctx.split(ctx.rank).all_reduce(weight) == weight
        return mean.cpu().unique().tolist(), [each["card"][-1, -1].item() for each in moved]

    assert card.run(rank) == [([1.75], [2.0] * 4)] * 2


def test_reductions_give_on_the_card_what_they_give_on_the_cpu(card):
    def rank(ctx):
        for dtype in (torch.bool, torch.int16, torch.int64, torch.bfloat16, torch.complex64):
            plain = (torch.arange(50) % 3 + ctx.rank).to(dtype)
            for op in ["sum", "mean", "prod"] + ["min", "max"] * (not dtype.is_complex):
                on_card = ctx.all_reduce(plain.to(ctx.device), op)
                torch.testing.assert_close(on_card.cpu(), ctx.all_reduce(plain, op))

    card.run(rank)


@pytest.mark.parametrize("kind", ["ddp", "flat"])
@pytest.mark.quick
def test_an_engine_agrees_with_one_process(card, kind):
    def rank(ctx):
        return training.with_an_engine(ctx, "SGD", 0.2, 3).full_state_dict()

    def main():
        return jobs.in_block(rank, device=f"{card.name}:0", backend=training.backend(kind))()

    weights = jobs.values(card.outcomes(main))[0]
    expected = training.in_one_process("SGD", 0.2, 3)[0]
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)


def steps_with_a_metric(ctx, **options):
    """Yields after each step. The first few set things up."""
    model = training.net(norm=True)
    engine = ctx.prepare(model, training.optimizer_for(model, "AdamW"), clip_norm=1.0, **options)
    batch = ctx.to_device(training.data(4))
    for each in engine.accumulate([batch] * 40, 2, weight=len):
        loss = training.loss_of(engine, each)
        engine.backward(loss)
        ctx.all_reduce({"loss": loss.detach(), "rows": len(each)}, "mean")
        if engine.step():
            yield engine.updates


def test_a_training_step_with_a_metric_never_waits_for_the_card(card):
    def rank(ctx):
        steps = steps_with_a_metric(ctx, nonfinite="apply")
        next(steps), next(steps)
        with card.never_waiting():
            return list(steps)[-1]

    assert card.run(rank) == [20, 20]


def test_a_resumed_run_equals_the_unbroken_one(card, tmp_path):
    def rank(ctx):
        whole, _ = training.resumable(ctx, tmp_path / "whole")
        training.resumable(ctx, tmp_path / "broken", stop=2)
        return whole, *training.resumable(ctx, tmp_path / "broken")

    whole, resumed, step = card.run(rank)[0]
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert step == 2


@pytest.mark.parametrize("background", [False, True])
def test_a_dicts_tensors_come_back_where_they_were(card, background, tmp_path):
    def rank(ctx):
        state = {"average": torch.ones(2, device=ctx.device), "count": torch.ones(1)}
        ctx.checkpoints(tmp_path, {"state": state}).save(1, background=background)
        state["average"] += 1
        fresh = {"average": None}
        ctx.checkpoints(tmp_path, {"state": fresh}).restore()
        return {name: (value.device.type, value.tolist()) for name, value in fresh.items()}

    assert card.run(rank) == [{"average": (card.name, [1, 1]), "count": ("cpu", [1])}] * 2


def test_a_splits_batch_norm_syncs_over_the_split_and_can_be_copied(card):
    def rank(ctx):
        alone, layer = (
            ctx.split(ctx.rank),
            nn.SyncBatchNorm(2, affine=False, track_running_stats=False),
        )
        model = nn.Sequential(nn.Linear(2, 2), layer)
        alone.prepare(model, torch.optim.SGD(model.parameters()))
        assert layer.process_group is copy.deepcopy(layer).process_group is alone.process_group
        return layer

    def main():
        layer = jobs.in_block(rank, device=f"{card.name}:0")()
        return type(layer), layer.process_group

    assert jobs.values(card.outcomes(main)) == [(nn.SyncBatchNorm, None)] * 2


def gradient_sync(ctx):
    model, batch = ctx.wrap_ddp(training.net()), ctx.to_device(training.data(4))
    return lambda: training.loss_of(model, batch).backward()


def context_call(ctx):
    return lambda: ctx.all_reduce(torch.ones(999, device=ctx.device))


def raw_call(ctx):
    return lambda: dist.all_reduce(torch.ones(1, device=ctx.device))


@pytest.mark.parametrize("collective", [gradient_sync, context_call, raw_call])
def test_a_collective_that_hangs_on_every_rank_is_warned_of_and_times_out(card, collective):
    def rank(ctx):
        call, one = collective(ctx), torch.ones(1, device=ctx.device)
        call(), call(), call()
        card.prepare_to_hang()
        ctx.barrier()
        with type(ctx).auto(timeouts=Timeouts(stall=1, collective=3)):
            card.hang()
            call()
            print("saw", one.item(), flush=True)

    outcomes = card.block(rank)
    for outcome in outcomes:
        assert isinstance(outcome.error, CollectiveTimeout) and outcome.error.missing == [], outcome
        assert "a link or a device has stopped" in str(outcome.error)
        assert "saw" not in outcome.output and "ends its process" not in outcome.output
    warning = r"a collective on the device has waited [12] s"
    assert any(re.search(warning, outcome.output) for outcome in outcomes)


def test_a_late_rank_is_named_by_those_that_wait_for_the_card(card):
    def rank(ctx):
        call, one = raw_call(ctx), torch.ones(1, device=ctx.device)
        call()
        card.prepare_to_hang()
        ctx.barrier()
        with type(ctx).auto(timeouts=Timeouts(collective=4)):
            if ctx.rank == 1:
                faults.be_late()
            card.hang()
            call()
            one.item()

    for outcome in card.block(rank):
        assert isinstance(outcome.error, CollectiveTimeout) and outcome.error.missing == [1]
        assert "in be_late" in str(outcome.error)


@pytest.mark.parametrize("fault", [faults.die, faults.raise_key_error])
def test_no_wrong_value_is_seen_after_an_abort_and_the_cause_is_printed_first(any_nccl, fault):
    card = any_nccl

    def rank(ctx):
        total = torch.ones(1, device=ctx.device)
        if ctx.rank == 1:
            jobs.wait_for("reducing")
            fault()
        if card.name != "cuda":  # a real one hangs by itself, for want of the other rank
            card.hang()
        dist.all_reduce(total)
        jobs.announce("reducing")
        print("saw", total.item(), flush=True)

    survivor = card.block(rank)[0]
    assert isinstance(survivor.error, RankFailure) and survivor.error.rank == 1
    assert "saw" not in survivor.output and "RankFailure: rank 1" in survivor.output


def test_uneven_batches_are_a_mismatch_at_the_users_line(card):
    def rank(ctx):
        sync = gradient_sync(ctx)
        for step in range(4 - ctx.rank):
            if step == 3 and card.name != "cuda":
                card.hang()
            sync()

    for outcome in card.block(rank):
        assert isinstance(outcome.error, CollectiveMismatch), outcome
        assert "the end of the program" not in str(outcome.error)


def test_two_stuck_groups_are_both_freed(any_nccl):
    def rank(ctx):
        groups, value = [dist.new_group() for _ in range(2)], torch.ones(1, device=ctx.device)
        for group in groups:
            dist.all_reduce(value, group=group)
        value.item()
        if ctx.rank == 1:
            jobs.wait_for("stuck")
            faults.raise_key_error()
        if any_nccl.name != "cuda":  # a real one hangs by itself, for want of the other rank
            any_nccl.hang()
        for group in groups:
            dist.all_reduce(value, group=group, async_op=True)
        jobs.announce("stuck")
        torch.get_device_module(ctx.device).synchronize()

    survivor = any_nccl.block(rank, timeouts=Timeouts(grace=15))[0]
    assert isinstance(survivor.error, RankFailure) and survivor.error.rank == 1, survivor


def test_a_restart_after_an_abort_trains_to_the_unbroken_runs_weights(any_nccl, tmp_path):
    def main():
        attempts, device = [], f"{any_nccl.name}:0"

        def train(ctx):
            attempts.append(ctx.rank)
            if len(attempts) == 1:
                training.resumable(ctx, tmp_path / "broken", stop=2)
                if ctx.rank == 1:
                    raise ConnectionError("the data store hung up")
                ctx.barrier()
            whole, _ = training.resumable(ctx, tmp_path / "whole")
            return whole, *training.resumable(ctx, tmp_path / "broken")

        return distctx.run(train, max_restarts=1, device=device)

    whole, resumed, step = jobs.values(any_nccl.outcomes(main))[0]
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert step == 2
