"""Trying the resolvers in order, so that the innermost launcher wins."""

import os
from collections.abc import Iterable, Iterator, Mapping

import attrs

from distctx.errors import LaunchError, UsageError
from distctx.launch.info import LaunchInfo
from distctx.launch.resolver import EnvResolver, clean, require_leader
from distctx.launch.resolvers.clouds import (
    AwsBatchResolver,
    AzureMLResolver,
    OpenPaiResolver,
    SageMakerResolver,
    SkyPilotResolver,
    VertexResolver,
)
from distctx.launch.resolvers.general import (
    PlainResolver,
    RunResolver,
    SingleResolver,
    TorchrunResolver,
)
from distctx.launch.resolvers.mpi import (
    BarePmiResolver,
    HydraResolver,
    OpenMpiResolver,
    PalsResolver,
)
from distctx.launch.resolvers.schedulers import (
    FluxResolver,
    LsfResolver,
    SlurmResolver,
    SubmititResolver,
)

_SCHEDULERS = (
    SubmititResolver(),
    AzureMLResolver(),
    OpenMpiResolver(),
    HydraResolver(),
    PalsResolver(),
    LsfResolver(),
    FluxResolver(),
    SlurmResolver(),
    BarePmiResolver(),  # PALS, Flux and srun set PMI_RANK too
    OpenPaiResolver(),
    SageMakerResolver(),
    VertexResolver(),
    AwsBatchResolver(),
    SkyPilotResolver(),
)


_PLUGINS = "distctx.resolvers"


def check_resolver(resolver: object) -> EnvResolver:
    """Return `resolver`, or raise `UsageError` if it is not one."""
    if isinstance(resolver, type) or not all(hasattr(resolver, a) for a in ("name", "resolve")):
        raise UsageError(
            f"{resolver!r} is not a resolver. Pass an instance of an EnvResolver, with a name."
        )
    return resolver  # type: ignore[return-value]


def _plugins() -> Iterator[EnvResolver]:
    from importlib import metadata  # slow to import, and torchrun jobs never need it

    # `entry_points` parses every package's list, which takes half as long as all the rest of
    # entering a block. Most environments have no plug-in, and that is quick to see.
    lists = (each.read_text("entry_points.txt") or "" for each in metadata.distributions())
    if not any(_PLUGINS in text for text in lists):
        return
    for point in sorted(metadata.entry_points(group=_PLUGINS), key=lambda point: point.name):
        try:
            found = point.load()
            resolver = check_resolver(found() if isinstance(found, type) else found)
        except Exception as error:
            raise LaunchError(
                f"the resolver plug-in {point.name!r} ({point.value}) does not load: {error!r}. "
                "Fix it or uninstall it."
            ) from error
        yield resolver


def in_order(extra: Iterable[EnvResolver] | None = None) -> Iterator[EnvResolver]:
    """Every resolver, in the order in which they are tried."""
    yield from map(check_resolver, extra or ())
    yield TorchrunResolver()
    yield RunResolver()
    yield from _plugins()
    yield PlainResolver(_SCHEDULERS)
    yield from _SCHEDULERS
    yield SingleResolver()


def forced_name(environ: Mapping[str, str]) -> str:
    """Return the launcher that `DISTCTX_LAUNCHER` forces, or an empty string."""
    return clean(environ.get("DISTCTX_LAUNCHER", "")).lower()


def resolve_with(resolver: EnvResolver, environ: Mapping[str, str]) -> LaunchInfo | None:
    """Call `resolver.resolve`, and check the type of its result."""
    info = resolver.resolve(environ)
    if info is not None and not isinstance(info, LaunchInfo):
        raise UsageError(f"resolver {resolver.name!r} returned {info!r}, not a LaunchInfo or None.")
    return info


def find_leader(
    resolver: EnvResolver | None, info: LaunchInfo, environ: Mapping[str, str], timeout: float
) -> LaunchInfo:
    """Add the rendezvous address to `info`, or raise a `LaunchError` that says what to set.

    If the resolver does not override `find_leader`, that of the built-in resolver for
    `info.launcher` is used. So a resolver that only adjusts the result of `resolve()` still works.
    """
    if isinstance(resolver, AutoResolver):
        resolver, _ = _first_match(environ, resolver.extra)
    own_way = getattr(type(resolver), "find_leader", EnvResolver.find_leader)
    if own_way is EnvResolver.find_leader:
        built_in = (PlainResolver(_SCHEDULERS), *_SCHEDULERS)
        resolver = next((each for each in built_in if each.name == info.launcher), None)
    if resolver is not None:
        info = resolver.find_leader(info, environ, timeout)
        if not isinstance(info, LaunchInfo):
            raise UsageError(
                f"find_leader of resolver {resolver.name!r} returned {info!r}, not a LaunchInfo."
            )
    return require_leader(info)


def resolve(
    environ: Mapping[str, str] | None = None, resolvers: Iterable[EnvResolver] | None = None
) -> LaunchInfo:
    """Return this process's rank, world size and launcher, as the environment gives them.

    This opens no connection and does not import torch, so you can call it at import time.

    Args:
        environ: The environment variables to read. The default is `os.environ`.
        resolvers: Resolvers of your own, which are tried before the built-in ones. The variable
            `DISTCTX_LAUNCHER` forces one resolver by its name.

    Raises:
        LaunchError: A launcher's variables are incomplete, or contradict each other.
    """
    _, info = _first_match(os.environ if environ is None else environ, resolvers)
    return info


def _first_match(
    environ: Mapping[str, str], resolvers: Iterable[EnvResolver] | None
) -> tuple[EnvResolver, LaunchInfo]:
    forced = forced_name(environ)
    names = []
    for resolver in in_order(resolvers):
        names.append(resolver.name.lower())
        if forced in ("", names[-1]) and (info := resolve_with(resolver, environ)):
            return resolver, info
    problem = (
        "that launcher's variables are not set. Start the job with it"
        if forced in names
        else f"there is no such launcher. Choose from {', '.join(dict.fromkeys(names))}"
    )
    raise LaunchError(f"DISTCTX_LAUNCHER={forced!r}, but {problem}, or unset DISTCTX_LAUNCHER.")


@attrs.frozen
class AutoResolver(EnvResolver):
    """The resolver of `DistributedContext.auto`, which tries `extra` and then all built-in ones."""

    name = "auto"
    extra: tuple[EnvResolver, ...]
    init_method: str | None

    def resolve(self, environ: Mapping[str, str]) -> LaunchInfo:
        """The first match, with the user's `init_method` in place of the launcher's."""
        info = resolve(environ, self.extra)
        return attrs.evolve(info, init_method=self.init_method or info.init_method)
