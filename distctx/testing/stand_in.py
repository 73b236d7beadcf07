"""What `simulate` and `fake_context` share. Their ranks have no launcher and no own process."""

from __future__ import annotations

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist

from distctx._adapters import c10d_private
from distctx.backends import choose_backend
from distctx.backends.base import Backend, TorchBackend
from distctx.collectives.group import channel_name
from distctx.context import DistributedContext
from distctx.errors import UsageError
from distctx.health.rank.state import RankState
from distctx.launch.info import LaunchInfo
from distctx.launch.resolvers.general import ExplicitResolver
from distctx.runtime.placement import Placement
from distctx.runtime.session import Leave, Session
from distctx.timeouts import Timeouts
from distctx.transport.exchange import Links

CPU = torch.device("cpu")
#: Connects the given ranks under the given name, and registers the cleanup on the stack.
Connect = Callable[[RankState, str, Sequence[int], contextlib.ExitStack], Links]
# A test context supplies the process groups itself, so it never calls these methods of a backend.
_GROUP_METHODS = ("start", "new_group", "abort", "stop")


def choose_test_backend(backend: Backend | str | None) -> Backend:
    """Resolve the argument `backend=`, and refuse a backend that needs real processes."""
    chosen = TorchBackend() if backend is None else choose_backend(backend)
    for name in _GROUP_METHODS:
        if getattr(type(chosen), name) not in (getattr(Backend, name), getattr(TorchBackend, name)):
            raise UsageError(
                f"{type(chosen).__name__} needs real processes, because it has its own {name}(). "
                "Use @pytest.mark.ranks(..., processes=True) or distctx.spawn."
            )
    return chosen


class StandInSession(Session):
    """The session of a test context. It installs no signal or exit handlers in the test's process.

    Args:
        launcher: The launcher's name in `launch_info`.
        state: The rank's state.
        nodes: The node of each rank.
        connect: How this kind of test context reaches the other ranks.
    """

    def __init__(self, launcher: str, state: RankState, nodes: list[int], connect: Connect) -> None:
        node, everyone = nodes[state.rank], range(len(nodes))
        info = LaunchInfo(
            launcher,
            state.rank,
            len(nodes),
            local_rank=state.rank - nodes.index(node),
            local_world_size=nodes.count(node),
            node_rank=node,
            num_nodes=nodes[-1] + 1,
        )
        resources = contextlib.ExitStack()
        links = connect(state, channel_name(everyone), everyone, resources)
        super().__init__(state, Placement(info, CPU, nodes), links, resources)
        self._connect = connect
        self._connections: dict[str, contextlib.ExitStack] = {}

    def connect(self, name: str, members: Sequence[int]) -> Links:
        """Connect to `members` through the `connect` that this session was given."""
        self._connections[name] = self._resources.enter_context(contextlib.ExitStack())
        return self._connect(self.state, name, members, self._connections[name])

    def disconnect(self, name: str) -> None:
        """Close what `connect` opened."""
        self._connections.pop(name).close()

    def catch_signals(self, numbers: Collection[int], note: Callable[[], None]) -> None:
        """Install nothing."""

    def until_program_end(self, leave: Leave) -> AbstractContextManager[object]:
        """Install nothing."""
        return contextlib.nullcontext()


def new_state(rank: int, nodes: list[int], timeouts: Timeouts | None) -> RankState:
    """The state of a rank on a made-up host."""
    return RankState(rank, f"node{nodes[rank]}", timeouts or Timeouts())


class StandInContext(DistributedContext):
    """A context over a session that exists already. It cannot be reopened once it is closed."""

    def __init__(self, session: StandInSession, backend: Backend) -> None:
        super().__init__(ExplicitResolver(session.world.rank, session.world.size), backend)
        self._unused_session: Session | None = session

    def _begin(self) -> Session:
        if self._unused_session is None:
            raise UsageError("this test context has been closed. Make a new one.")
        session, self._unused_session = self._unused_session, None
        return session

    def _auto_inside(
        self, build: Callable[[Backend], DistributedContext], backend: Backend | str | None
    ) -> DistributedContext:
        """Give the code under test this same context, so that a fake keeps recording its calls."""
        if backend is None:
            return self
        chosen = choose_test_backend(backend)
        if type(chosen) is type(self.backend) is TorchBackend:
            return self
        twin = self._twin(_backend=chosen)
        twin._node = twin._derive(self.node._open("auto"))
        return twin


class PythonGroup(c10d_private.CountedGroup):
    """The process group that DDP and large transfers use. Every operation is synchronous."""

    def getBackendName(self) -> str:
        """Not "gloo", or DDP would treat it as the C++ class."""
        return "distctx"

    @abstractmethod
    def perform(self, name: str, outputs: Any, arguments: tuple[Any, ...]) -> None:
        """Do what the Gloo method `name` does with `outputs` and its other arguments."""

    def _run(self, name: str, outputs: Any, *arguments: Any) -> Any:
        self.started += 1
        self.perform(name, outputs, arguments)
        return c10d_private.finished_work(outputs)

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        """As `ProcessGroup.allreduce`."""
        return self._run("allreduce", tensors, opts or dist.AllreduceOptions())

    def broadcast(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        """As `ProcessGroup.broadcast`."""
        return self._run("broadcast", tensors, opts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        """As `ProcessGroup.allgather`."""
        return self._run("allgather", outputs, inputs)

    def gather(self, outputs: Any, inputs: Any, opts: Any) -> Any:  # type: ignore[override]
        """As `ProcessGroup.gather`."""
        return self._run("gather", outputs, inputs, opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Any:  # type: ignore[override]
        """As `ProcessGroup.scatter`."""
        return self._run("scatter", outputs, inputs, opts)
