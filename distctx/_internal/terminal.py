"""What a rank shows on its terminal: whole lines, warnings, and progress bars."""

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
    """Make `stream` write each line at once, and in one piece.

    Buffered, a rank that is killed takes its last 8 KiB of prints with it. Unbuffered, as under
    torchrun or PYTHONUNBUFFERED, `print` writes each word and the newline apart, and another rank
    or stream can get in between.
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
    """Flush stdout and stderr, passing over one that is broken, closed or was never open."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


def is_terminal() -> bool:
    """Whether stderr is one."""
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # it is closed, or was never open
        return False


def clear_line(*_: object) -> bool:
    """Erase the progress bar that a warning is about to be written into. It soon redraws itself.

    The bar may be another rank's, so asking its library to step aside would not do. The result is
    true, so that this also serves as a filter that lets every log record through.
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
    """Show a bar on a terminal if the body takes a while, and yield what moves it by some bytes.

    A thread redraws it, so that its clock runs during one long call too.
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
    """Count bytes of a checkpoint that were read or written, on any bar that has no total."""
    for bar in _bars:
        bar.n += 0 if bar.total else size
