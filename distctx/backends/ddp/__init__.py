"""Training a full copy of the model on every rank, with torch's DistributedDataParallel."""

import functools

from distctx._internal import moved

__getattr__ = functools.partial(moved.find, __name__)  # for the pickles of earlier releases
