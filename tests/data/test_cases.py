"""A quick run of the random data pipelines. `make stress` runs 2,000."""

from tests import jobs
from tests.data import cases

ONCE_WRONG = [9, 54, 89, 167]


def test_each_sample_comes_once_and_a_resumed_run_equals_the_unbroken_one():
    outcomes = cases.outcomes([*range(100, 116), *ONCE_WRONG], deadline=2 * jobs.DEADLINE)
    assert set(outcomes) == {"equal"}
