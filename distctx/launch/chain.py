"""Trying resolvers in order: the innermost launcher wins."""

import os
from collections.abc import Iterable, Iterator, Mapping

import attrs

from distctx.errors import LaunchError, UsageError
from distctx.launch.info import LaunchInfo
from distctx.launch.reading import clean
from distctx.launch.resolver import EnvResolver
from distctx.launch.resolvers.aws_batch import AwsBatchResolver
from distctx.launch.resolvers.azureml import AzureMLResolver
from distctx.launch.resolvers.env import PlainResolver
from distctx.launch.resolvers.flux import FluxResolver
from distctx.launch.resolvers.lsf import LsfResolver
from distctx.launch.resolvers.openmpi import OpenMpiResolver
from distctx.launch.resolvers.openpai import OpenPaiResolver
from distctx.launch.resolvers.pals import PalsResolver
from distctx.launch.resolvers.pmi import BarePmiResolver, HydraResolver
from distctx.launch.resolvers.sagemaker import SageMakerResolver
from distctx.launch.resolvers.single import SingleResolver
from distctx.launch.resolvers.skypilot import SkyPilotResolver
from distctx.launch.resolvers.slurm import SlurmResolver
from distctx.launch.resolvers.torchrun import TorchrunResolver
from distctx.launch.resolvers.vertex import VertexResolver

_SCHEDULERS = (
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


def check_resolver(resolver: object) -> EnvResolver:
    if isinstance(resolver, type) or not all(hasattr(resolver, a) for a in ("name", "resolve")):
        raise UsageError(
            f"{resolver!r} is not a resolver. Pass an instance of an EnvResolver, with a name."
        )
    return resolver  # type: ignore[return-value]


def _plugins() -> Iterator[EnvResolver]:
    from importlib.metadata import entry_points  # slow to import, and torchrun jobs never need it

    for point in sorted(entry_points(group="distctx.resolvers"), key=lambda point: point.name):
        try:
            found = point.load()
            resolver = check_resolver(found() if isinstance(found, type) else found)
        except Exception as error:
            raise LaunchError(
                f"the resolver plug-in {point.name!r} ({point.value}) does not load: {error!r}. "
                "Mend it or uninstall it."
            ) from error
        yield resolver


def in_order(extra: Iterable[EnvResolver] | None = None) -> Iterator[EnvResolver]:
    yield from map(check_resolver, extra or ())
    yield TorchrunResolver()
    yield from _plugins()
    yield PlainResolver(_SCHEDULERS)
    yield from _SCHEDULERS
    yield SingleResolver()


def forced_name(environ: Mapping[str, str]) -> str:
    return clean(environ.get("DISTCTX_LAUNCHER", "")).lower()


def ask(resolver: EnvResolver, environ: Mapping[str, str]) -> LaunchInfo | None:
    info = resolver.resolve(environ)
    if info is not None and not isinstance(info, LaunchInfo):
        raise UsageError(f"resolver {resolver.name!r} returned {info!r}, not a LaunchInfo or None.")
    return info


def resolve(
    environ: Mapping[str, str] | None = None, resolvers: Iterable[EnvResolver] | None = None
) -> LaunchInfo:
    """This process's place in its job. It opens nothing, so it works at import time.

    `resolvers` are tried before the built-in ones; `DISTCTX_LAUNCHER` forces one by name.
    """
    environ = os.environ if environ is None else environ
    forced = forced_name(environ)
    names = []
    for resolver in in_order(resolvers):
        names.append(resolver.name.lower())
        if forced in ("", names[-1]) and (info := ask(resolver, environ)):
            return info
    problem = (
        "that launcher's variables are not set. Start the job with it"
        if forced in names
        else f"there is no such launcher. Choose from {', '.join(dict.fromkeys(names))}"
    )
    raise LaunchError(f"DISTCTX_LAUNCHER={forced!r}, but {problem}, or unset DISTCTX_LAUNCHER.")


@attrs.frozen
class AutoResolver(EnvResolver):
    """The whole chain as one resolver."""

    name = "auto"
    extra: tuple[EnvResolver, ...]
    init_method: str | None

    def resolve(self, environ: Mapping[str, str]) -> LaunchInfo:
        info = resolve(environ, self.extra)
        return attrs.evolve(info, init_method=self.init_method or info.init_method)
