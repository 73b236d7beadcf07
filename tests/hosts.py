"""Two hosts on one wire, as network namespaces that are made here and removed again."""

import contextlib
import ctypes
import os
import subprocess

CLONE_NEWNET = 0x40000000
ADDRESSES = ("198.18.0.1", "198.18.0.2")


class Unavailable(Exception):
    pass


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, timeout=60)


@contextlib.contextmanager
def two_hosts():
    names = [f"distctx{os.getpid()}{side}" for side in "ab"]
    with contextlib.ExitStack() as stack:
        for name in names:
            try:
                ip("netns", "add", name)
            except (OSError, subprocess.CalledProcessError) as error:
                raise Unavailable(f"cannot make network namespaces: {error}") from error
            stack.callback(ip, "netns", "delete", name)
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "addr", "add", f"{address}/24", "dev", "wire")
            for link in ("lo", "wire"):
                ip("-n", name, "link", "set", link, "up")
        yield names


def move_to(host):
    with open(f"/run/netns/{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0


def unplug(host):
    ip("-n", host, "link", "set", "wire", "down")
