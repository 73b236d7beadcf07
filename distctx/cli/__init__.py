"""The `distctx` command. Each command imports what it needs, since some must not load torch."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from distctx.cli.tables import printable
from distctx.errors import DistctxError


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit status."""
    arguments = vars(_parser().parse_args(argv))
    module, function = arguments.pop("handler").split(".")
    del arguments["command"], arguments["local_rank"]
    try:
        return int(getattr(import_module(f"distctx.cli.{module}"), function)(**arguments))
    except DistctxError as error:
        lines = f"{type(error).__name__}: {error}".split("\n")
        print("\n".join(map(printable, lines)), file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="distctx", description="Look into jobs and checkpoints.")
    # The `deepspeed` command puts this before the script's own arguments.
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, handler: str, purpose: str, json: bool = True) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(handler=handler)
        if json:
            command.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
        return command

    add("explain", "explain.run", "say which launcher this environment means, and why")
    add(
        "doctor",
        "doctor.run",
        "under your launcher: start the job, compare ranks, time the network",
    )

    command = add("status", "status.run", "show what the ranks of your running jobs are doing")
    command.add_argument("pid", nargs="?", type=int, metavar="PID", help="any one rank of the job")
    command.add_argument("--stacks", action="store_true", help="add each row's Python stack")

    command = add(
        "checkpoints", "checkpoints.show", "list checkpoints, and check that each is whole"
    )
    command.add_argument("location", metavar="DIR", help="a directory or a URL")
    command.add_argument("--remove-run", metavar="ID", help="delete this run, pins and all")

    command = add("export", "export.run", "write one model's whole weights", json=False)
    command.add_argument("location", metavar="DIR", help="a directory or a URL")
    command.add_argument("out", metavar="OUT", help="a folder, or a .safetensors or .pt file")
    command.add_argument("--dtype", choices=("fp32", "bf16", "fp16"), help="cast floats to this")
    command.add_argument(
        "--max-shard-size", dest="size", default="5GB", help="of a folder's files; 5GB by default"
    )
    command.add_argument("--name", help="the model's name in the state, if there are several")
    command.add_argument("--step", help="a step or a pin's name; the default is the last commit")
    return parser
