import itertools
import time

import psutil
import torch
import torch.distributed as dist

from tests import jobs


def test_dropped_splits_give_back_their_sockets_and_threads():
    def rank(ctx):
        me, threads = psutil.Process(), []
        kept = ctx.split(ctx.rank // 2)
        raw = ctx.split(ctx.rank % 2).process_group
        groups = dist.distributed_c10d._world.pg_map
        for members in [*itertools.combinations(range(4), 3), (0, 3), (1, 2, 3), (0, 3)]:
            inside = ctx.rank in members
            total = ctx.split(inside).all_reduce(torch.ones(10_000))[0]
            assert total == (len(members) if inside else 4 - len(members))
            # While a watchdog looks at a rank's stack, what is on it lives on, until a later split.
            # On a busy machine that look can outlast any number of splits, so only the job's
            # deadline ends this loop.
            while ctx.any(len(groups) > 4):
                ctx.split(inside)
            threads.append(me.num_threads())
        ones = torch.ones(1)
        dist.all_reduce(ones, group=raw)
        assert kept.all_reduce(1) == ones == 2
        jobs.until(lambda: me.num_threads() <= threads[-3], "threads to end", 20)
        return len(groups)

    assert jobs.run(rank, 4) == [4] * 4


def test_an_adopted_groups_splits_can_end_straight_after_a_collective():
    """torch 2.6 deadlocks if a group is dropped after its Gloo backend."""

    def rank(ctx):
        half = ctx.split(ctx.rank == 2)
        half.wrap_ddp(torch.nn.Linear(1, 1))(torch.ones(1)).backward()
        return half.all_reduce(torch.ones(9000))[0].item()

    def main():
        dist.init_process_group("gloo")
        return {jobs.in_block(rank)() for _ in range(10)}

    assert jobs.values(jobs.outcomes_of(main, 3)) == [{2}, {2}, {1}]


def test_no_rank_goes_on_while_another_part_is_still_connecting():
    def rank(ctx):
        connect = ctx._session.connect

        def connect_slowly(name, members):
            time.sleep(0.3 * ctx.rank)
            links = connect(name, members)
            jobs.announce(f"connected{ctx.rank}")
            return links

        ctx._session.connect = connect_slowly
        ctx.split(ctx.rank)
        return jobs.happened("connected1") is not None

    assert jobs.run(rank, 2) == [True, True]
