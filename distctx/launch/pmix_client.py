"""Asking Open MPI's PMIx server for the leader's host."""

import atexit
import ctypes
import os
from collections.abc import Mapping

_STRING = 3  # PMIX_STRING


class _Process(ctypes.Structure):
    """PMIx's `pmix_proc_t`."""

    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):
    """The start of PMIx's `pmix_value_t`, when it holds a string."""

    _fields_ = (("type", ctypes.c_uint16), ("text", ctypes.c_char_p))


def leaders_host(environ: Mapping[str, str]) -> str | None:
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
