"""What runs in each process that `spawn` starts."""

from __future__ import annotations

import mmap
import os
import pickle
import socket
import sys
import threading
from typing import Any

from distctx._internal import parent
from distctx._internal.remote_error import RemoteError
from distctx.errors import RankFailure
from distctx.launch.resolvers.general import ExplicitResolver
from distctx.supervision import faults

#: Set while a new rank imports its function, which must not call `spawn` again.
is_importing = threading.Event()


def main(parents_pid: int, rank: int, port: int, line: int, job: int, outcome: int) -> None:
    """Run one rank.

    Args:
        parents_pid: The process that has called `spawn`.
        rank: The rank that this one is.
        port: Where the ranks have their rendezvous.
        line: The descriptor of the connection to the parent.
        job: That of a file with each rank's node, the parent's `sys.argv` and the pickled job. All
            ranks share its position, so it is mapped and not read.
        outcome: That of a file for the pickled result, or else the error.
    """
    os.set_inheritable(line, False)
    parent.connect(socket.socket(fileno=line), parents_pid)
    nodes, sys.argv, shipped = pickle.loads(mmap.mmap(job, 0, access=mmap.ACCESS_READ))
    import cloudpickle

    from distctx.backends import choose_backend
    from distctx.context import DistributedContext

    failure, fault, result = None, None, cloudpickle.dumps(None)
    try:
        fn, args, kwargs, options = _load_job(shipped)
        resolver = ExplicitResolver(
            rank,
            len(nodes),
            init_method=options.pop("init_method", None),
            launcher="spawn",
            node_rank=nodes[rank],
            master_addr="127.0.0.1",
            master_port=port,
        )
        backend = choose_backend(options.pop("backend", None))
        with (
            faults.without_late_worker_errors(),
            DistributedContext(resolver, backend, **options) as ctx,
        ):
            failure = ctx._open("spawn").state.failure
            returned = fn(ctx, *args, **kwargs)
        result = cloudpickle.dumps(returned)  # the end of the block has made a sharded model whole
    except BaseException as error:
        if not parent.is_connected():  # a child that the function forked
            raise
        if faults.status_of(error):
            # The function may have turned another rank's failure into an error of its own.
            first = failure and failure.error
            cause = first if isinstance(first, RankFailure) and first.rank != rank else error
            fault = faults.classify(cause)
            result = RemoteError.capture(cause, rank, cloudpickle.dumps)
    if parent.is_connected():
        with open(outcome, "wb") as file:
            pickle.dump(result, file)
    if fault:
        parent.tell("failed", *fault)
        sys.exit(1)


def _load_job(job: bytes) -> Any:
    """Unpickle the job, which imports the function's module."""
    from distctx.supervision import shipping

    is_importing.set()
    try:
        return shipping.loads(job)
    finally:
        is_importing.clear()
