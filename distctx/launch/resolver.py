"""The resolver interface, and the table-driven base of the built-in ones."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from distctx.launch.info import LaunchInfo
from distctx.launch.reading import Reading


class EnvResolver(ABC):
    """Recognises one launcher. Pass an instance, or list it in the `distctx.resolvers` group.

    Attributes:
        name: What `DISTCTX_LAUNCHER` and `distctx explain` call it.
    """

    name: str

    @abstractmethod
    def resolve(self, environ: Mapping[str, str]) -> LaunchInfo | None:
        """Read this process's place in its job. It must open nothing, as it may run at import.

        Args:
            environ: The process's environment variables.

        Returns:
            What the launcher says, or None if this is another launcher's job.

        Raises:
            LaunchError: It is this launcher's job, but the variables make no sense.
        """

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """Find where rank 0 is, by reading a file or asking the launcher's server.

        Each rank calls this as it enters a block, if the address or the port is still unknown.

        Args:
            info: What is known so far.
            environ: The process's environment variables.
            timeout: The most seconds to wait for the launcher or for another rank.

        Returns:
            `info` with `master_addr`, and with `master_port` or a `job_id` to derive one from.
            The default adds nothing, and the user is then told which variable to set.
        """
        return info


class TableResolver(EnvResolver):
    """A launcher described by the names of its variables."""

    #: Any one of these marks the launcher.
    markers: ClassVar[tuple[str, ...]]
    #: For each field of `LaunchInfo`, the variables that may hold it, best first.
    table: ClassVar[Mapping[str, str | tuple[str, ...]]] = {}
    #: Joined, these tell one job from another.
    job: ClassVar[tuple[str, ...]] = ()

    def resolve(self, environ: Mapping[str, str]) -> LaunchInfo | None:
        """Fill in the table's fields, let `refine` add to them, and check the result."""
        env = Reading(self.name, environ)
        if not self.matches(env):
            return None
        for field, names in self.table.items():
            env.take(field, *((names,) if isinstance(names, str) else names))
        env.job_id = ".".join(filter(None, map(env.text, self.job))) or None
        self.refine(env)
        return env.finish()

    def matches(self, env: Reading) -> bool:
        """Whether this launcher started the process."""
        return any(map(env.text, self.markers))

    def refine(self, env: Reading) -> None:
        """Work out whatever a table cannot say."""
