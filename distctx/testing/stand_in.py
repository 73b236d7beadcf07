"""What simulated and fake ranks have in common: no launcher, and no process of their own."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import torch
import torch.distributed as dist

from distctx._internal import torch_private
from distctx.backends.base import TorchBackend
from distctx.context import DistributedContext
from distctx.errors import UsageError
from distctx.health.state import RankState
from distctx.launch.info import LaunchInfo
from distctx.launch.resolvers.explicit import ExplicitResolver
from distctx.runtime.session import Session
from distctx.timeouts import Timeouts


class StandInSession(Session):
    def __init__(self, launcher: str, rank: int, nodes: list[int], timeouts: Timeouts | None):
        super().__init__(RankState(rank, timeouts or Timeouts()))
        node = nodes[rank]
        self.state.owns_process, self.state.host = False, f"node{node}"
        self.nodes, self.device = nodes, torch.device("cpu")
        local = (rank - nodes.index(node), nodes.count(node))
        self.info = LaunchInfo(launcher, rank, len(nodes), *local, node, nodes[-1] + 1)

    def start(self) -> StandInSession:
        self.world = self.group("", range(len(self.nodes)))
        return self


class StandInContext(DistributedContext):
    def __init__(self, session: StandInSession) -> None:
        super().__init__(ExplicitResolver(session.info.rank, len(session.nodes)), TorchBackend())
        self._prepared: StandInSession | None = session

    def _begin(self) -> Session:
        if self._prepared is None:
            raise UsageError("this test context has been closed. Make a new one.")
        session, self._prepared = self._prepared, None
        return session.start()


class PythonGroup(torch_private.CountedGroup):
    """The process group that DDP and the bulk transfers see. Each operation is done on return."""

    def getBackendName(self) -> str:
        return "distctx"  # called "gloo", DDP would treat it as the C++ class

    @abstractmethod
    def perform(self, name: str, outputs: Any, arguments: tuple[Any, ...]) -> None: ...

    def _run(self, name: str, outputs: Any, *arguments: Any) -> Any:
        self.started += 1
        self.perform(name, outputs, arguments)
        return torch_private.finished_work(outputs)

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:  # type: ignore[override]
        return self._run("allreduce", tensors, opts or dist.AllreduceOptions())

    def broadcast(self, tensors: Any, opts: Any) -> Any:  # type: ignore[override]
        return self._run("broadcast", tensors, opts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Any:
        return self._run("allgather", outputs, inputs)

    def gather(self, outputs: Any, inputs: Any, opts: Any) -> Any:  # type: ignore[override]
        return self._run("gather", outputs, inputs, opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Any:  # type: ignore[override]
        return self._run("scatter", outputs, inputs, opts)
