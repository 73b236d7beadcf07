import random
import resource
import threading

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

from distctx import CollectiveMismatch, DistributedContext, RankFilter, UsageError
from distctx.testing import simulate
from tests import jobs


def test_a_main_that_calls_auto_gets_its_ranks_context():
    def main():
        with DistributedContext.auto() as ctx:
            return ctx, ctx.all_reduce(ctx.rank)

    assert simulate(lambda ctx: main() == (ctx, 3), 3) == [True] * 3
    assert DistributedContext.current(None) is None


def test_ranks_run_in_the_same_order_with_their_own_random_state():
    def rank(ctx, order):
        ctx.seed(7, per_rank=True)
        for _ in range(2):
            order.append(ctx.rank)
            ctx.barrier()
        return random.random(), np.random.rand(), torch.rand(()).item()

    before, order = torch.get_rng_state(), []
    for seed, drawn in enumerate(simulate(rank, 3, kwargs={"order": order}), 7):
        own = torch.rand((), generator=torch.Generator().manual_seed(seed)).item()
        assert drawn == (random.Random(seed).random(), np.random.RandomState(seed).rand(), own)
    assert order == [0, 1, 2] * 2 and torch.equal(before, torch.get_rng_state())


def test_the_first_cause_is_raised_even_from_inside_backward():
    def rank(ctx):
        model = ctx.wrap_ddp(nn.Linear(1, 1))
        if ctx.rank == 2:
            raise KeyError("label")
        model(torch.ones(1)).backward()

    with pytest.raises(KeyError) as caught:
        simulate(rank, 4)
    assert caught.value.__notes__ == ["raised on rank 2 of 4"]


def test_a_deadlock_fails_at_once_and_names_the_lines():
    def uneven(ctx):
        model = ctx.wrap_ddp(nn.Linear(1, 1))
        if ctx.rank:
            model(torch.ones(1)).backward()

    def round_three_groups(ctx):
        pairs = [ctx.split(ctx.rank == alone) for alone in range(3)]
        pairs[(ctx.rank + 1) % 3].barrier()

    with pytest.raises(
        CollectiveMismatch, match=r"1-2 +gradient sync +test_simulate.py:\d+ in unev"
    ):
        simulate(uneven, 3)
    with pytest.raises(CollectiveMismatch, match=r"split\.barrier\(\) .* in round_three_groups"):
        simulate(round_three_groups, 3)


def test_a_raw_call_gets_a_hint_to_use_processes():
    with pytest.raises(UsageError, match="processes=True"):
        simulate(lambda ctx: dist.all_reduce(torch.ones(1)), 2)


def test_many_ranks_and_failures_leave_nothing_behind():
    def main():
        me = psutil.Process()
        simulate(lambda ctx: ctx.wrap_ddp(nn.Linear(1, 1)), 2)
        before = me.num_fds(), threading.active_count()
        assert simulate(lambda ctx: ctx.node.all_reduce(1), 32, nodes=4) == [8] * 32
        with pytest.raises(ZeroDivisionError) as kept:
            simulate(lambda ctx: (ctx.wrap_ddp(nn.Linear(1, 1)), 1 / ctx.rank, ctx.barrier()), 4)
        return kept.type, (me.num_fds(), threading.active_count()) == before

    assert jobs.alone(main) == (ZeroDivisionError, True)


def test_rank_filter_quiets_followers():
    import logging

    def rank(ctx, shared):
        records = [logging.makeLogRecord({"levelno": n}) for n in (logging.INFO, logging.WARNING)]
        return [shared.filter(record) for record in records], records[0].rank

    assert simulate(rank, 2, args=(RankFilter(),)) == [([True, True], 0), ([False, True], 1)]


@pytest.mark.parametrize(
    ("hard_limit", "result"), [(4096, "24"), (160, "too few file"), (400, "too few file")]
)
def test_too_few_descriptors_raise_the_limit_or_else_are_an_error(hard_limit, result):
    def main():
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, hard_limit))
        try:
            return str(simulate(lambda ctx: ctx.all_reduce(torch.ones(10**6))[0].item(), 24)[0])
        except UsageError as error:
            return str(error)

    assert result in jobs.alone(main)
