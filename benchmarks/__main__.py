"""Run every benchmark, or those named, and rewrite the figures in docs/benchmarks.md."""

import argparse
import importlib
import json

from benchmarks import publish

NAMES = [
    "end_to_end",
    "collectives",
    "overhead",
    "engine",
    "fsdp",
    "pretrained",
    "loading",
    "limited",
    "data",
    "saves",
    "large_index",
    "round_trips",
    "kit",
    "scale",
    "faults",
    "stragglers",
    "restarts",
    "starting",
]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(NAMES))
    names = parser.parse_args().names or NAMES
    if unknown := set(names) - set(NAMES):
        parser.error(f"no benchmark {unknown.pop()!r}")
    for name in names:
        result = importlib.import_module(f"benchmarks.{name}").run()
        print(name, json.dumps(result, indent=1), flush=True)
        publish.record(name, result)


if __name__ == "__main__":
    main()
