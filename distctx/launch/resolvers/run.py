"""The ranks that `distctx run` has started."""

from distctx.launch.resolver import TableResolver
from distctx.launch.resolvers.torchrun import TorchrunResolver

MARKER = "DISTCTX_RESTART_COUNT"


class RunResolver(TableResolver):
    """They have torchrun's variables, so that a plain torch script finds its job too."""

    name = "distctx"
    markers = (MARKER,)
    table = TorchrunResolver.table
