"""What a rank shows on its terminal: unbroken lines, warnings and progress bars."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

logger = logging.getLogger("distctx")

#: Work that is over sooner than this, in seconds, shows no progress bar.
_DELAY = 2.0
_REDRAW = 0.5
_bars: list[Any] = []


def write_whole_lines() -> contextlib.ExitStack:
    """Make stdout and stderr write each line promptly and in one piece. Close the result to undo.

    With full buffering, a rank that is killed loses its last 8 KiB of output. With no buffering, as
    under torchrun or PYTHONUNBUFFERED, `print` writes each word and the newline separately, so the
    output of another rank or stream can land in between.
    """
    undo = contextlib.ExitStack()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            undo.callback(_set_buffering, stream, stream.line_buffering, stream.write_through)
            _set_buffering(stream, line_buffering=True, write_through=False)
    return undo


def _set_buffering(stream: io.TextIOWrapper, line_buffering: bool, write_through: bool) -> None:
    with contextlib.suppress(OSError, ValueError):  # the stream is broken or closed
        stream.reconfigure(line_buffering=line_buffering, write_through=write_through)


def write_to_stderr(text: str) -> None:
    """Write `text` in one piece, after any pending output. A broken stderr is not an error."""
    clear_line()
    flush_output()
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stderr.write(text)
        sys.stderr.flush()


def flush_output() -> None:
    """Flush stdout and stderr, and ignore either if it is broken, closed or missing."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def is_terminal() -> bool:
    """Return whether stderr is a terminal."""
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is closed, or was never open
        return False


def clear_line(*_: object) -> bool:
    """Erase the terminal's current line, so that a warning is not written into a progress bar.

    The bar may belong to another rank, so we cannot ask tqdm to clear it. It soon redraws itself.
    This always returns True, so that it can be used in a logging filter.
    """
    if is_terminal():
        with contextlib.suppress(OSError):
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    return True


logger.addFilter(lambda record: record.levelno < logging.WARNING or clear_line())


@contextlib.contextmanager
def progress(
    what: str, total: int | None = None, is_shown: bool = True
) -> Iterator[Callable[[int], object]]:
    """Show a progress bar on a terminal if the `with` block is slow.

    This yields a function that advances the bar by a number of bytes. A thread redraws the bar, so
    that its elapsed time also moves during one long call.
    """
    if not (is_shown and is_terminal()):
        yield lambda size: None
        return
    from tqdm import tqdm

    options: dict[str, Any] = {"unit": "B", "unit_scale": True, "miniters": 0, "leave": False}
    done = threading.Event()
    with tqdm(desc=what, total=total, delay=_DELAY, **options) as bar:

        def redraw() -> None:
            while not done.wait(_REDRAW):
                bar.bar_format = None if bar.n or total else "{desc}: {elapsed}"
                bar.update(0)

        thread = threading.Thread(target=redraw, name="distctx-progress", daemon=True)
        thread.start()
        _bars.append(bar)
        try:
            yield bar.update
        finally:
            _bars.remove(bar)
            done.set()
            thread.join()


def note_transfer(size: int) -> None:
    """Add checkpoint bytes that were read or written to every progress bar that has no total."""
    for bar in _bars:
        bar.n += 0 if bar.total else size
