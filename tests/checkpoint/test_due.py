"""Saving by the clock."""

import threading
import types

import pytest

from distctx import UsageError
from distctx.checkpoint import preemption
from distctx.testing import fake_context
from tests.checkpoint.test_history import before_next


def test_the_interval_follows_what_saves_cost(monkeypatch):
    clock = types.SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(preemption, "time", clock)
    own = preemption.Pace()

    def seconds_until_due(blocked, every=None, was_due=True):
        own.note_answer(was_due)
        began, clock.now = clock.now, clock.now + blocked
        own.note_save(began)
        for seconds in range(1000):
            if own.is_due(every):
                return seconds
            clock.now += 1
        return None

    assert [seconds_until_due(each) for each in (2, 2, 0.25, 0)] == [75, 300, 38, 5]
    assert seconds_until_due(60, was_due=False) == 5
    assert seconds_until_due(2, every=3) == 3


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
