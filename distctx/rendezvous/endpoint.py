"""Deciding where the ranks meet."""

from collections.abc import Mapping
from urllib.parse import unquote, urlsplit

import attrs

from distctx.launch.chain import find_leader
from distctx.launch.info import LaunchInfo
from distctx.launch.ports import port_for_job
from distctx.launch.resolver import EnvResolver
from distctx.launch.resolvers.torchrun import agent_listens_on
from distctx.rendezvous import addresses

_PORTS_TO_TRY = 4


@attrs.frozen
class Endpoint:
    """Where the store is.

    Attributes:
        path: A file that all ranks can write to. With one, `ports` do not count.
        host: The leader's host, or with a file this one.
        ports: The leader takes the first of these that is free, and the rest try each in turn.
        job_id: Tells this job's store from another's on one of the same ports.
        hosted: Whether torchrun's agent runs the store, and not rank 0.
        spans_nodes: Whether some ranks may be on other hosts, even if `host` is loopback.
    """

    path: str | None = None
    host: str = addresses.LOOPBACK
    ports: tuple[int, ...] = ()
    job_id: str | None = None
    hosted: bool = False
    spans_nodes: bool = False

    @property
    def is_local(self) -> bool:
        """Whether only this host need be listened to.

        Kubeflow's older operator tells rank 0 "localhost", and the other ranks its real name.
        """
        return addresses.is_loopback(self.host) and not self.spans_nodes

    def __str__(self) -> str:
        return self.path or f"{self.host}:{self.ports[0]}"


def find_endpoint(
    info: LaunchInfo,
    environ: Mapping[str, str],
    timeout: float,
    resolver: EnvResolver | None = None,
) -> Endpoint:
    """Where the job of `info` meets. Whatever `info` leaves open is asked of its resolver."""
    url = urlsplit(info.init_method or "")
    if url.scheme == "file":
        return at_open_store(info, path=unquote(url.path))
    host, port = url.hostname or info.master_addr, url.port or info.master_port
    one_node = _has_one_node(info)
    if one_node and not (host and addresses.is_loopback(host)):
        host = (
            addresses.LOOPBACK
        )  # a node's name need not resolve, and may lead to a public address
    spans_nodes = not one_node and bool(info.num_nodes or info.local_world_size)
    if host and port and agent_listens_on(port, environ):
        return Endpoint(host=host, ports=(port,), hosted=True, spans_nodes=spans_nodes)

    info = attrs.evolve(info, master_addr=host, master_port=port)
    if not (host and port):
        info = find_leader(resolver, info, environ, timeout)
    assert info.master_addr

    # A port that was made up from the job's id may be taken, so it has alternatives.
    if info.job_id and info.master_port in (None, port_for_job(info.job_id)):
        ports = tuple(port_for_job(info.job_id, attempt) for attempt in range(_PORTS_TO_TRY))
    else:
        assert info.master_port
        ports = (info.master_port,)
    return Endpoint(host=info.master_addr, ports=ports, job_id=info.job_id, spans_nodes=spans_nodes)


def at_open_store(info: LaunchInfo, path: str | None = None) -> Endpoint:
    """The endpoint of a store that nobody listens for: a file, or else an adopted group's."""
    if _has_one_node(info):
        return Endpoint(path, job_id=info.job_id if path else None)
    known = addresses.look_up(info.master_addr) if info.master_addr and not path else []
    host = known[0] if known else addresses.own_address()
    is_loopback_by_choice = bool(known) and addresses.is_loopback(info.master_addr or "")
    spans_nodes = bool(info.num_nodes or info.local_world_size) or not is_loopback_by_choice
    return Endpoint(path, host, job_id=info.job_id if path else None, spans_nodes=spans_nodes)


def _has_one_node(info: LaunchInfo) -> bool:
    return info.local_world_size == info.world_size or info.num_nodes == 1
