"""Jobs that look suspicious, and must never be ended. Limits are scaled down, so time does pass."""

import os
import random
import signal
import socket
import sys
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks, default_hooks
from torch.distributed.algorithms.join import Join

from distctx import DistributedContext, Timeouts
from tests import faults, jobs

LONGER = 3.5


def finishes(fn, size=3, quiet=True, **limits):
    """The limits start once every rank is in, so that a slow start cannot use them up."""

    def rank(ctx):
        ctx.barrier()
        with DistributedContext.auto(timeouts=Timeouts(**limits)):
            fn(ctx)
            return ctx.all_reduce(1)

    outcomes = jobs.outcomes_of(jobs.in_block(rank), size)
    assert jobs.values(outcomes) == [size] * size
    assert not quiet or not any("has waited" in outcome.output for outcome in outcomes)
    return outcomes


def step(model, pause=0.0):
    loss = model(torch.randn(4, 2)).sum()
    time.sleep(pause)
    loss.backward()


def net():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))


def test_shared_guards_wait_with_no_deadline_and_say_where_the_leader_is():
    def rank(ctx):
        with ctx.leader_first():
            time.sleep(LONGER * ctx.is_leader)
        ctx.from_leader(time.sleep, LONGER)

    output = finishes(rank, quiet=False, stall=1.5, collective=2)[1].output
    assert output.count("for rank 0") == output.count("Stack of rank 0") == 2


@pytest.mark.parametrize("place", ["a context call", "backward", "a raw collective"])
def test_a_leader_busy_in_a_plain_guard_is_reported_but_not_ended(place):
    def rank(ctx):
        go = faults.places(ctx)[place]
        ctx.leader_only(time.sleep)(LONGER + 1)
        go()

    outcomes = finishes(rank, quiet=False, stall=1, collective=2.5)
    assert "running in the leader-only sleep()" in outcomes[1].output


def test_a_long_call_that_holds_the_gil():
    finishes(lambda ctx: ctx.rank == 1 and faults.hold_the_gil(3))


def test_a_rank_at_a_breakpoint():
    def rank(ctx):
        if ctx.rank == 1:
            reading, writing = os.pipe()
            sys.stdin = os.fdopen(reading)
            os.write(writing, f"!import time; time.sleep({LONGER + 1})\ncontinue\n".encode())
            breakpoint()

    assert "(Pdb)" in finishes(rank, quiet=False, collective=2.5, unresponsive=3)[1].output


def test_the_whole_job_is_stopped_and_continued():
    def rank(ctx):
        model = ctx.wrap_ddp(net())
        jobs.announce(f"training{ctx.rank}")
        while not ctx.any(jobs.happened("enough")):
            step(model)
        return "done"

    timeouts = Timeouts(collective=4, unresponsive=4, unreachable=3)
    with jobs.Job(jobs.in_block(rank, timeouts=timeouts), 3) as job:
        for each in range(3):
            job.wait_for(f"training{each}")
        job.signal(signal.SIGSTOP)
        time.sleep(6)
        job.signal(signal.SIGCONT)
        time.sleep(1)
        job.announce("enough")
        assert jobs.values(job.finish()) == ["done"] * 3


def test_ranks_finish_far_apart():
    main = jobs.in_block(
        lambda ctx: time.sleep(LONGER * (ctx.rank == 1)), timeouts=Timeouts(stall=2, collective=3)
    )
    outcomes = jobs.outcomes_of(main, 3)
    assert [outcome.status for outcome in outcomes] == [0] * 3
    assert "for rank 1" in outcomes[0].output and not outcomes[1].output


def test_forked_children_come_and_go():
    def rank(ctx):
        for _ in range(2):
            assert len(list(ctx.loader(range(6), train=True, num_workers=2))) == 2
            if (child := os.fork()) == 0:
                os._exit(3)
            os.waitpid(child, 0)

    finishes(rank)


def accumulation(ctx, model):
    for _ in range(2):
        with model.no_sync():
            for _ in range(ctx.rank + 1):
                step(model)
        step(model, 0.4 * ctx.rank)
        ctx.barrier()


