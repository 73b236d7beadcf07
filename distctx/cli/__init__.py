"""The `distctx` command. Each command imports what it needs, since some must not load torch."""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NoReturn

from distctx import __version__
from distctx.cli.tables import printable
from distctx.errors import DistctxError


class _Parser(argparse.ArgumentParser):
    """Gives a bad argument one line, without the usage."""

    def error(self, message: str) -> NoReturn:
        """Print the line, and exit."""
        self.exit(2, f"{self.prog}: {printable(message)}. See {self.prog} --help.\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit status."""
    arguments = vars(_parser().parse_args(argv))
    handler = arguments.pop("handler")
    del arguments["command"], arguments["local_rank"]
    if handler == "doctor.run" and (count := arguments.pop("count")):
        words = ["distctx", "doctor", *["--json"] * arguments["as_json"]]
        return main(["run", "-n", str(count), "-m", *words])
    module, function = handler.split(".")
    try:
        return int(getattr(import_module(f"distctx.cli.{module}"), function)(**arguments))
    except DistctxError as error:
        lines = f"{type(error).__name__}: {error}".split("\n")
        print("\n".join(map(printable, lines)), file=sys.stderr)
        return 1


def _at_least(least: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least}")
        return int(text)

    return convert


def _add_script(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--preload",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this once, ahead of all ranks and restarts",
    )
    command.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT is a module")
    command.add_argument("words", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS...]")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="distctx", description="Start jobs, and look into them and their checkpoints."
    )
    parser.add_argument("--version", action="version", version=f"distctx {__version__}")
    # The `deepspeed` command puts this before the script's own arguments.
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, handler: str, purpose: str, json: bool = True) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(handler=handler)
        if json:
            command.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
        return command

    command = add("run", "run.run", "start a script's ranks, here or under a launcher", json=False)
    command.add_argument(
        "-n",
        dest="count",
        type=_at_least(1),
        metavar="N",
        help="ranks for each task; by default one for each GPU in a shell, or one under a launcher",
    )
    command.add_argument(
        "--max-restarts",
        type=_at_least(0),
        default=0,
        metavar="K",
        help="how often all ranks may start again after a death or a transient error",
    )
    _add_script(command)

    command = add("check", "check.run", "test whether a script trains the same on several ranks")
    command.add_argument(
        "-n", dest="count", type=_at_least(1), default=2, metavar="N", help="ranks; 2 by default"
    )
    command.add_argument(
        "--backend",
        dest="backends",
        action="append",
        default=[],
        choices=("fsdp", "deepspeed"),
        help="also compare this backend with DDP",
    )
    command.add_argument(
        "--updates", type=_at_least(1), default=10, help="how many to compare; 10 by default"
    )
    command.add_argument(
        "--link",
        dest="links",
        action="append",
        default=[],
        metavar="PATH",
        help="an input that the script opens by a relative path",
    )
    _add_script(command)

    add("explain", "explain.run", "say which launcher this environment means, and why")
    command = add("doctor", "doctor.run", "start a job, compare its ranks, and time the network")
    command.add_argument(
        "-n", dest="count", type=_at_least(1), metavar="N", help="start ranks, as `run` does"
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
