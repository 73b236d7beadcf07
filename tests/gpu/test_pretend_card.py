"""What needs the pretend card's books, or hardware that no one card has."""

import itertools
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from distctx import CollectiveTimeout, DistributedContext, RankFailure, Timeouts, TorchBackend
from distctx._adapters import dtensors
from distctx.backends.deepspeed.adapter import Piece
from distctx.backends.deepspeed.shards import Shards
from distctx.runtime.placement import agree_on_placement
from tests import jobs, training
from tests.gpu import pretend
from tests.gpu.test_either_card import steps_with_a_metric


def test_the_pretend_card_counts_waits_and_keeps_the_sides_apart(pretend_card):
    def rank(ctx):
        value, before = torch.ones(2, device=ctx.device), pretend.queue.waits.total()
        assert (value.sum().item(), value.tolist()) == (2, [1, 1])
        with pytest.raises(RuntimeError, match="both the card and the CPU"):
            value + torch.ones(2)
        with pytest.raises(TypeError, match="NCCL would refuse"):
            dist.all_reduce(torch.ones(1))
        return pretend.queue.waits.total() - before

    assert pretend_card.run(rank, 1) == [2]


def test_the_pretend_card_runs_out_of_memory_and_gets_it_back(pretend_card):
    def main():
        pretend_card.limit_memory(1000)
        held = torch.ones(200, device="card")
        with pytest.raises(torch.OutOfMemoryError):
            held + 1
        del held
        return torch.ones(250, device="card").nbytes, torch.card.max_memory_allocated()

    assert pretend_card.each(main, 1) == [(1000, 1000)]


def test_a_copy_to_the_host_arrives_only_once_the_host_has_waited(pretend_card):
    def main():
        copy = torch.ones(2, device="card").to("cpu", non_blocking=True)
        early = copy.isnan().all().item()
        torch.card.synchronize()
        return early, copy.tolist()

    assert pretend_card.each(main, 1) == [(True, [1, 1])]


def write_then_read(values, side, orders):
    values.add_(1)
    if orders:
        side.wait_stream(torch.card.current_stream())
    with side:
        values.sum()


def free_then_reuse(values, side, orders):
    passing = values.clone()
    side.wait_stream(torch.card.current_stream())
    with side:
        passing.sum()
    if orders:
        passing.record_stream(side)
    del passing
    values.clone()


def send_then_overwrite(values, side, orders):
    pinned = torch.zeros(4).pin_memory()
    values.copy_(pinned, non_blocking=True)
    if orders:
        torch.card.synchronize()
    pinned += 1
    torch.card.synchronize()


@pytest.mark.parametrize("program", [write_then_read, free_then_reuse, send_then_overwrite])
def test_a_race_fails_the_job_and_the_missing_wait_mends_it(pretend_card, program):
    def main(orders):
        return lambda: program(torch.ones(4, device="card"), torch.card.Stream(), orders)

    pretend_card.each(main(True), 1)
    (outcome,) = pretend_card.outcomes(main(False), 1)
    assert "Race(" in str(outcome.error) and program.__name__ in str(outcome.error)


@pytest.mark.parametrize("nonfinite", [None, "raise"])
def test_checking_for_nan_waits_once_an_update(pretend_card, nonfinite):
    def rank(ctx):
        counts = [
            pretend.queue.waits.total() for _ in steps_with_a_metric(ctx, nonfinite=nonfinite)
        ]
        return {after - before for before, after in itertools.pairwise(counts[1:])}

    assert pretend_card.run(rank) == [{1}, {1}]


def test_a_call_on_the_autograd_thread_has_the_users_line(pretend_card):
    def rank(ctx):
        lines, value = [], torch.ones(1, device=ctx.device, requires_grad=True)
        rows = ctx.all_concat(value * 2, grad=True)
        progress = ctx._session.state.progress
        begin = progress.begin
        progress.begin = lambda wait: lines.append(wait.line) or begin(wait)
        rows.sum().backward()
        return list(lines)

    for lines in pretend_card.run(rank):
        assert lines and all(line.startswith("test_pretend_card.py") for line in lines)


def test_a_leader_that_works_on_in_a_guard_is_not_ended(pretend_card):
    def work(device):
        for _ in jobs.seconds(4):
            torch.ones(1, device=device).item()

    def rank(ctx):
        ctx.barrier()
        with DistributedContext.auto(timeouts=Timeouts(collective=2)):
            ctx.leader_only(work)(ctx.device)
            return ctx.all_reduce(torch.ones(1, device=ctx.device)).item()

    assert pretend_card.run(rank) == [2, 2]


@pytest.mark.parametrize(
    ("bound", "current", "expected"),
    [([2, 3], [0, 0], [2, 3]), (None, [3, 2], [3, 2]), (None, [0, 0], [0, 1])],
)
def test_an_adopted_group_keeps_its_devices(pretend_card, bound, current, expected):
    def main():
        own = int(os.environ["RANK"])
        with DistributedContext.auto(device="cpu") as ctx:  # stands for the caller's group
            torch.card.set_device(f"card:{current[own]}")
            dist.group.WORLD.bound_device_id = bound and torch.device("card", bound[own])
            placement = agree_on_placement(ctx._group, ctx.launch_info, None)
            dist.group.WORLD.bound_device_id = None
        return placement.device.index

    assert jobs.values(pretend_card.outcomes(main, count=4)) == expected


def test_a_test_on_processes_uses_the_cpu_unless_each_rank_has_a_card(pretend_card):
    def main():
        from distctx.testing import items

        return [items.default_device(size) for size in (1, 2, 3)]

    assert jobs.values(pretend_card.outcomes(main, 1, count=2)) == [[None, None, "cpu"]]