def all_skip_after_the_forward(ctx, model):
    for number in range(4):
        loss = model(torch.randn(4, 2)).sum()
        time.sleep(0.3 * (ctx.rank == number))
        if not ctx.any(number == ctx.rank == 1):
            loss.backward()


def join(ctx, model):
    for _ in range(2):
        with model.join():
            for _ in range(2 + ctx.rank):
                step(model, 0.15)
        step(model, 0.3 * ctx.rank)
        ctx.assert_same(model)


def two_models_joined(ctx, model):
    second = ctx.wrap_ddp(net())
    with Join([model, second]):
        for _ in range(2 + ctx.rank):
            step(model)
            step(second)
    ctx.assert_same([model, second])


def own_hook(ctx, model):
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    for _ in range(2):
        step(model, 0.3 * ctx.rank)
    ctx.assert_same([model, model.module[0].weight.grad])


def hook_that_sends_nothing(ctx, _):
    model = ctx.wrap_ddp(nn.Linear(2, 2))
    model.register_comm_hook(None, debugging_hooks.noop_hook)
    for _ in range(2 + ctx.rank):
        step(model, 0.3)


def two_models(ctx, model):
    second = ctx.wrap_ddp(net(), static_graph=True)
    for _ in range(3):
        time.sleep(0.2 * ctx.rank)
        second(model(torch.randn(4, 2))).pow(3).sum().backward()
        ctx.assert_same([model, second])


def gradient_penalty_on_one_rank(ctx, model):
    for _ in range(3):
        x = torch.randn(4, 2, requires_grad=True)
        loss = model(x).pow(3).sum()
        if ctx.rank == 1:
            loss = loss + torch.autograd.grad(loss, x, create_graph=True)[0].pow(2).sum()
        loss.backward()
        ctx.barrier()


def point_to_point(ctx, model):
    for _ in range(3):
        if ctx.rank < 2:
            (dist.recv if ctx.rank else dist.send)(torch.ones(1), 1 - ctx.rank)
        step(model, 0.3 * (ctx.rank == 0))


@pytest.mark.parametrize(
    "pattern",
    [
        accumulation,
        all_skip_after_the_forward,
        join,
        two_models_joined,
        own_hook,
        hook_that_sends_nothing,
        two_models,
        gradient_penalty_on_one_rank,
        point_to_point,
    ],
)
def test_a_training_pattern_is_no_mismatch(pattern):
    finishes(lambda ctx: pattern(ctx, ctx.wrap_ddp(net())))


def test_a_stranger_sends_rubbish_to_our_ports():
    def rank(ctx):
        watchdog = ctx._session.watchdog.network._listener.getsockname()[1]
        idle = []
        for port in (watchdog, ctx.launch_info.master_port):
            for rubbish in (
                b"GET / HTTP/1.1\r\n\r\n",
                b'{"bye":true}\n',
                random.randbytes(9999),
                b"",
            ):
                with socket.create_connection(("127.0.0.1", port)) as link:
                    link.sendall(rubbish)
        idle += [socket.create_connection(("127.0.0.1", watchdog)) for _ in range(100)]
        assert idle[0].recv(1) == b""  # callers that never greet are dropped, and told nothing
        assert psutil.Process().num_fds() < 300

    finishes(rank)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs a GPU on this torch")
def test_fsdp2_works_inside_the_block():
    def rank(ctx):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        ctx.seed(0)
        sharded = fully_shard(nn.Linear(2, 4), mesh=init_device_mesh("cpu", (ctx.world_size,)))
        step(sharded)
        assert sharded.weight.grad.to_local().shape == (2, 2)

    finishes(rank, 2)


def test_torch_compile_works_inside_the_block():
    def rank(ctx):
        compiled = torch.compile(ctx.wrap_ddp(net()), backend="aot_eager")
        ctx.seed(0, per_rank=True)
        for _ in range(3):
            step(compiled)
        ctx.assert_same(compiled)

        graphs = []

        @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
        def total(x):
            return ctx.all_reduce(x * 2) + 1

        assert [total(torch.ones(1)).item() for _ in range(12)] == [5] * 12
        assert len(graphs) == 2

    finishes(rank, 2)
