"""Getting the address of rank 0 from an MPI launcher's own server, through PMI or PMIx."""

from __future__ import annotations

import atexit
import ctypes
import os
import socket
from collections.abc import Mapping

import attrs

from distctx.errors import LaunchError
from distctx.launch.info import LaunchInfo

# The PMI socket of Flux and of launchers like MPICH's.
#
# Neither `init` nor `finalize` is sent. The server answers without them, and the socket stays
# usable for the program's own `MPI_Init`, whether that comes before or after.


def find_leader(info: LaunchInfo, environ: Mapping[str, str], timeout: float) -> LaunchInfo:
    """Add rank 0's host and the job's name to `info`, if there is a PMI server to ask."""
    # Slurm's server insists on a handshake, after which MPI could no longer start.
    needs_no_handshake = "MPI_LOCALNRANKS" in environ or "FLUX_JOB_ID" in environ
    same_ranks = environ.get("PMI_SIZE", "").strip() == str(info.world_size)
    descriptor = environ.get("PMI_FD", "").strip()
    if not (needs_no_handshake and same_ranks and descriptor.isdecimal()):
        return info
    try:
        with socket.socket(fileno=os.dup(int(descriptor))) as link:
            link.settimeout(min(timeout, 1e6))
            try:
                job = _request(link, "get_my_kvsname")["kvsname"]
                host = info.master_addr or _broadcast_host(link, job, info.rank)
            finally:
                link.setblocking(True)  # the mode is shared with MPI's own descriptor
    except (OSError, KeyError) as error:
        raise LaunchError(
            f"could not find rank 0 through PMI_FD={descriptor} ({error!r}). Check that every rank "
            "started, or export MASTER_ADDR and MASTER_PORT to all of them."
        ) from None
    return attrs.evolve(info, master_addr=host, job_id=info.job_id or job)


def _broadcast_host(link: socket.socket, job: str, rank: int) -> str:
    """Return rank 0's host name, through the server's key-value table. All ranks must call this."""
    entry = f"kvsname={job} key=distctx-leader"
    # The entry exists already if this process has entered a context before.
    if rank == 0 and _request(link, f"get {entry}").get("rc") != "0":
        _request(link, f"put {entry} value={socket.gethostname()}")
    _request(link, "barrier_in")
    return _request(link, f"get {entry}")["value"]


def _request(link: socket.socket, command: str) -> dict[str, str]:
    """Send one command to the PMI server, and return the fields of its answer."""
    link.sendall(f"cmd={command}\n".encode())
    line = b""
    while not line.endswith(b"\n"):
        if not (byte := link.recv(1)):
            raise ConnectionError("the launcher closed the connection")
        line += byte
    return dict(word.split("=", 1) for word in line.decode().split() if "=" in word)


# Asking Open MPI's PMIx server for the leader's host.


_STRING = 3  # PMIX_STRING


class _Process(ctypes.Structure):
    """PMIx's `pmix_proc_t`."""

    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):
    """The start of PMIx's `pmix_value_t`, when it holds a string."""

    _fields_ = (("type", ctypes.c_uint16), ("text", ctypes.c_char_p))


def leaders_host_from_pmix(environ: Mapping[str, str]) -> str | None:
    """Rank 0's host, or None if there is no PMIx server or library."""
    if "PMIX_NAMESPACE" not in environ:
        return None
    try:
        library = ctypes.CDLL(os.path.join(environ.get("OMPI_LIBDIR_LOC", ""), "libpmix.so.2"))
    except OSError:
        return None
    process, value, none = _Process(), ctypes.POINTER(_Value)(), ctypes.c_size_t(0)
    if library.PMIx_Init(ctypes.byref(process), None, none) != 0:
        return None
    # Finalize only at exit, since the server then forgets the job, and `MPI_Init` would fail.
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and library.PMIx_Finalize(None, none))
    process.rank = 0
    status = library.PMIx_Get(ctypes.byref(process), b"pmix.hname", None, none, ctypes.byref(value))
    return str(value[0].text.decode()) if status == 0 and value[0].type == _STRING else None
