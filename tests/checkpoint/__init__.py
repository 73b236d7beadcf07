from distctx import DistributedContext
from distctx.training.state.deferred import Deferred


def as_sharded(vector):
    """Stands for a ZeRO tensor, of which each rank of the open context holds one run."""
    ctx = DistributedContext.current(None)
    rank, runs = (ctx.rank, vector.tensor_split(ctx.world_size)) if ctx else (0, [vector])
    own = sum(map(len, runs[:rank])), runs[rank]
    return Deferred(vector.shape, vector.dtype, vector.clone, own=own)
