"""Training with DeepSpeed's ZeRO. DeepSpeed is imported only once a context that uses it opens."""

import functools

from distctx._internal import moved

__getattr__ = functools.partial(moved.find, __name__)  # for the pickles of earlier releases
