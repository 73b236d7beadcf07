"""The `distctx` command."""

import argparse
from collections.abc import Sequence


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that `argv` names, and return its exit status."""
    parser = argparse.ArgumentParser(prog="distctx", description="Find out why a job won't start.")
    # The `deepspeed` command puts this before the script's own arguments.
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, purpose in (
        ("explain", "say which launcher this environment means, and why; opens nothing"),
        ("doctor", "run under your launcher: start the job, compare its ranks, time the network"),
    ):
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("--json", action="store_true", help="print JSON")
    arguments = parser.parse_args(argv)
    if arguments.command == "explain":
        from distctx.cli import explain

        return explain.run(arguments.json)
    from distctx.cli import doctor

    return doctor.run(arguments.json)
