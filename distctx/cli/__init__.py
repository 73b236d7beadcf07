"""The `distctx` command. Each subcommand is imported on demand, as some must not load torch."""

import argparse
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NoReturn

from distctx import __version__
from distctx.cli.tables import printable
from distctx.errors import DistctxError


class _Parser(argparse.ArgumentParser):
    """A parser that reports a bad argument in one line, without the usage text."""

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
            raise argparse.ArgumentTypeError(f"{text!r} is not an integer of {least} or more")
        return int(text)

    return convert


def _add_script(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--preload",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this module once before the ranks are forked, so that they start and "
        "restart faster. It must not initialize CUDA. Can be repeated",
    )
    command.add_argument(
        "-m", dest="is_module", action="store_true", help="run SCRIPT as a module, like python -m"
    )
    command.add_argument(
        "words",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT [ARGS...]",
        help="your training script, followed by its own arguments",
    )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="distctx",
        description="Start and inspect distributed PyTorch jobs, and work with their checkpoints.",
    )
    parser.add_argument("--version", action="version", version=f"distctx {__version__}")
    # The `deepspeed` command puts this before the script's own arguments.
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, handler: str, purpose: str, json: bool = True) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(handler=handler)
        if json:
            command.add_argument(
                "--json", dest="as_json", action="store_true", help="print the result as JSON"
            )
        return command

    command = add(
        "run",
        "run.run",
        "run a script on several ranks, from a shell or under a launcher such as srun",
        json=False,
    )
    command.add_argument(
        "-n",
        dest="count",
        type=_at_least(1),
        metavar="N",
        help="the number of ranks to start. Under a launcher, each of its tasks starts this many "
        "(default: one per GPU from a shell, and one per task under a launcher)",
    )
    command.add_argument(
        "--max-restarts",
        type=_at_least(0),
        default=0,
        metavar="K",
        help="restart all ranks up to K times when one dies, freezes or raises a transient error "
        "such as ConnectionError. The script should restore its last checkpoint (default: 0)",
    )
    _add_script(command)

    command = add(
        "check",
        "check.run",
        "test that a script trains the same on several ranks as on one, and resumes correctly",
    )
    command.add_argument(
        "-n",
        dest="count",
        type=_at_least(1),
        default=2,
        metavar="N",
        help="the number of ranks to compare with a single one (default: 2)",
    )
    command.add_argument(
        "--backend",
        dest="backends",
        action="append",
        default=[],
        choices=("fsdp", "deepspeed"),
        help="also compare this backend with DDP. Can be repeated",
    )
    command.add_argument(
        "--updates",
        type=_at_least(1),
        default=10,
        help="the number of optimizer updates to compare (default: 10)",
    )
    command.add_argument(
        "--link",
        dest="links",
        action="append",
        default=[],
        metavar="PATH",
        help="a file or folder that the script reads by a relative path. Each run starts in an "
        "empty directory, and this is linked into it. Can be repeated",
    )
    _add_script(command)

    add(
        "explain", "explain.run", "show which launcher distctx detects in this environment, and why"
    )
    command = add(
        "doctor",
        "doctor.run",
        "start a test job, compare its ranks' versions, and measure the network",
    )
    command.add_argument(
        "-n",
        dest="count",
        type=_at_least(1),
        metavar="N",
        help="start N ranks, as `distctx run -n N` does. Leave this out if a launcher starts them",
    )

    command = add("status", "status.run", "show what the ranks of your running jobs are doing")
    command.add_argument(
        "pid",
        nargs="?",
        type=int,
        metavar="PID",
        help="show only the job that has a rank with this process id",
    )
    command.add_argument(
        "--stacks", action="store_true", help="also print the Python stack for each row"
    )

    command = add(
        "checkpoints",
        "checkpoints.show",
        "list the checkpoints in a directory, and verify that each is intact",
    )
    command.add_argument("location", metavar="DIR", help="the checkpoint directory, or its URL")
    command.add_argument(
        "--remove-run",
        metavar="ID",
        help="delete all checkpoints of this run, including the pinned ones",
    )

    command = add(
        "export",
        "export.run",
        "write one model's full weights from a checkpoint to a file or a folder",
        json=False,
    )
    command.add_argument("location", metavar="DIR", help="the checkpoint directory, or its URL")
    command.add_argument(
        "out", metavar="OUT", help="where to write: a folder, or a .safetensors or .pt file"
    )
    command.add_argument(
        "--dtype",
        choices=("fp32", "bf16", "fp16"),
        help="cast floating-point weights to this dtype",
    )
    command.add_argument(
        "--max-shard-size",
        dest="size",
        default="5GB",
        help="the size at which a folder's weights are split into files (default: 5GB)",
    )
    command.add_argument(
        "--name", help="the model's name in the checkpoint's state, if that has several models"
    )
    command.add_argument(
        "--step",
        help="the checkpoint's step, or the name it is pinned under (default: the last one saved)",
    )
    return parser
