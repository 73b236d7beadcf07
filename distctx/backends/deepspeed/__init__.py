"""Training with DeepSpeed's ZeRO. DeepSpeed is imported only when a block with it opens."""

import functools

from distctx._internal import moved

__getattr__ = functools.partial(moved.find, __name__)  # for the pickles of earlier releases
