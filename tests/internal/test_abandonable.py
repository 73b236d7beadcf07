import threading

import pytest

from distctx._internal.threads import call_abandonably
from tests import jobs


def give_up(waited):
    raise TimeoutError


def test_a_result_or_an_error_comes_back_and_no_thread_stays():
    def main():
        before = threading.active_count()
        with pytest.raises(KeyError):
            call_abandonably(lambda: {}["absent"], float)
        return call_abandonably(lambda: 7, float), threading.active_count() - before

    assert jobs.alone(main) == (7, 0)


def test_a_result_that_comes_after_the_wait_was_given_up_is_undone():
    thawed, undone = threading.Event(), []
    with pytest.raises(TimeoutError):
        call_abandonably(lambda: thawed.wait(jobs.DEADLINE) and "a group", give_up, undone.append)
    thawed.set()
    assert jobs.until(lambda: undone) == ["a group"]
