"""Deciding where the ranks meet, also when the launcher does not say."""

import socket
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

import attrs

from distctx.errors import LaunchError
from distctx.launch import pmi_client, pmix_client
from distctx.launch.info import LaunchInfo
from distctx.launch.ports import port_for_job
from distctx.rendezvous import addresses

_PORTS_TO_TRY = 4
_TORCH_PORT = 29500
_ONE_JOB_PER_HOST = ("sagemaker", "vertex", "aws-batch", "skypilot", "azureml", "openpai")
_HOW_TO_EXPORT = {
    "openmpi": "mpirun -x MASTER_ADDR=<host> -x MASTER_PORT=<port> ...",
    "pmi": "mpiexec -genv MASTER_ADDR <host> -genv MASTER_PORT <port> ...",
}


@attrs.frozen
class Venue:
    """A file, or a host with the ports that the leader tries in turn."""

    path: str | None = None
    host: str = addresses.LOOPBACK
    ports: tuple[int, ...] = ()
    job_id: str | None = None
    #: torchrun's agent runs the store, not rank 0.
    hosted: bool = False

    def __str__(self) -> str:
        return self.path or f"{self.host}:{self.ports[0]}"


def find_venue(info: LaunchInfo, environ: Mapping[str, str], timeout: float) -> Venue:
    url = urlsplit(info.init_method or "")
    if url.scheme == "file":
        return Venue(path=unquote(url.path), job_id=info.job_id)
    host, port = url.hostname or info.master_addr, url.port or info.master_port
    if host and port and _agent_listens_on(port, environ):
        return Venue(host=host, ports=(port,), hosted=True)

    job_id = info.job_id
    one_node = info.local_world_size == info.world_size or info.num_nodes == 1
    if one_node and not (host and addresses.is_loopback(host)):
        host = addresses.LOOPBACK  # a node's name need not resolve
    if info.launcher in ("pmi", "flux", "env") and not (host and port):
        host, job_id = _ask_pmi(info, environ, host, timeout)
    host = host or _ask_the_launcher(info, environ)

    if job_id and port in (None, port_for_job(job_id)):
        ports = tuple(port_for_job(job_id, attempt) for attempt in range(_PORTS_TO_TRY))
    else:
        port = port or (_TORCH_PORT if info.launcher in _ONE_JOB_PER_HOST else None)
        ports = (port,) if port else ()
    if not host or not ports:
        name, what = ("MASTER_PORT", "a free port on") if host else ("MASTER_ADDR", "the name of")
        example = _HOW_TO_EXPORT.get(info.launcher, f"export {name}=...")
        raise LaunchError(
            f"{name} is not set, and the {info.launcher!r} launch does not tell rank {info.rank} "
            f"where to find rank 0. Set {name} on every rank to {what} rank 0's host: {example}"
        )
    return Venue(host=host, ports=ports, job_id=job_id)


def _agent_listens_on(port: int, environ: Mapping[str, str]) -> bool:
    uses_agent = environ.get("TORCHELASTIC_USE_AGENT_STORE", "").strip() == "True"
    return uses_agent and environ.get("MASTER_PORT", "").strip() == str(port)


def _ask_pmi(
    info: LaunchInfo, environ: Mapping[str, str], host: str | None, timeout: float
) -> tuple[str | None, str | None]:
    # Slurm's server insists on a handshake, after which MPI could no longer start.
    if not ("MPI_LOCALNRANKS" in environ or "FLUX_JOB_ID" in environ):
        return host, info.job_id
    if environ.get("PMI_SIZE", "").strip() != str(info.world_size):
        return host, info.job_id
    with pmi_client.connect(environ, timeout) as server:
        if server is None:
            return host, info.job_id
        return host or server.share(info.rank, socket.gethostname()), info.job_id or server.job


def _ask_the_launcher(info: LaunchInfo, environ: Mapping[str, str]) -> str | None:
    if info.launcher == "aws-batch" and info.rank == 0:
        return socket.gethostname()  # only the other nodes are told the main node's address
    if info.launcher == "pals":
        return next(iter(_hosts_in(environ.get("PBS_NODEFILE"))), None)
    if info.launcher in ("openmpi", "lsf") and (host := pmix_client.leaders_host(environ)):
        return host
    if info.launcher == "lsf":
        hosts = _hosts_in(environ.get("LSB_DJOB_RANKFILE")) or environ.get("LSB_HOSTS", "").split()
        # jsrun's launch node comes first, with one slot, and runs no rank.
        launch_node = len(hosts) > info.world_size and hosts.count(hosts[0]) == 1
        return hosts[launch_node] if hosts else None
    return None


def _hosts_in(path: str | None) -> list[str]:
    try:
        text = Path(path.strip()).read_text(encoding="utf-8-sig") if path else ""
    except (OSError, UnicodeError):
        return []
    return [words[0] for line in text.splitlines() if (words := line.partition("#")[0].split())]
