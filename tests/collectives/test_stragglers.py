import random
import time

import pytest
import torch

from distctx.collectives.stragglers import CoreTime, StepSummary, StragglerDetector, TypicalStep
from distctx.testing import fake_context, simulate
from tests import jobs, training


class Slow(torch.utils.data.Dataset):
    def __init__(self, seconds, length):
        self.seconds, self.length = seconds, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.ones(5)


def train_until_named(ctx, kind, cause):
    model, delay = training.net(), 0.15 * ctx.rank
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    trained = ctx.wrap_ddp(model) if kind == "wrap_ddp" else ctx.prepare(model, optimizer)
    for batch in torch.utils.data.DataLoader(Slow(delay * (cause != "compute"), 400)):
        time.sleep(delay * (cause == "compute"))
        if kind == "wrap_ddp":
            trained(batch).sum().backward()
        else:
            trained.backward(trained(batch).sum())
            trained.step()
        if ctx.any("straggler" in jobs.my_output()):
            break
    return jobs.my_output()


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("wrap_ddp", "loading data"),
        *((k, "compute") for k in ("wrap_ddp", "ddp", 1, 3, *training.FSDP)),
    ],
)
def test_a_slow_rank_is_named_with_its_cause(kind, cause):
    backend = "torch" if kind == "wrap_ddp" else training.backend(kind)
    leader, other = jobs.run(lambda ctx: train_until_named(ctx, kind, cause), 2, backend=backend)
    assert "rank 1 (" in leader and f"The extra time goes to {cause}" in leader
    assert "straggler" not in other


def warnings_of(windows):
    pace, found = StragglerDetector(), []
    for busy in windows:
        fields = [
            StepSummary(TypicalStep(each, 0, rank, "a"), 1, each, 0)
            for rank, each in enumerate(busy)
        ]
        found.append(pace.judge(fields[0].merged(fields[1]).merged(fields[2])))
    return list(filter(None, found))


def test_only_a_steady_straggler_is_named_and_only_once():
    (warning,) = warnings_of([(0.1, 0.12, 0.1)] * 100)
    assert "rank 1 (a)" in warning and "120.0 ms" in warning and "100.0 ms" in warning
    assert len(warnings_of(([(0.1, 0.12, 0.1)] * 4 + [(0.1, 0.107, 0.1)]) * 3)) == 1
    assert not warnings_of([(0.1, 0.12, 0.1), (0.1, 0.105, 0.1)] * 50)
    assert not warnings_of([(0.1, 0.105, 0.1)] * 100)
    assert not warnings_of(([(0.1, 0.2, 0.1)] * 5 + [(0.1, 0.1, 0.1)]) * 20)
    draw = random.Random(0).uniform
    assert not warnings_of([[draw(0.1, 0.2) for _ in range(3)] for _ in range(300)])


@pytest.mark.parametrize(
    ("busy", "core", "is_named"),
    [
        (0.12, CoreTime(running=0.05, queued=0.07), False),
        (0.108, CoreTime(running=0.065, queued=0.043), True),  # it has more work
        (0.12, CoreTime(running=0.05, queued=0.01), True),  # it waits for something else
        (0.20, CoreTime(running=0.05, queued=0.15), True),  # its host is overloaded
    ],
)
def test_a_small_lead_that_queueing_for_a_core_explains_names_nobody(busy, core, is_named):
    slow = StepSummary(TypicalStep(busy, 0, 1, "a", core), 1, busy, 0, core.running)
    usual = StepSummary(TypicalStep(0.1, 0, 0, "a", CoreTime(0.05, 0.05)), 1, 0.1, 0, 0.05)
    pace = StragglerDetector()
    assert any(pace.judge(usual.merged(slow)) for _ in range(20)) == is_named


def test_timings_book_compute_data_and_waiting_since_the_last_call():
    def rank(ctx):
        ctx.timings()
        if ctx.rank == 1:
            jobs.wait_for("timing")
            time.sleep(0.6)
            list(torch.utils.data.DataLoader(Slow(0.2, 2)))
        else:
            jobs.announce("timing")
        ctx.barrier()
        return ctx.timings(), ctx.timings()

    (first, second), (same, _) = jobs.run(rank, 2)
    assert first == same and [each.rank for each in first] == [0, 1]
    assert first[1].compute >= 0.6 and first[1].data >= 0.4 and first[0].data == 0
    assert first[0].waiting > first[0].compute and second[1].data == 0


def test_timings_work_on_both_doubles():
    assert [each.rank for each in simulate(lambda ctx: ctx.timings(), 3)[0]] == [0, 1, 2]
    assert [each.rank for each in fake_context(rank=1, world_size=2).timings()] == [0, 1]
