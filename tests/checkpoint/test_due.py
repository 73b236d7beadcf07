"""Saving by the clock."""

import threading
import types

import pytest

from distctx import UsageError
from distctx.checkpoint import preemption
from distctx.testing import fake_context
from tests.checkpoint.test_history import before_next


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(preemption, "time", clock)
    monkeypatch.setattr("distctx.checkpoint.checkpoints.time", clock)
    return clock


def seconds_until_due(own, clock, blocked, every=None, was_due=True):
    own.note_answer(was_due)
    began, clock.now = clock.now, clock.now + blocked
    own.note_save(began)
    for seconds in range(1000):
        if own.is_due(every):
            return seconds
        clock.now += 1
    return None


def test_the_interval_follows_what_saves_cost(clock):
    own = preemption.SaveInterval()
    costs = (2, 2, 0.25, 2, 2, 2, 0)
    assert [seconds_until_due(own, clock, each) for each in costs] == [5, 300, 38, 38, 38, 300, 5]
    assert seconds_until_due(own, clock, 60, was_due=False) == 5
    assert seconds_until_due(own, clock, 2, every=3) == 3


@pytest.mark.parametrize("slow", range(4))
def test_one_slow_or_suspended_save_changes_nothing(clock, slow):
    own = preemption.SaveInterval()
    costs = [3600 if number == slow else 0.01 for number in range(4)]
    assert [seconds_until_due(own, clock, each) for each in costs] == [5] * 4


@pytest.mark.parametrize(("was_due", "expected"), [(True, 60), (False, 300)])
def test_a_fault_shortens_the_interval_by_youngs_formula_and_a_planned_stop_does_not(
    clock, was_due, expected
):
    first, second = preemption.SaveInterval(), preemption.SaveInterval()
    for _ in range(2):
        seconds_until_due(first, clock, 2)
    clock.now = 898
    first.note_answer(was_due)
    second.note_restore(first.state())
    assert seconds_until_due(second, clock, 2) == expected  # 60 is the root of 2 * 2 * 900


@pytest.mark.parametrize(("restarts", "is_due"), [("0", False), ("1", True), ("many", False)])
def test_a_fault_before_the_first_save_also_shortens_the_interval(
    clock, monkeypatch, tmp_path, restarts, is_due
):
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", restarts)
    checkpoints = fake_context().checkpoints(tmp_path, {})
    assert checkpoints.restore() is None
    clock.now += 1
    assert checkpoints.due() == is_due


def test_the_interval_belongs_to_the_run_and_not_to_one_object_or_job(clock, tmp_path):
    ctx, saved = fake_context(), []
    for clock.now in range(20):
        checkpoints = ctx.checkpoints(tmp_path, {})
        if checkpoints.due():
            checkpoints.save(clock.now)
            saved.append(clock.now)
    assert saved == [5, 10, 15]
    restarted = fake_context().checkpoints(tmp_path, {})
    restarted.restore()
    clock.now += 1
    assert restarted.due()


@pytest.mark.ranks(2)
def test_all_ranks_agree_and_nothing_is_due_while_a_save_is_written(dist_ctx, tmp_path):
    checkpoints, may_write = dist_ctx.checkpoints(tmp_path, {}), threading.Event()
    assert not checkpoints.due(every=1e-9 if dist_ctx.is_leader else 3600)
    assert checkpoints.due(every=1e-9)
    before_next(checkpoints._directory.storage, "write", may_write.wait)
    checkpoints.save(1, background=True)
    assert not checkpoints.due(every=1e-9)
    may_write.set()
    checkpoints.wait()
    assert checkpoints.due(every=1e-9)


def test_a_bad_interval_is_named(tmp_path):
    with pytest.raises(UsageError, match="every is '5m'"):
        fake_context().checkpoints(tmp_path, {}).due("5m")
