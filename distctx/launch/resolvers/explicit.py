"""Ranks that the program itself knows."""

from collections.abc import Mapping
from typing import Any

import attrs

from distctx.errors import UsageError
from distctx.launch.info import LaunchInfo
from distctx.launch.reading import Reading
from distctx.launch.resolver import EnvResolver


class ExplicitResolver(EnvResolver):
    """For a program that knows its own rank, such as one started by `torch.multiprocessing`.

    Args:
        rank: This process's number, from 0.
        world_size: The number of processes.
        init_method: "tcp://host:port" or "file:///path". Without it, the ranks meet at
            `master_addr` and `master_port`, or else at MASTER_ADDR and MASTER_PORT.
        **other_fields: Any other fields of `LaunchInfo`.
    """

    name = "explicit"

    def __init__(
        self, rank: int, world_size: int, *, init_method: str | None = None, **other_fields: Any
    ) -> None:
        if unknown := other_fields.keys() - attrs.fields_dict(LaunchInfo).keys():
            raise UsageError(
                f"ExplicitResolver has no field {min(unknown)!r}. Choose from "
                f"{', '.join(attrs.fields_dict(LaunchInfo))}."
            )
        fields = {"launcher": self.name, **other_fields}
        self._info = LaunchInfo(rank=rank, world_size=world_size, init_method=init_method, **fields)

    def resolve(self, environ: Mapping[str, str]) -> LaunchInfo:
        """Return the given fields.

        Args:
            environ: Read only for MASTER_ADDR and MASTER_PORT.
        """
        env = Reading(self.name, environ)
        if self._info.init_method in (None, "env://"):
            for field in ("master_addr", "master_port"):
                if getattr(self._info, field) is None:
                    env.take(field, field.upper())
        return attrs.evolve(self._info, **env.values)
