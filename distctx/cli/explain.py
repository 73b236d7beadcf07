"""`distctx explain`: which launcher matched, from which variables, and why not the others."""

import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from distctx.errors import DistctxError
from distctx.launch.chain import forced_name, in_order, resolve, resolve_with
from distctx.launch.resolver import EnvResolver
from distctx.launch.resolvers.general import unused_allocation


class _RecordingEnviron(Mapping[str, str]):
    """An environment that records which variables a resolver reads, so that plug-ins work too."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.asked: dict[str, str] = {}

    def __getitem__(self, name: str) -> str:
        self.asked[name] = self._environ.get(name, "")
        return self._environ[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._environ)

    def __len__(self) -> int:
        return len(self._environ)


def explain(environ: Mapping[str, str]) -> dict[str, Any]:
    """Return the report for `environ` that `--json` prints."""
    report: dict[str, Any] = {"launch": None, "error": None, "hint": None, "resolvers": []}
    try:
        forced, winner = forced_name(environ), None
        for resolver in in_order():
            row = _try(resolver, environ)
            if forced and forced != resolver.name.lower():
                row.update(verdict="no", reason=f"DISTCTX_LAUNCHER={forced}")
            elif row["verdict"] != "no" and winner:
                row.update(verdict="no", reason=f"{winner} comes first")
            elif row["verdict"] != "no":
                winner = resolver.name
            report["resolvers"].append(row)
        report["launch"] = attrs.asdict(resolve(environ))
        report["hint"] = unused_allocation(environ) if winner == "single" else None
    except DistctxError as error:
        report["error"] = str(error)
    return report


def _try(resolver: EnvResolver, environ: Mapping[str, str]) -> dict[str, Any]:
    watched = _RecordingEnviron(environ)
    try:
        verdict = "matched" if resolve_with(resolver, watched) else "no"
    except DistctxError:
        verdict = "broken"
    found = {name: value for name, value in watched.asked.items() if value.strip()}
    unset = [name for name in watched.asked if name not in found]
    reason = ""
    if verdict == "no":
        given = ", ".join(f"{name}={value[:40]}" for name, value in found.items())
        reason = f"ruled out by {given}" if given else f"not set: {', '.join(unset)}"
    return {"name": resolver.name, "verdict": verdict, "reason": reason, "variables": found}


def run(as_json: bool) -> int:
    """Print the report, and return the exit status."""
    report = explain(os.environ)
    print(json.dumps(report, indent=2) if as_json else _text(report))
    return 1 if report["error"] else 0


def _text(report: Mapping[str, Any]) -> str:
    lines = [f"error: {report['error']}"] if report["error"] else []
    for field, value in (report["launch"] or {}).items():
        if value is not None:
            lines.append(f"{field:17} {value}")
    if report["hint"]:
        lines.append(f"hint: {report['hint']}")
    lines.append("")
    for row in report["resolvers"]:
        lines.append(f"{row['name']:10} {row['verdict']:8} {row['reason']}".rstrip())
        if row["verdict"] != "no":
            lines += [f"    {name}={value!r}" for name, value in row["variables"].items()]
    return "\n".join(lines)
