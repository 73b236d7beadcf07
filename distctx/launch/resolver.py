"""The `EnvResolver` interface, and the tools that the built-in resolvers share."""

from __future__ import annotations

import hashlib
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from ipaddress import ip_address
from pathlib import Path
from typing import Any, ClassVar

from distctx._internal.terminal import logger
from distctx.errors import LaunchError
from distctx.launch.info import LaunchInfo, check_numbers

_NUMBER = re.compile(r"\+?[0-9]{1,18}")
_HOST_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
# Derived ports lie above the usual services, and below torch's 29400 and 29500 and the kernel's
# ephemeral ports.
_FIRST_PORT, _PORT_COUNT = 15000, 14000


def clean(value: str) -> str:
    """A variable's value without the spaces and quotes that env files leave on it."""
    value = value.strip()
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return value[1:-1].strip()
    return value


def split_port(address: str) -> tuple[str, str | None]:
    """Split 'host:1' or '[::1]:1' into host and port. A bare IPv6 address has no port."""
    found = re.fullmatch(r"(\[.*\]|[^:]*):([^:]*)", address)
    return (found[1], found[2]) if found else (address, None)


class EnvReader:
    """Reads a launcher's variables into a checked `LaunchInfo`.

    It remembers which variable each field came from, so that an error can name it.
    """

    def __init__(self, launcher: str, environ: Mapping[str, str]) -> None:
        self.launcher = launcher
        self.environ = environ
        self.job_id: str | None = None
        self.values: dict[str, Any] = {}
        self._sources: dict[str, str] = {}

    def text(self, name: str) -> str | None:
        """The variable's value, or None if it is unset or empty."""
        return clean(self.environ.get(name, "")) or None

    def refuse(self, name: str, problem: str) -> LaunchError:
        """Return an error that shows the variable and its value, followed by `problem`."""
        value = self.environ.get(name, "")
        return LaunchError(f"{name}={value[:200]!r} {problem}")

    def require(self, name: str) -> str:
        """The value of a variable that must be set."""
        value = self.text(name)
        if value is None:
            raise self._unset(name)
        return value

    def json(self, name: str) -> Any:
        """The value of a variable that must hold JSON."""
        try:
            return json.loads(self.require(name))
        except (ValueError, RecursionError) as error:
            problem = f"is not JSON ({error}). Pass it on unchanged, with its quotes."
            raise self.refuse(name, problem) from None

    def number(self, name: str, text: str | None = None) -> int | None:
        """Parse the variable `name` as an integer, or only `text` if that part of it is given."""
        text = self.text(name) if text is None else text.strip()
        if text is not None and not _NUMBER.fullmatch(text):
            raise self.refuse(name, "does not give an integer. Set it to 0 or more.")
        return None if text is None else int(text)

    def host(self, name: str, text: str) -> str:
        """Check that `text`, all or part of the variable `name`, is a host, and return the host."""
        host = text[1:-1] if text[:1] + text[-1:] == "[]" else text
        try:
            _HOST_NAME.fullmatch(host) or ip_address(host)
        except ValueError:
            problem = "is not one host name or IP address. If you have a port, set MASTER_PORT."
            raise self.refuse(name, problem) from None
        return host

    def put(self, field: str, value: Any, source: str) -> None:
        """Set a field of `LaunchInfo`. `source` is the variable that an error should blame."""
        self.values[field], self._sources[field] = value, source

    def take(self, field: str, *names: str) -> None:
        """Fill `field` from the first of `names` that is set."""
        self._sources.setdefault(field, names[0])
        for name in names:
            if text := self.text(name):
                value = self.host(name, text) if field == "master_addr" else self.number(name)
                self.put(field, value, name)
                return

    def one_per_node(self) -> None:
        """Fill in the local and node ranks, for a platform that starts one process on each node."""
        self.values.update(local_rank=0, local_world_size=1)
        for field, twin in (("rank", "node_rank"), ("world_size", "num_nodes")):
            if field in self.values:
                self.put(twin, self.values[field], self._sources[field])

    def finish(self) -> LaunchInfo:
        """Add MASTER_ADDR and MASTER_PORT, check the numbers, and fill in what they imply."""
        values = self.values
        self._agree_on_size()
        for field in ("rank", "world_size"):
            if field not in values:
                raise self._unset(self._sources[field])
        self.take("master_addr", "MASTER_ADDR")
        self.take("master_port", "MASTER_PORT")
        check_numbers(values, self._sources)
        if values["world_size"] in (1, values.get("local_world_size")):
            values.setdefault("local_rank", values["rank"])
            values.update(local_world_size=values["world_size"], node_rank=0, num_nodes=1)
        if self.job_id:
            values.setdefault("master_port", port_for_job(self.job_id))
        return LaunchInfo(self.launcher, job_id=self.job_id, **values)

    def _agree_on_size(self) -> None:
        stated = self.number("WORLD_SIZE")
        if stated is None:
            return
        if "world_size" not in self.values:
            self.put("world_size", stated, "WORLD_SIZE")
        elif self.values["world_size"] != stated:
            raise self.refuse(
                "WORLD_SIZE",
                f"disagrees with the {self.values['world_size']} processes that "
                f"{self._sources['world_size']} gives. Unset WORLD_SIZE, or start that many.",
            )

    def _unset(self, name: str) -> LaunchError:
        found = [f"{self._sources[f]}={v!r}" for f, v in self.values.items() if f in self._sources]
        gives_the_size = name == self._sources.get("world_size")
        other = " (or WORLD_SIZE)" if gives_the_size and name != "WORLD_SIZE" else ""
        return LaunchError(
            f"{name} is not set, but this looks like a launch by {self.launcher!r}"
            f"{' (' + ', '.join(found) + ')' if found else ''}. Set {name}{other}, or set "
            "DISTCTX_LAUNCHER=single to run one process."
        )


