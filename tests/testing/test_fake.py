import psutil
import pytest
import torch

import distctx
from distctx import DistributedContext, RankFailure, UsageError
from distctx.testing import fake_context


def test_it_is_one_rank_with_no_thread_or_socket():
    me = psutil.Process()
    before = me.num_fds()
    ctx = fake_context(5, 8, nodes=2)
    model = ctx.wrap_ddp(torch.nn.Linear(1, 1))
    model(torch.full((1,), 3.0)).backward()
    assert (ctx.local_rank, ctx.node_rank, model.module.weight.grad.item()) == (1, 1, 3.0)
    assert me.num_fds() <= before and ctx.from_leader(lambda: "ran") is None


def test_it_records_calls_and_takes_answers():
    ctx = fake_context(3, 8)
    ctx.answer("all_reduce", 1.5, 2.5)
    ctx.answer("preemption.requested", False, True)
    ctx.answer("load", {"step": 3})
    assert [ctx.all_reduce(1, "max") for _ in range(3)] == [1.5, 2.5, 1]
    preemption = ctx.watch_preemption()
    assert [preemption.requested() for _ in range(2)] == [False, True]
    assert ctx.load("absent.pt") == {"step": 3}
    ctx.node.barrier(tag="x")
    assert ctx.calls[0] == ("all_reduce", (1, "max"), {})
    assert ctx.calls[-1] == ("node.barrier", (), {"tag": "x"})


def test_a_scripted_failure_stays_and_a_script_refuses_what_the_real_one_does():
    ctx = fake_context(0, 2)
    ctx.answer("all_reduce", 1)
    with pytest.raises(UsageError, match="median"):
        ctx.all_reduce(1, "median")
    with pytest.raises(UsageError, match="'allreduce' is not a method"):
        ctx.answer("allreduce", 1)
    ctx.fail("barrier", RankFailure("gone", 1, "host", "died"))
    for call in (ctx.barrier, lambda: ctx.all_gather(1)):
        with pytest.raises(RankFailure, match="gone"):
            call()


def test_entered_it_is_what_auto_and_the_decorators_find():
    with fake_context(1, 2) as ctx:
        assert DistributedContext.auto() is ctx
        assert distctx.leader_only(default="skipped")(lambda: "ran")() == "skipped"
    ctx.close()
    with pytest.raises(UsageError, match="needs an open context"):
        ctx.barrier()


def test_autospec_has_every_property_and_method(mocker):
    mock = mocker.create_autospec(DistributedContext, instance=True)
    assert all(hasattr(mock, name) for name in dir(DistributedContext) if name[0] != "_")
    mock.is_leader = False
    mock.all_reduce(1, "mean", tag="x")
    mock.all_reduce.assert_called_once_with(1, "mean", tag="x")
    with pytest.raises(TypeError):
        mock.all_reduce(1, average=True)
