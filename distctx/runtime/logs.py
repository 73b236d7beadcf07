"""Sending a rank's output to a file of its own.

The descriptors are redirected, and not `sys.stdout`, so that what NCCL or a crash writes is in the
file too. The leader's output is copied by `tee`. A thread of ours could not empty the pipe while
native code holds the GIL, and would lose the last words of a process that crashes.
"""

from __future__ import annotations

import contextlib
import io
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from distctx.errors import LaunchError
from distctx.health.rank.state import RankState

_STDOUT, _STDERR = 1, 2
# A scheduler signals every process of the job, but `tee` must last for as long as the rank writes.
_TEE = 'trap "" HUP INT PIPE TERM USR1 USR2; exec tee -a "$0"'
_WAIT_FOR_TEE = 0.5


@contextlib.contextmanager
def redirected(directory: str | os.PathLike[str], state: RankState) -> Iterator[None]:
    """Append the rank's output to `rank-<n>.log`, and at the end the job's failure, if any."""
    path = Path(directory).expanduser().absolute() / f"rank-{state.rank}.log"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise LaunchError(
            f"rank {state.rank} cannot write {path}: {error.strerror}. Choose another log_dir."
        ) from None
    with file:
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        file.write(f"--- {now}: rank {state.rank} on {state.host}, pid {os.getpid()}\n")
        try:
            with contextlib.ExitStack() as stack:
                _flush()
                for descriptor in (_STDOUT, _STDERR):
                    target = file.fileno()
                    if state.rank == 0:
                        target = stack.enter_context(_tee(path, descriptor))
                    stack.enter_context(_pointing(descriptor, target))
                stack.callback(_flush)
                for stream in (sys.stdout, sys.stderr):
                    stack.enter_context(_line_by_line(stream))
                yield
        finally:
            if failure := state.failure.error:
                with contextlib.suppress(OSError):
                    file.write(f"{type(failure).__name__}: {failure}\n")


@contextlib.contextmanager
def _pointing(descriptor: int, target: int) -> Iterator[None]:
    before = os.dup(descriptor)
    os.dup2(target, descriptor)
    try:
        yield
    finally:
        os.dup2(before, descriptor)
        os.close(before)


@contextlib.contextmanager
def _tee(path: Path, descriptor: int) -> Iterator[int]:
    """Yields a descriptor that leads both to `path` and to where `descriptor` leads now."""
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


@contextlib.contextmanager
def _line_by_line(stream: TextIO) -> Iterator[None]:
    """Make `stream` write each line at once, and in one piece.

    Buffered, a rank that is killed takes its last 8 KiB of prints with it. Unbuffered, as under
    torchrun, `print` writes the newline apart from the text, and the other stream's `tee` can get
    between the two.
    """
    if not isinstance(stream, io.TextIOWrapper):
        yield
        return
    line_buffering, write_through = stream.line_buffering, stream.write_through
    stream.reconfigure(line_buffering=True, write_through=False)
    try:
        yield
    finally:
        with contextlib.suppress(OSError, ValueError):
            stream.reconfigure(line_buffering=line_buffering, write_through=write_through)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
