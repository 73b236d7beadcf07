"""Learning the leader's address from an MPI launcher's own server."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import socket
from collections.abc import Iterator, Mapping

import attrs

from distctx.errors import LaunchError
from distctx.launch.info import LaunchInfo

# Sharing the leader's address through the PMI socket of MPICH-like launchers and Flux.
#
# Neither `init` nor `finalize` is sent. The server answers without them, and the socket stays fit
# for the program's own `MPI_Init`, before or after.


def find_leader(info: LaunchInfo, environ: Mapping[str, str], timeout: float) -> LaunchInfo:
    """`info` with rank 0's host and the job's name, if there is a PMI server to ask."""
    # Slurm's server insists on a handshake, after which MPI could no longer start.
    needs_no_handshake = "MPI_LOCALNRANKS" in environ or "FLUX_JOB_ID" in environ
    same_ranks = environ.get("PMI_SIZE", "").strip() == str(info.world_size)
    descriptor = environ.get("PMI_FD", "").strip()
    if not (needs_no_handshake and same_ranks and descriptor.isdecimal()):
        return info
    with _connect(int(descriptor), timeout) as server:
        host = info.master_addr or server.broadcast_host(info.rank, socket.gethostname())
        return attrs.evolve(info, master_addr=host, job_id=info.job_id or server.job)


class _Server:
    """The launcher's end of the socket, which keeps a table that all ranks can read."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link
        self.job = self._ask("get_my_kvsname")["kvsname"]

    def broadcast_host(self, rank: int, host: str) -> str:
        """Rank 0's `host`. Every rank must call it."""
        entry = f"kvsname={self.job} key=distctx-leader"
        if rank == 0 and self._ask(f"get {entry}").get("rc") != "0":  # an earlier block put it
            self._ask(f"put {entry} value={host}")
        self._ask("barrier_in")
        return self._ask(f"get {entry}")["value"]

    def _ask(self, command: str) -> dict[str, str]:
        self._link.sendall(f"cmd={command}\n".encode())
        line = b""
        while not line.endswith(b"\n"):
            if not (byte := self._link.recv(1)):
                raise ConnectionError("the launcher closed it")
            line += byte
        return dict(word.split("=", 1) for word in line.decode().split() if "=" in word)


@contextlib.contextmanager
def _connect(descriptor: int, timeout: float) -> Iterator[_Server]:
    try:
        with socket.socket(fileno=os.dup(descriptor)) as link:
            link.settimeout(min(timeout, 1e6))
            try:
                yield _Server(link)
            finally:
                link.setblocking(True)  # the mode is shared with MPI's own descriptor
    except (OSError, KeyError) as error:
        raise LaunchError(
            f"could not find rank 0 through PMI_FD={descriptor} ({error!r}). Check that every rank "
            "started, or export MASTER_ADDR and MASTER_PORT to all of them."
        ) from None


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
    # Only at the very end: the server then forgets the job, and `MPI_Init` would fail.
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and library.PMIx_Finalize(None, none))
    process.rank = 0
    status = library.PMIx_Get(ctypes.byref(process), b"pmix.hname", None, none, ctypes.byref(value))
    return str(value[0].text.decode()) if status == 0 and value[0].type == _STRING else None
