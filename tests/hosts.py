"""Two hosts on one wire, as network namespaces that are made here and removed again."""

import contextlib
import ctypes
import os
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parent.parent / ".ci" / "two-hosts"
CLONE_NEWNET = 0x40000000
ADDRESSES = ("198.18.0.1", "198.18.0.2")


class Unavailable(Exception):
    pass


def run(*words):
    subprocess.run(words, check=True, capture_output=True, timeout=60)


@contextlib.contextmanager
def two_hosts():
    hosts = f"distctx{os.getpid()}"
    try:
        try:
            run("bash", SCRIPT, "add", hosts)
        except subprocess.CalledProcessError as error:
            raise Unavailable(f"cannot make network namespaces: {error.stderr}") from error
        yield [f"{hosts}-1", f"{hosts}-2"]
    finally:
        run("bash", SCRIPT, "delete", hosts)


def move_to(host):
    with open(f"/run/netns/{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0


def unplug(host):
    run("ip", "-n", host, "link", "set", "wire", "down")