class EnvResolver(ABC):
    """The base class for adding support for a launcher.

    Pass an instance to `DistributedContext.auto(resolvers=[...])`, or list the class under the
    `distctx.resolvers` entry-point group of your package.

    Attributes:
        name: The name by which `DISTCTX_LAUNCHER` and `distctx explain` refer to the launcher.
    """

    name: str

    @abstractmethod
    def resolve(self, environ: Mapping[str, str]) -> LaunchInfo | None:
        """Read this process's rank and world size from its environment variables.

        This may be called at import time, so it must not open files or connections.

        Args:
            environ: The process's environment variables.

        Returns:
            What the launcher says, or None if this launcher did not start the process.

        Raises:
            LaunchError: This launcher started the process, but its variables are invalid.
        """

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """Find the address of rank 0, for example in a file or from the launcher's server.

        Each rank calls this when it enters a context, if the address or the port is still unknown.
        Unlike `resolve`, it may open files and connections.

        Args:
            info: What is known so far.
            environ: The process's environment variables.
            timeout: The longest time to wait for the launcher or for another rank, in seconds.

        Returns:
            `info` with `master_addr`, and with either `master_port` or a `job_id` to derive a port
            from. The default adds nothing, so the user is told which variable to set.
        """
        return info


class TableResolver(EnvResolver):
    """A resolver that is defined by the names of its launcher's variables."""

    #: The launcher is recognised if any of these variables is set.
    markers: ClassVar[tuple[str, ...]]
    #: For each field of `LaunchInfo`, the variables that may hold it, best first.
    table: ClassVar[Mapping[str, str | tuple[str, ...]]] = {}
    #: The variables that together make up the job's id.
    job: ClassVar[tuple[str, ...]] = ()

    def resolve(self, environ: Mapping[str, str]) -> LaunchInfo | None:
        """Fill in the table's fields, let `refine` add to them, and check the result."""
        env = EnvReader(self.name, environ)
        if not self.matches(env):
            return None
        for field, names in self.table.items():
            env.take(field, *((names,) if isinstance(names, str) else names))
        env.job_id = ".".join(filter(None, map(env.text, self.job))) or None
        self.refine(env)
        return env.finish()

    def matches(self, env: EnvReader) -> bool:
        """Whether this launcher started the process."""
        return any(map(env.text, self.markers))

    def refine(self, env: EnvReader) -> None:
        """Fill in the fields that the table cannot describe."""


# Finding rank 0's host and port, when the launcher's variables do not give them.


def port_for_job(job_id: str, attempt: int = 0) -> int:
    """Derive a port that is the same on every rank of a job, and probably differs between jobs."""
    digest = hashlib.sha256(f"{job_id}/{attempt}".encode(errors="replace")).digest()
    return _FIRST_PORT + int.from_bytes(digest[:4], "big") % _PORT_COUNT


def require_leader(info: LaunchInfo, example: str | None = None) -> LaunchInfo:
    """Return `info` if it has a rendezvous address, and otherwise raise `LaunchError`.

    `example` shows the user how to set a variable on all ranks under this launcher.
    """
    if info.master_addr and (info.master_port or info.job_id):
        return info
    if info.master_addr:
        name, what = "MASTER_PORT", "a free port on"
    else:
        name, what = "MASTER_ADDR", "the name of"
    raise LaunchError(
        f"{name} is not set, and the {info.launcher!r} launch does not tell rank {info.rank} "
        f"where to find rank 0. Set {name} on every rank to {what} rank 0's host: "
        f"{example or f'export {name}=...'}"
    )


def hosts_in_file(path: str | None) -> list[str]:
    """Return the hosts in a scheduler's node file.

    An unreadable file gives a warning and an empty list, since the resolver may have another way to
    find rank 0.
    """
    try:
        text = Path(path.strip()).read_text(encoding="utf-8-sig") if path else ""
    except (OSError, UnicodeError) as error:
        logger.warning("cannot read the scheduler's node file %s: %s", path, error)
        return []
    return [words[0] for line in text.splitlines() if (words := line.partition("#")[0].split())]
