import math
import pickle
from datetime import timedelta

import pytest

import distctx
from distctx import Timeouts, UsageError


def test_timeouts_take_seconds_timedeltas_and_the_environment(monkeypatch):
    monkeypatch.setenv("DISTCTX_TIMEOUT_STALL", " inf\r")
    monkeypatch.setenv("DISTCTX_TIMEOUT_GRACE", "7")
    limits = Timeouts(startup=timedelta(minutes=1), grace=2)
    assert (limits.startup, limits.stall, limits.grace, limits.collective) == (
        60,
        math.inf,
        2,
        1800,
    )
    monkeypatch.setenv("DISTCTX_TIMEOUT_STALL", "5m")
    with pytest.raises(UsageError, match="DISTCTX_TIMEOUT_STALL is '5m'"):
        Timeouts()


@pytest.mark.parametrize("value", [0, -1, math.nan, "5", None, True])
def test_a_timeout_that_is_no_duration_is_refused(value):
    with pytest.raises(UsageError, match="seconds above zero"):
        Timeouts(stall=value)


@pytest.mark.parametrize(
    "error",
    [
        distctx.RankFailure("text", 3, "gpu03", "died", "trace"),
        distctx.CollectiveTimeout("text", [2]),
    ],
)
def test_errors_survive_pickling(error):
    twin = pickle.loads(pickle.dumps(error))
    assert (type(twin), str(twin), vars(twin)) == (type(error), "text", vars(error))


def test_outside_a_block_the_decorators_ask_the_launcher(monkeypatch):
    class Trainer:
        @distctx.leader_only(default="skipped")
        def log(self):
            return "ran"

        @distctx.local_leader_only
        @staticmethod
        def download():
            return "ran"

    assert Trainer().log() == distctx.leader_only(share=True)(lambda: "ran")() == "ran"
    for name, value in {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    assert (Trainer().log(), Trainer.download()) == ("skipped", "ran")
    with pytest.raises(UsageError, match="needs an open context"):
        distctx.leader_only(share=True)(print)()
