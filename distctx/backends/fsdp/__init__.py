"""Training with FSDP2, tensor parallelism, or both."""

import functools

from distctx._internal import moved

__getattr__ = functools.partial(moved.find, __name__)  # for the pickles of earlier releases
