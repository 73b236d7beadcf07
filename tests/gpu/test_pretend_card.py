"""What needs the pretend card's books, or hardware that no one card has."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist

from distctx import DistributedContext, Timeouts
from distctx.runtime.placement import agree_on_placement
from tests import jobs
from tests.gpu import pretend
from tests.gpu.test_either_card import steps_with_a_metric


def test_the_pretend_card_counts_waits_and_keeps_the_sides_apart(pretend_card):
    def rank(ctx):
        value, before = torch.ones(2, device=ctx.device), pretend.queue.waits
        assert (value.sum().item(), value.tolist()) == (2, [1, 1])
        with pytest.raises(RuntimeError, match="both the card and the CPU"):
            value + torch.ones(2)
        with pytest.raises(TypeError, match="NCCL would refuse"):
            dist.all_reduce(torch.ones(1))
        return pretend.queue.waits - before

    assert pretend_card.run(rank, 1) == [2]


@pytest.mark.parametrize("nonfinite", ["skip", "raise"])
def test_checking_for_nan_waits_once_an_update(pretend_card, nonfinite):
    def rank(ctx):
        counts = [pretend.queue.waits for _ in steps_with_a_metric(ctx, nonfinite=nonfinite)]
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
