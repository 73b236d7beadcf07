import copy
import gc
import logging
import os
import pickle
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distctx
from distctx import DistributedContext, ExplicitResolver, RankFailure, TorchBackend, UsageError
from distctx.health.watching import watchdog
from tests import jobs


def train_a_little(ctx):
    model = ctx.wrap_ddp(nn.Linear(2, 2))
    model(torch.ones(1, 2)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


def test_with_no_launcher_it_is_one_real_rank_on_loopback():
    def main():
        with DistributedContext.auto() as ctx:
            import psutil

            addresses = {each.laddr.ip for each in psutil.Process().net_connections()}
            names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")
            assert int(os.environ["MASTER_PORT"]) and dist.get_world_size() == 1
            return ctx.launch_info.launcher, addresses, [os.environ[name] for name in names]

    assert jobs.alone(main) == ("single", {"127.0.0.1"}, ["0", "1", "0", "1", "127.0.0.1"])


def test_outside_the_block_calls_are_refused_and_ranks_stay_readable():
    def main():
        ctx = DistributedContext.auto()
        assert not ctx.is_active and not dist.is_initialized()
        for early in (
            lambda: ctx.rank,
            lambda: ctx.device,
            ctx.barrier,
            DistributedContext.current,
        ):
            with pytest.raises(UsageError, match="needs an open context"):
                early()
        with ctx:
            assert DistributedContext.current() is ctx
            half = ctx.split(0)
        for late in (ctx.barrier, half.barrier, ctx.node.barrier):
            with pytest.raises(UsageError, match="needs an open context"):
                late()
        return ctx.rank, ctx.is_active, half.is_active, DistributedContext.current(None)

    assert jobs.alone(main) == (0, False, False, None)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("failing", [False, True])
def test_blocks_follow_one_another_and_leave_no_trace(size, failing):
    def block(number):
        kept = []
        try:
            with DistributedContext.auto(timeouts=distctx.Timeouts(stall=50 + number)) as ctx:
                kept.append(train_a_little(ctx))
                kept += [ctx.split(ctx.rank % 2), ctx.watch_preemption()]
                if failing and ctx.rank == number % size:
                    raise KeyError(number)
                dist.all_reduce(torch.ones(1))
        except (KeyError, RankFailure) as error:
            kept.append(error)
        assert isinstance(kept[-1], Exception) == failing and not dist.is_initialized()
        return kept

    def main():
        gc.disable()  # nothing may depend on a collection
        before = jobs.footprint()
        kept = [block(number) for number in range(3)]
        hosts_store = size > 1 and os.environ["RANK"] == "0"
        before["threads"] += hosts_store
        before["listening"] |= {int(os.environ["MASTER_PORT"])} if hosts_store else set()
        jobs.assert_nothing_left(before)
        return kept[0][0](torch.ones(1, 2)).shape

    assert jobs.values(jobs.outcomes_of(main, size)) == [(1, 2)] * size


def test_a_block_that_ends_between_two_looks_of_the_watchdog_leaves_no_trace():
    class SeenLastWhileStarting(TorchBackend):
        def start(self, *args, **kwargs):
            watchdog.TICK = 1000
            time.sleep(1)  # for the look that is already due
            return super().start(*args, **kwargs)

    def main():
        gc.disable()
        with DistributedContext.auto():  # after which rank 0 hosts the store for good
            pass
        before = jobs.footprint()
        with DistributedContext.auto(backend=SeenLastWhileStarting()) as ctx:
            pass
        jobs.assert_nothing_left(before)
        return ctx.rank

    assert jobs.values(jobs.outcomes_of(main, 2)) == [0, 1]


def test_blocks_nest_and_only_the_outer_one_destroys():
    def rank(outer):
        with DistributedContext.auto() as inner, inner:
            assert DistributedContext.current() is inner and inner.all_reduce(1) == 2
        with pytest.raises(KeyError), DistributedContext.auto():
            raise KeyError
        return DistributedContext.current() is outer, inner.is_active, outer.all_reduce(1)

    assert jobs.run(rank, 2) == [(True, False, 2)] * 2


def test_an_existing_group_is_adopted_logged_and_left_alive():
    def main():
        logging.basicConfig(level=logging.INFO)
        dist.init_process_group("gloo")
        for _ in range(2):
            with DistributedContext.auto() as ctx:
                assert ctx.process_group is dist.group.WORLD
                assert ctx.split(ctx.rank % 2).all_reduce(1) == 2 - ctx.rank % 2
        total = torch.ones(1)
        dist.all_reduce(total, group=dist.new_group())
        return total.item()

    outcomes = jobs.outcomes_of(main, 3)
    assert jobs.values(outcomes) == [3] * 3
    assert "backend torch (gloo)" in outcomes[0].output and "adopted" in outcomes[0].output


def test_a_clean_exit_waits_for_every_rank():
    def main():
        with pytest.raises(SystemExit), DistributedContext.auto() as ctx:
            if ctx.rank == 1:
                jobs.wait_for("leaving")
                jobs.announce("last")
            jobs.announce("leaving")
            sys.exit(0)
        return jobs.happened("last") is not None

    assert jobs.values(jobs.outcomes_of(main, 2)) == [True, True]


def test_copies_keep_properties_and_local_guards_but_cannot_communicate():
    def check(twin):
        with pytest.raises(UsageError):
            twin.barrier()
        return twin.rank, twin.node.rank, twin.is_active, twin.leader_only(lambda: "ran")()

    def rank(ctx):
        assert copy.deepcopy(ctx) is ctx
        expected = (ctx.rank, ctx.rank, False, "ran" if ctx.is_leader else None)
        assert check(pickle.loads(pickle.dumps(ctx))) == expected
        if (child := os.fork()) == 0:
            same = check(ctx) == expected
            ctx.close()
            os._exit(0 if same else 1)
        return os.waitpid(child, 0)[1], ctx.all_reduce(1)

    assert jobs.run(rank, 2) == [(0, 2)] * 2


@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_explicit_ranks_meet_twice_at_one_place(scheme, tmp_path):
    def main():
        tcp = f"tcp://127.0.0.1:{os.environ.pop('MASTER_PORT')}"
        url = tcp if scheme == "tcp" else f"file://{tmp_path}/meet"
        resolver, totals = ExplicitResolver(int(os.environ["ME"]), 2, init_method=url), []
        for _ in range(2):
            with DistributedContext(resolver, TorchBackend("gloo")) as ctx:
                totals += [ctx.all_reduce(ctx.local_rank + 1), os.environ["MASTER_PORT"].isdigit()]
        return totals

    for _ in range(2):  # the second job finds the first one's file
        assert jobs.values(jobs.outcomes_of(main, [{"ME": 0}, {"ME": 1}])) == [[3, True] * 2] * 2


def test_a_block_works_on_a_thread_and_is_interrupted_there():
    def main():
        caught = []

        def work():
            try:
                with DistributedContext.auto() as ctx:
                    while ctx.rank == 0:
                        pass
                    raise KeyError
            except Exception as error:
                caught.append(type(error))

        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        thread.join(60)
        return caught

    assert jobs.values(jobs.outcomes_of(main, 2)) == [[RankFailure], [KeyError]]


FLAT = """
import os, sys, time
from distctx import DistributedContext
ctx = DistributedContext.auto().open()
if os.fork() == 0:
    sys.exit(0)
print("child status", os.wait()[1], "total", ctx.all_reduce(1))
if sys.argv[1] == "raise":
    {}["label"] if ctx.rank == 1 else time.sleep(600)
if sys.argv[1] == "early" and ctx.rank == 0:
    ctx.barrier()
"""


@pytest.mark.parametrize(
    ("mode", "status", "words"),
    [("clean", 0, "child status 0 total 2"), ("raise", 1, "KeyError"), ("early", 1, "Mismatch")],
)
def test_after_open_the_end_of_the_program_is_the_exit(mode, status, words):
    with jobs.reserved_port() as port:
        env = {"WORLD_SIZE": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        with (
            jobs.Command(sys.executable, "-c", FLAT, mode, env={**env, "RANK": 0}) as first,
            jobs.Command(sys.executable, "-c", FLAT, mode, env={**env, "RANK": 1}) as second,
        ):
            for each in (first, second):
                assert each.finish() == status and words in each.output, each.output
            assert ("RankFailure: rank 1" in first.output) == (mode == "raise")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"backend": "nccl"}, "backend='nccl'.*TorchBackend"),
        ({"device": "gpu"}, "device='gpu'"),
        ({"timeouts": 5}, "timeouts=5"),
        ({"resolvers": ["slurm"]}, "'slurm' is not a resolver"),
        ({"init_method": "localhost:1"}, "tcp://host:port"),
    ],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(distctx.DistctxError, match=words):
        DistributedContext.auto(**options)


@pytest.mark.ranks(2)
def test_a_guard_on_a_background_thread_blocks_no_collective(dist_ctx):
    inside, done = threading.Event(), threading.Event()
    logger = threading.Thread(target=dist_ctx.leader_only(lambda: (inside.set(), done.wait(60))))
    logger.start()
    assert not dist_ctx.is_leader or inside.wait(60)
    assert dist_ctx.all_reduce(1) == 2
    done.set()
    logger.join()


def test_leaving_straight_after_a_collective_does_not_deadlock_with_gloos_thread():
    def main():
        block = jobs.in_block(lambda ctx: dist.all_reduce(torch.ones(1)) or ctx.world_size)
        return sum(block() for _ in range(200))

    assert jobs.alone(main) == 200
