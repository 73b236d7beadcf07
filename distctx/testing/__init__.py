"""Running distributed code in a unit test. Importing this package does not import torch."""

from importlib import import_module
from typing import TYPE_CHECKING

_LAZY = {
    "FakeContext": "distctx.testing.fake",
    "fake_context": "distctx.testing.fake",
    "simulate": "distctx.testing.simulation",
}

if TYPE_CHECKING:
    from distctx.testing.fake import FakeContext, fake_context
    from distctx.testing.simulation import simulate
else:

    def __getattr__(name):
        if name not in _LAZY:
            raise AttributeError(f"module 'distctx.testing' has no attribute {name!r}")
        return getattr(import_module(_LAZY[name]), name)


__all__ = ["FakeContext", "fake_context", "simulate"]
