"""Redirecting each rank's output to its own log file, for `log_dir`.

The file descriptors are redirected, and not just `sys.stdout`, so that the file also gets the
output of NCCL and of a crash. They lead to a `tee` process, which on the leader also copies the
output to its original destination. `tee` keeps reading when the disk is full, so `print` never
fails. A Python thread could not do this job: it cannot empty the pipe while native code holds the
GIL, and it would lose the last output of a process that crashes.
"""

from __future__ import annotations

import contextlib
import errno
import os
import subprocess
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from distctx._internal.terminal import flush_output, write_whole_lines
from distctx.errors import LaunchError
from distctx.health.rank.state import RankState

_STDOUT, _STDERR = 1, 2
# A scheduler signals every process of the job, but `tee` must last for as long as the rank writes.
_TEE = 'trap "" HUP INT PIPE TERM USR1 USR2 XFSZ; exec tee -a "$0"'
_WAIT_FOR_TEE = 0.5
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def redirected(directory: str | os.PathLike[str], state: RankState) -> Iterator[None]:
    """Append this rank's output to `rank-<n>.log`, followed by the job's failure if it fails."""
    path = Path(directory).expanduser().absolute() / f"rank-{state.rank}.log"
    now = time.strftime("%Y-%m-%d %H:%M:%S")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _append(path, f"--- {now}: rank {state.rank} on {state.host}, pid {os.getpid()}")
    except OSError as error:
        if error.errno not in _FULL:  # `tee` reports a full disk by itself
            raise LaunchError(
                f"rank {state.rank} cannot write {path}: {error.strerror}. Choose another log_dir."
            ) from None
    try:
        with contextlib.ExitStack() as stack:
            flush_output()
            if state.rank == 0:
                targets = [stack.enter_context(_tee(path, each)) for each in (_STDOUT, _STDERR)]
            else:
                targets = [stack.enter_context(_tee(path, subprocess.DEVNULL))] * 2
            for descriptor, target in zip((_STDOUT, _STDERR), targets, strict=True):
                original = os.dup(descriptor)
                stack.callback(os.close, original)
                stack.callback(os.dup2, original, descriptor)
                os.dup2(target, descriptor)
            stack.callback(flush_output)
            stack.enter_context(write_whole_lines())
            yield
    finally:
        if failure := state.failure.error:
            with contextlib.suppress(OSError):
                _append(path, state.failure.trace or f"{type(failure).__name__}: {failure}")


def _append(path: Path, line: str) -> None:
    with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(f"{line}\n")


@contextlib.contextmanager
def _tee(path: Path, descriptor: int) -> Iterator[int]:
    """Yield a descriptor that writes both to `path` and to the current target of `descriptor`."""
    process = subprocess.Popen(
        ["/bin/sh", "-c", _TEE, path],
        stdin=subprocess.PIPE,
        stdout=descriptor,
        env={"PATH": f"{os.environ.get('PATH', '')}:{os.defpath}"},
    )
    assert process.stdin
    try:
        yield process.stdin.fileno()
    finally:
        process.stdin.close()
        try:
            process.wait(_WAIT_FOR_TEE)
        except subprocess.TimeoutExpired:  # a loader's workers still have the pipe
            threading.Thread(target=process.wait, name="distctx-tee", daemon=True).start()
