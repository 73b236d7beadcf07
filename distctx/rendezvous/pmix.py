"""Asking Open MPI's PMIx server for the leader's host.

The library is loaded in a child that runs this file: a process that has used PMIx can no
longer call `MPI_Init`.
"""

import ctypes
import os
import subprocess
import sys
from collections.abc import Mapping

_STRING = 3  # PMIX_STRING


class _Process(ctypes.Structure):
    _fields_ = (("namespace", ctypes.c_char * 256), ("rank", ctypes.c_uint32))


class _Value(ctypes.Structure):
    _fields_ = (("type", ctypes.c_uint16), ("text", ctypes.c_char_p))


def leaders_host(environ: Mapping[str, str], timeout: float) -> str | None:
    if "PMIX_NAMESPACE" not in environ:
        return None
    try:
        child = subprocess.run(
            [sys.executable, "-I", __file__],
            env=environ,
            capture_output=True,
            text=True,
            timeout=min(timeout, 60),
            check=True,
        )
    except subprocess.SubprocessError:
        return None
    return child.stdout.strip() or None


def _ask() -> str:
    library = ctypes.CDLL(os.path.join(os.environ.get("OMPI_LIBDIR_LOC", ""), "libpmix.so.2"))
    process, value, none = _Process(), ctypes.POINTER(_Value)(), ctypes.c_size_t(0)
    if library.PMIx_Init(ctypes.byref(process), None, none) != 0:
        return ""
    process.rank = 0
    status = library.PMIx_Get(ctypes.byref(process), b"pmix.hname", None, none, ctypes.byref(value))
    host = value[0].text.decode() if status == 0 and value[0].type == _STRING else ""
    library.PMIx_Finalize(None, none)
    return host


if __name__ == "__main__":
    print(_ask())
