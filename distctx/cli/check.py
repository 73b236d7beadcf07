"""The command `distctx check`, which runs the checks in `distctx.check` and prints the verdicts."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import tempfile
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs

from distctx.cli.tables import printable
from distctx.errors import UsageError
from distctx.supervision import script
from distctx.supervision.signals import Guardian

_NOTICE = (
    "distctx check runs {} several times, each time in an empty directory that also receives all "
    "of distctx's saves and exports. Whatever the script itself writes to an absolute path, "
    "through a link or to a tracker is written in every run, unless the script looks for the "
    "environment variable DISTCTX_CHECK=1."
)


def run(
    count: int,
    backends: Sequence[str],
    updates: int,
    links: Sequence[str],
    preload: Sequence[str],
    is_module: bool,
    words: Sequence[str],
    as_json: bool,
) -> int:
    """Run each check and print its verdict.

    Returns:
        The exit status: 1 if any check differs, 2 if no check could compare anything, or else 0.
    """
    sys.dont_write_bytecode = True  # .pyc files would go into the user's directory
    try:
        target = script.from_command_line(words, is_module, preload)
        paths = [Path(os.path.abspath(link)) for link in links]
        for path in paths:
            if not path.exists() or Path.cwd().is_relative_to(path):
                problem = "holds the working directory" if path.exists() else "does not exist"
                raise UsageError(f"--link {path} {problem}. Name an input file or folder.")
        _say(_NOTICE.format(target.target))
        if not is_module:
            target = attrs.evolve(target, target=os.path.abspath(target.target))
        with contextlib.closing(Guardian()) as guardian, tempfile.TemporaryDirectory() as folder:
            script.import_ahead(preload)
            from distctx.check.checks import Checks  # these need torch
            from distctx.check.runs import Runner

            sys.path[:] = map(os.path.abspath, sys.path)
            runner = Runner(target, paths, Path(folder), guardian, lambda t: _say(f"running: {t}"))
            checks = Checks(runner, count, updates)
            wanted = {"ranks": checks.ranks, "noise": checks.noise, "resume": checks.resume}
            wanted |= {f"backend {n}": functools.partial(checks.backend, n) for n in backends}
            verdicts = [_verdict(name, check) for name, check in wanted.items()]
    except UsageError as error:
        _say(f"UsageError: {error}")
        return 2
    print(json.dumps(verdicts, indent=2) if as_json else _as_text(verdicts))
    results = {verdict["result"] for verdict in verdicts}
    return 1 if "differs" in results else 0 if "same" in results else 2


def _verdict(name: str, check: Callable[[], Any]) -> dict[str, Any]:
    from distctx.check.runs import CannotTell

    try:
        found = check()
    except CannotTell as reason:
        return {"check": name, "result": "cannot tell", "detail": str(reason)}
    if isinstance(found, str):
        return {"check": name, "result": "same", "detail": found}
    return {"check": name, "result": "differs", **found._asdict()}


def _as_text(verdicts: Sequence[dict[str, Any]]) -> str:
    width, lines = max(len(verdict["check"]) for verdict in verdicts) + 2, []
    for verdict in verdicts:
        when = f" at update {verdict['update']}" if verdict.get("update") else ""
        text = f"{verdict['check']:{width}}{verdict['result']}{when}: {verdict['detail']}."
        indent = " " * width
        lines += textwrap.wrap(printable(text), 100, subsequent_indent=indent)
        lines += [indent + line for line in textwrap.wrap(verdict.get("causes", ""), 100 - width)]
    return "\n".join(lines)


def _say(text: str) -> None:
    print(textwrap.fill(printable(text), 100), file=sys.stderr, flush=True)
