import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch

from tests.health import chaos
from tests.supervision import deaths
from tests.supervision.test_run_command import outer

pytestmark = pytest.mark.timeout(3600)


def test_random_faults_are_named():
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(chaos.fault_trial, range(300))) == {"right"}


def test_healthy_jobs_on_busy_cores_raise_no_alarm():
    with ExitStack() as loops, ThreadPoolExecutor(4) as pool:
        for _ in range(os.cpu_count()):
            loop = loops.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            loops.callback(loop.kill)
        assert set(pool.map(chaos.healthy_trial, range(100))) == {"right"}


@pytest.mark.launcher
@pytest.mark.parametrize(
    ("seed", "launcher", "backend"),
    [(i, *pair) for i, pair in enumerate(itertools.product(deaths.LAUNCHERS, deaths.PRELOADS))],
)
def test_after_random_deaths_a_job_has_the_unbroken_weights(
    seed, launcher, backend, tmp_path, monkeypatch
):
    outer(launcher, monkeypatch)
    plan = deaths.draw(seed, 25)
    unbroken, _ = deaths.train(tmp_path / "unbroken", [], 60, backend)
    weights, restarts = deaths.train(tmp_path / "broken", plan, 60, backend, launcher)
    torch.testing.assert_close(weights, unbroken, rtol=0, atol=0)
    assert restarts == len(plan)


def test_after_100_suspensions_a_job_has_the_unbroken_weights(tmp_path):
    deaths.check_suspensions(tmp_path, 100)
