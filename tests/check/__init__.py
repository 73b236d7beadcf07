"""Running `distctx check` from a process that has torch loaded already."""

import contextlib
import io
import json
import os

from distctx import cli
from tests import jobs


def check(folder, code, *options, arguments=(), env=None, server=None):
    """The exit status, and each check's verdict by its name, for `code` as train.py in `folder`."""
    if code is not None:
        (folder / "train.py").write_text(code)
    words = ["check", "--json", *options, *(["train.py"] if code else []), *map(str, arguments)]

    def main():
        os.chdir(folder)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = cli.main(words)
        return status, {each["check"]: each for each in json.loads(output.getvalue())}

    env = {"MASTER_ADDR": "", "MASTER_PORT": "", "HF_HUB_OFFLINE": 1, **(env or {})}
    return jobs.values(
        jobs.outcomes_of(main, [{}], env, deadline=3 * jobs.DEADLINE, server=server)
    )[0]


def results(verdicts):
    return {name: verdict["result"] for name, verdict in verdicts.items()}
