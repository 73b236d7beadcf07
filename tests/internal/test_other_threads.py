import gc
import os
import threading
import time

import pytest

from distctx._internal import frames
from tests import jobs

DEPTH = 800


def test_a_collection_cannot_let_a_thread_return_while_its_stack_is_read():
    """Following `f_back` by hand here ends Python 3.11 with a segmentation fault."""

    def main():
        is_deep, may_return = threading.Event(), threading.Event()

        def descend(levels):
            if levels > 1:
                descend(levels - 1)
            else:
                is_deep.set()
                may_return.wait()

        def slow_finalizer(phase, info):
            may_return.set()
            thread.join()

        thread = threading.Thread(target=descend, args=(DEPTH,), daemon=True)
        thread.start()
        is_deep.wait()
        gc.collect()
        gc.set_threshold(DEPTH // 4)
        gc.callbacks.append(slow_finalizer)
        stack = frames.stack_of(thread.ident)
        gc.callbacks.remove(slow_finalizer)
        may_return.set()
        return [frame.f_code.co_name for frame in stack].count("descend")

    assert jobs.alone(main) == DEPTH


@pytest.mark.parametrize("is_enabled", [True, False])
def test_the_collector_is_left_as_the_user_had_it(is_enabled):
    def main():
        (gc.enable if is_enabled else gc.disable)()
        innermost, *_ = frames.stack_of(threading.get_ident())
        frames.locals_of(innermost)
        return gc.isenabled()

    assert jobs.alone(main) is is_enabled


def test_a_worker_that_is_forked_during_a_read_collects_garbage():
    def main():
        is_paused = threading.Event()

        def read_slowly():
            with frames._collector_paused():
                is_paused.set()
                time.sleep(0.2)

        gc.enable()
        threading.Thread(target=read_slowly).start()
        is_paused.wait()
        if (child := os.fork()) == 0:
            os._exit(0 if gc.isenabled() else 1)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert jobs.alone(main) == 0
