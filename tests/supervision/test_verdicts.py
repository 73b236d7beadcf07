"""Whether a job restarts, decided with no process."""

import signal

import pytest
import torch

from distctx import CheckpointError, CollectiveMismatch, RankFailure
from distctx.supervision.faults import Backoff, Judge, classify, death


def caused_by(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("fault", "restarts", "status"),
    [
        (death(-signal.SIGSEGV), True, 139),
        (death(3), True, 3),
        (death(-signal.SIGTERM), False, 143),
        (classify(ConnectionResetError()), True, 1),
        (classify(caused_by(CheckpointError(), ConnectionError())), True, 1),
        (classify(RuntimeError("CUDA error: unspecified launch failure")), True, 1),
        (classify(RuntimeError("Triton Error [CUDA]: an illegal instruction")), True, 1),
        (classify(RuntimeError("cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR")), True, 1),
        (classify(RuntimeError("Triton Error [CUDA]: out of memory")), False, 1),
        (classify(RankFailure("rank 1 is frozen", 1, kind="unresponsive")), True, 1),
        (classify(RuntimeError("CUDA error: out of memory")), False, 1),
        (classify(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")), False, 1),
        (classify(RuntimeError("set CUBLAS_WORKSPACE_CONFIG=:4096:8")), False, 1),
        (classify(torch.OutOfMemoryError()), False, 1),
        (classify(KeyError()), False, 1),
        (classify(CollectiveMismatch()), False, 1),
        (classify(SystemExit(99)), False, 99),
        (classify(KeyboardInterrupt()), False, 130),
    ],
)
def test_the_cause_decides_though_its_symptom_came_first(fault, restarts, status):
    judge = Judge(3, may_restart=True, patience=10)
    judge.note_end(0, classify(RankFailure("rank 1 died", 1, kind="died")), now=0)
    assert judge.verdict(now=1) is None
    judge.note_end(1, fault, now=1)
    assert judge.verdict(now=1)[:2] == (restarts, status)


def test_a_symptom_decides_if_no_cause_turns_up():
    judge = Judge(2, may_restart=True, patience=10)
    judge.note_end(0, classify(torch.distributed.DistNetworkError("reset")), now=0)
    assert judge.verdict(now=9) is None and judge.verdict(now=10).restarts


@pytest.mark.parametrize(
    "before", [Judge.rule_out_restart, lambda judge: judge.note_end(0, None, 0)]
)
def test_there_is_no_restart_after_a_stop_or_once_a_rank_has_finished(before):
    judge = Judge(2, may_restart=True, patience=10)
    before(judge)
    judge.note_end(1, death(-signal.SIGKILL), now=0)
    assert judge.verdict(now=0)[:2] == (False, 137)


def test_the_pause_grows_only_while_faults_come_straight_back():
    backoff = Backoff()
    assert [backoff.after(1, False) for _ in range(9)] == [0, 0.5, 1, 2, 4, 8, 16, 30, 30]
    assert [backoff.after(*each) for each in ((1, True), (1, False), (60, False))] == [0, 0.5, 0]
