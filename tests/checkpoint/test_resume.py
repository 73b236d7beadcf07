import functools
import os
import signal
import time
import weakref

import pytest
import torch
from torch import nn

from distctx import CheckpointError
from distctx.testing import fake_context, simulate
from tests import jobs, training

MOVES = [(3, "ddp", 2), ("ddp", 3, 2), (2, 1, 1)]
if training.HAS_FSDP:
    MOVES += [("fsdp", 3, 2), (2, "fsdp", 4), ("ddp", "fsdp", 2), ("fsdp", "ddp", 1)]


def same(actual, expected, tolerance=0):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("kind", training.KINDS)
def test_stopped_at_any_update_a_run_ends_bit_for_bit_the_same(kind, tmp_path):
    def rank(ctx):
        expected, _ = training.resumable(ctx, tmp_path / "whole")
        for stop in range(1, 7):
            training.resumable(ctx, tmp_path / str(stop), stop)
            weights, resumed = training.resumable(ctx, tmp_path / str(stop))
            same(weights, expected)
        return resumed

    assert jobs.run(rank, 2, backend=training.backend(kind)) == [6, 6]


@pytest.mark.parametrize(("first", "second", "size"), MOVES)
def test_a_checkpoint_resumes_under_another_backend_and_size(first, second, size, tmp_path):
    run = functools.partial(training.resumable, folder=tmp_path / "run", dropout=0.0)
    expected, _ = simulate(functools.partial(run, folder=tmp_path / "whole"), 2)[0]
    jobs.run(functools.partial(run, stop=2), 2, backend=training.backend(first))
    resume = functools.partial(run, batch=4 // size)
    weights, resumed = jobs.run(resume, size, backend=training.backend(second))[0]
    same(weights, expected, 1e-5)
    assert resumed == 2
    assert fake_context().checkpoints(tmp_path / "run", {"engine": training.net()}).restore() == 2


@pytest.mark.parametrize("size", [1, 3])
def test_saved_on_two_ranks_the_epoch_sees_each_remaining_sample_once(size, tmp_path):
    def rank(ctx, stop):
        loader = ctx.loader(range(20), train=True, batch_size=2)
        checkpoints, seen = ctx.checkpoints(tmp_path, {"loader": loader}), []
        checkpoints.restore()
        for step, batch in enumerate(loader, 1):
            seen += batch.tolist()
            if step == stop:
                checkpoints.save(step)
                break
        return ctx.all_concat(seen)

    seen = simulate(rank, 2, args=(2,))[0] + simulate(rank, size, args=(None,))[0]
    assert sorted(seen) == list(range(20))


class Outer(nn.Module):
    def __init__(self):
        super().__init__()
        self.module, self.head = nn.Linear(2, 2), nn.Linear(2, 2)


@pytest.mark.ranks(2)
def test_wrappers_leave_no_mark_on_the_names(dist_ctx, tmp_path):
    model, plain = Outer(), Outer()
    model.head = torch.compile(model.head)
    wrapped = torch.compile(dist_ctx.wrap_ddp(model))
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    dist_ctx.sync_params(model)
    dist_ctx.checkpoints(tmp_path, {"model": wrapped, "optimizer": optimizer}).save(1)
    reordered = torch.optim.Adam(reversed(list(plain.parameters())))
    dist_ctx.checkpoints(tmp_path, {"model": plain, "optimizer": reordered}).restore()
    assert dist_ctx.unwrap(wrapped) is model
    same(list(plain.parameters()), list(model.parameters()))
    same(reordered.state[plain.module.bias], optimizer.state[model.module.bias])


@pytest.mark.ranks(3)
def test_only_the_leader_needs_to_see_replicated_state(dist_ctx, tmp_path):
    folder = dist_ctx.from_leader(lambda: tmp_path / str(time.time_ns()))
    folder = folder if dist_ctx.is_leader else "/proc/absent"
    shared, own = {"best": 1}, {"rank": dist_ctx.rank}
    checkpoints = dist_ctx.checkpoints(folder, {"shared": shared}, per_rank={"own": own})
    checkpoints.save(4)
    drawn = torch.rand(3)
    shared.clear(), own.clear()
    assert checkpoints.restore() == 4 and (shared, own) == ({"best": 1}, {"rank": dist_ctx.rank})
    assert torch.equal(torch.rand(3), drawn) and len(list(tmp_path.iterdir())) == 1


def test_per_rank_state_is_not_dropped_silently_at_another_size(tmp_path):
    fake_context(0, 2).checkpoints(tmp_path, {}, per_rank={"own": {}}).save(1)
    with pytest.raises(CheckpointError, match="for 2 ranks, and there are 3"):
        fake_context(0, 3).checkpoints(tmp_path, {}, per_rank={"own": {}}).restore()


def test_saving_in_the_middle_of_a_window_is_refused(tmp_path):
    ctx, model = fake_context(), training.net()
    engine = ctx.prepare(model, training.optimizer_for(model))
    engine.backward(training.loss_of(engine, training.data(2)))
    with pytest.raises(CheckpointError, match="middle of a window"):
        ctx.checkpoints(tmp_path, {"engine": engine}).save(1)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 needs a GPU on this torch")
def test_fsdp2_resumes_sharded_and_plain_and_says_when_the_directory_is_not_shared(tmp_path):
    def build(shard):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = training.net()
        if shard:
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        return {"model": model, "optimizer": training.optimizer_for(model, "AdamW")}

    def step(state):
        loss = training.loss_of(state["model"], training.data(4))
        loss.backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return loss.item()

    def rank(ctx):
        first, again, plain = build(True), build(True), build(False)
        step(first)
        ctx.checkpoints(tmp_path / "run", first).save(1)
        for state in (again, plain):
            ctx.checkpoints(tmp_path / "run", state).restore()
        losses = [[step(state) for _ in range(3)] for state in (first, again, plain)]
        assert losses[0] == losses[1] == pytest.approx(losses[2])

        def hidden_from_followers(folder):
            (tmp_path / str(ctx.rank)).mkdir(exist_ok=True)
            os.chdir(tmp_path / str(ctx.rank))
            return f"/proc/self/cwd/{folder}"

        with pytest.raises(CheckpointError, match="all ranks share"):
            ctx.checkpoints(hidden_from_followers("run"), first).save(1)

    assert jobs.run(rank, 2) == [None, None]


@pytest.mark.ranks(4)
def test_no_rank_holds_more_than_its_share_and_one_tensor(dist_ctx, tmp_path):
    from distctx.training.state.deferred import Deferred

    alive, most = weakref.WeakValueDictionary(), []

    def fetch():
        tensor = alive[len(most)] = torch.ones(100)
        most.append(len(alive))
        return tensor

    state = {str(index): Deferred((100,), torch.float32, fetch) for index in range(12)}
    dist_ctx.checkpoints(tmp_path, {"state": state}).save(1)
    assert max(most) <= 12 // 4 + 1


@pytest.mark.parametrize(
    ("number", "receivers"), [(signal.SIGTERM, [1]), (signal.SIGTERM, None), (signal.SIGUSR1, None)]
)
def test_on_a_warning_signal_all_ranks_save_at_one_step_and_exit_cleanly(
    number, receivers, tmp_path
):
    def rank(ctx):
        preemption = ctx.watch_preemption()
        loader = ctx.loader(range(10**6), train=True, num_workers=2)
        checkpoints, spare = ctx.checkpoints(tmp_path, {"loader": loader}), 20
        for step, _ in enumerate(loader):
            jobs.announce(f"training{ctx.rank}")
            spare -= preemption.requested()  # the workers must go on loading
            if not spare:
                checkpoints.save(step)
                return step
        return None

    with jobs.Job(jobs.in_block(rank), 2) as job:
        job.wait_for("training0"), job.wait_for("training1")
        job.signal(number, receivers, workers_too=receivers is None)
        first, second = jobs.values(job.finish())
    assert first == second and os.listdir(tmp_path) == [f"step-{first:08d}"]
