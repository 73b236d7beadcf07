"""The first seeds of the chaos run."""

import pytest

from tests.health import chaos


@pytest.mark.parametrize("seed", range(10))
def test_a_random_fault_is_named(seed):
    assert chaos.fault_trial(seed) == "right"


@pytest.mark.parametrize("seed", range(2))
def test_a_healthy_job_raises_no_alarm(seed):
    assert chaos.healthy_trial(seed) == "right"
