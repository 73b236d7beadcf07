"""`make test-gpu`, as far as it can be tried with no card."""

import re
import sys

import pytest

from tests import jobs
from tests.gpu import cards


def make_test_gpu(status, *settings):
    if cards.has_a_gpu():
        pytest.skip("this needs the tests to fail for want of a card")
    words = ("make", "test-gpu", f"PYTHON={sys.executable}", "GPU_WORKERS=", *settings)
    return jobs.command(*words, cwd=jobs.ROOT, status=status)


def test_the_most_telling_come_first_and_each_failure_is_printed_before_the_summary():
    output = make_test_gpu(None, "ARGS=-k 'lora or takes_the_card or llama_trains'")
    at_once = re.findall(r"_ FAILED \S+::test_(\w+)", output.partition("= ERRORS =")[0])
    assert [name.split("_")[1] for name in dict.fromkeys(at_once)] == ["rank", "llama", "resumes"]


def test_no_test_starts_once_the_time_is_up():
    assert "the time for this run is up" in make_test_gpu(0, "GPU_SECONDS=0")
