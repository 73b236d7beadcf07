"""What runs in each process that `spawn` starts."""

from __future__ import annotations

import os
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from distctx._internal.remote_error import RemoteError
from distctx.errors import RankFailure
from distctx.launch.resolvers.general import ExplicitResolver

#: Set while a new rank imports its function, which must not call `spawn` again.
is_importing = threading.Event()


class Assignment(NamedTuple):
    """The one message from the parent to a rank.

    Attributes:
        rank: The rank that it is.
        nodes: The node of each rank.
        port: Where the ranks meet.
        argv: The parent's `sys.argv`.
        job: The pickled function, with its arguments and the context's options.
    """

    rank: int
    nodes: list[int]
    port: int
    argv: list[str]
    job: bytes


class Report(NamedTuple):
    """A message from a rank to the parent. Each replaces the one before.

    Attributes:
        entered: Whether it has entered the block, so that the other ranks would hear of its error.
        outcome: The pickled result, or the error, or None while it runs.
        blames: Another rank's failure, if that is what caused the error.
    """

    entered: bool = False
    outcome: bytes | RemoteError | None = None
    blames: RankFailure | None = None


def main(descriptor: int) -> None:
    """Run one rank. `descriptor` is the pipe to the parent."""
    import cloudpickle

    from distctx.backends import choose_backend
    from distctx.context import DistributedContext

    os.set_inheritable(descriptor, False)
    pipe, parent, own_pid = Connection(descriptor), os.getppid(), os.getpid()
    assignment: Assignment = pipe.recv()
    rank, sys.argv = assignment.rank, assignment.argv
    threading.Thread(target=_end_with, args=(parent,), name="distctx-parent", daemon=True).start()
    failure, result = None, cloudpickle.dumps(None)
    try:
        fn, args, kwargs, options = _load_job(assignment.job)
        resolver = ExplicitResolver(
            rank,
            len(assignment.nodes),
            init_method=options.pop("init_method", None),
            launcher="spawn",
            node_rank=assignment.nodes[rank],
            master_addr="127.0.0.1",
            master_port=assignment.port,
        )
        backend = choose_backend(options.pop("backend", None))
        with DistributedContext(resolver, backend, **options) as ctx:
            failure = ctx._open("spawn").state.failure
            pipe.send(Report(entered=True))
            returned = fn(ctx, *args, **kwargs)
        result = cloudpickle.dumps(returned)  # the end of the block has made a sharded model whole
    except BaseException as error:
        if os.getpid() != own_pid:  # a child that the function forked
            raise
        if not isinstance(error, SystemExit) or error.code not in (0, None):
            # The function may have turned another rank's failure into an error of its own.
            cause = failure.error if failure else error
            blames = cause if isinstance(cause, RankFailure) and cause.rank != rank else None
            captured = RemoteError.capture(error, rank, cloudpickle.dumps)
            pipe.send(Report(failure is not None, captured, blames))
            sys.exit(1)
    if os.getpid() == own_pid:
        pipe.send(Report(failure is not None, result))


def _load_job(job: bytes) -> Any:
    """Unpickle the job, which imports the function's module."""
    from distctx.supervision import shipping

    is_importing.set()
    try:
        return shipping.loads(job)
    finally:
        is_importing.clear()


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
