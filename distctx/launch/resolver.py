"""The resolver interface, and the table-driven base of the built-in ones."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from distctx.launch.info import LaunchInfo
from distctx.launch.reading import Reading


class EnvResolver(ABC):
    """Recognises one launcher. Pass an instance, or list it in the `distctx.resolvers` group."""

    name: str

    @abstractmethod
    def resolve(self, environ: Mapping[str, str]) -> LaunchInfo | None:
        """Return None for another launcher's job; raise `LaunchError` for a broken one of ours."""


class TableResolver(EnvResolver):
    """A launcher described by the names of its variables."""

    #: Any one of these marks the launcher.
    markers: ClassVar[tuple[str, ...]]
    #: For each field of `LaunchInfo`, the variables that may hold it, best first.
    table: ClassVar[Mapping[str, str | tuple[str, ...]]] = {}
    #: Joined, these tell one job from another.
    job: ClassVar[tuple[str, ...]] = ()

    def resolve(self, environ: Mapping[str, str]) -> LaunchInfo | None:
        env = Reading(self.name, environ)
        if not self.matches(env):
            return None
        for field, names in self.table.items():
            env.take(field, *((names,) if isinstance(names, str) else names))
        env.job_id = ".".join(filter(None, map(env.text, self.job))) or None
        self.refine(env)
        return env.finish()

    def matches(self, env: Reading) -> bool:
        return any(map(env.text, self.markers))

    def refine(self, env: Reading) -> None:
        """Work out whatever a table cannot say."""
