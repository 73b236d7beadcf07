"""Makes imports faster in every Python that the tests start, which find this on `PYTHONPATH`.

The tests start hundreds of interpreters. Each spends a third of its time in garbage collections
that visit the objects of torch again and again, while it imports them and while it exits. So what
survives a collection during an import is frozen, and never visited again.

Freezing stops at the first collection that finds a context open, and in a forked child. So what is
built inside a `with` block is collected and finalized as it is in a user's program.
"""

import atexit
import gc
import os
import sys


def freeze_while_importing(phase, info):
    if phase != "stop":
        return
    contexts = sys.modules.get("distctx.runtime.open_contexts")
    if getattr(contexts, "_process", None):
        stop()
        return
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    if frame:
        gc.freeze()


def stop():
    if freeze_while_importing in gc.callbacks:
        gc.callbacks.remove(freeze_while_importing)


gc.callbacks.append(freeze_while_importing)
os.register_at_fork(after_in_child=stop)
# Triton, which CUDA's torch imports, would print a long report of objects that it takes as leaked.
atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else None)
