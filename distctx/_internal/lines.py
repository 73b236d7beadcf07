"""Writing a rank's output line by line."""

from __future__ import annotations

import contextlib
import io
import sys


def write_whole_lines(stream: io.TextIOWrapper) -> None:
    """Make `stream` write each line at once, and in one piece.

    Buffered, a rank that is killed takes its last 8 KiB of prints with it. Unbuffered, as under
    torchrun or PYTHONUNBUFFERED, `print` writes each word and the newline apart, and another rank
    or stream can get in between.
    """
    stream.reconfigure(line_buffering=True, write_through=False)


def flush_output() -> None:
    """Flush stdout and stderr, passing over one that is broken, closed or was never open."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