@pytest.mark.quick
def test_subgroups_use_the_ranks_own_card_and_connect_only_when_used(pretend_nccl):
    options = pretend.Options()

    def rank(ctx):
        alone = ctx.split(ctx.rank)
        before = alone.process_group.card
        dist.all_reduce(torch.ones(1, device=ctx.device), group=alone.process_group)
        return before, alone.process_group.card, options.lazy_init

    def main():
        device, backend = f"card:{2 + int(os.environ['RANK'])}", TorchBackend(pg_options=options)
        return jobs.in_block(rank, device=device, backend=backend)()

    outcomes = pretend_nccl.outcomes(main, count=4)
    assert jobs.values(outcomes) == [(None, 2, False), (None, 3, False)]


@pytest.mark.parametrize(
    ("error", "kind", "text"),
    [
        ("COMM_ERROR", RankFailure, "NCCL reports COMM_ERROR"),
        ("TIMEOUT", CollectiveTimeout, "that group's own timeout"),
    ],
)
def test_an_error_that_torch_only_marks_ends_the_job(pretend_nccl, error, kind, text):
    def rank(ctx):
        group, value = dist.new_group(), torch.ones(1, device=ctx.device)
        pretend_nccl.hang()
        dist.all_reduce(value, group=group)
        if ctx.rank == 1:
            group.error = error
        value.item()

    for outcome in pretend_nccl.block(rank):
        assert isinstance(outcome.error, kind), outcome
        assert "rank 1 (" in str(outcome.error) and text in str(outcome.error)


def test_an_adopted_group_has_a_long_timeout_for_the_block_only(pretend_nccl):
    def main():
        dist.init_process_group(pretend.TRANSPORT, timeout=timedelta(minutes=10))
        options = dist.group.WORLD.options
        inside = jobs.in_block(lambda ctx: options._timeout, device="card:0")()
        return inside > timedelta(days=1), options._timeout

    assert jobs.values(pretend_nccl.outcomes(main)) == [(True, timedelta(minutes=10))] * 2


@pytest.mark.parametrize("peer_dies", [False, True])
def test_a_rank_aborts_if_another_has_gone_during_the_last_exchange(pretend_nccl, peer_dies):
    def rank(ctx):
        if peer_dies and ctx.rank == 1:
            ctx._session.exit_hooks.on_clean_exit(lambda: jobs.wait_for("last") and os._exit(1))
        elif ctx.rank == 0:
            ctx._session.exit_hooks.on_clean_exit(lambda: jobs.announce("last"))
            ctx._session.watchdog._lose = lambda *news: None  # the exchange hears of it first
        return ctx.process_group

    def main():
        return jobs.in_block(rank, device="card:0")().ended_by

    assert pretend_nccl.outcomes(main)[0].value == ("abort" if peer_dies else "shutdown")


def test_a_background_save_pins_little_more_than_one_copy(pretend_card, tmp_path):
    def rank(ctx):
        sizes = [70_000, 17_000, 17_000, 300] * 12
        state = {i: torch.full((n,), float(i), device=ctx.device) for i, n in enumerate(sizes)}
        checkpoints = ctx.checkpoints(tmp_path, {"state": state})
        for step in (1, 2):
            checkpoints.save(step, background=True)
        for tensor in state.values():
            tensor.zero_()
        checkpoints.restore()
        assert all(tensor.cpu().eq(index).all() for index, tensor in state.items())
        return sum(pretend.copies.pinned_sizes) / (4 * sum(sizes))

    assert 1 <= pretend_card.run(rank, 1)[0] < 1.15


def test_an_offloaded_shard_is_restored_on_the_cpu_and_gathered_on_the_card(pretend_card):
    def rank(ctx):
        from torch.distributed.tensor import DTensor, Replicate

        on_card = DTensor.from_local(
            torch.ones(4, device=ctx.device), ctx.mesh(dp=1), [Replicate()]
        )
        offloaded = DTensor(torch.ones(4), on_card._spec, requires_grad=False)
        restored = dtensors.from_shard(torch.arange(4.0), offloaded)
        whole = dtensors.gathered(restored)
        return restored.to_local().device.type, whole.device.type, whole.tolist()

    assert pretend_card.run(rank, 1) == [("cpu", "card", [0, 1, 2, 3])]


def test_zeros_offloaded_masters_are_copied_only_after_a_write(pretend_card):
    def rank(ctx):
        weights = [torch.nn.Parameter(torch.arange(4.0, device=ctx.device)) for _ in range(9)]
        master = torch.arange(4.0).repeat(9)
        pieces = {id(p): Piece(master, 4 * index, 0, 4) for index, p in enumerate(weights)}
        shards = Shards(ctx._group, weights, pieces, stage=2)
        shards.note_update()
        before = pretend.queue.waits.total()
        shards.adopt_writes()
        waits = pretend.queue.waits.total() - before
        weights[1].data.copy_(weights[1].data.flip(0))
        shards.adopt_writes()
        return waits, master[:8].tolist()

    assert pretend_card.run(rank, 1) == [(1, [0, 1, 2, 3, 3, 2, 1, 0])]


def test_a_loss_whose_memory_is_used_again_is_still_blamed_rightly(pretend_card):
    """A CUDA graph writes each step's loss to the same memory."""

    def rank(ctx):
        model = training.net()
        engine = ctx.prepare(model, training.optimizer_for(model), nonfinite="raise")
        loss = training.loss_of(engine, ctx.to_device(training.data(4)))
        loss = loss * (torch.nan if ctx.rank == 1 else 1)
        engine.backward(loss)
        loss.detach().zero_()
        with pytest.raises(FloatingPointError, match="the loss was not finite on rank 1"):
            engine.step()

    pretend_card.run(rank)
