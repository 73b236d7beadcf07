"""Who can join a job, and where it listens."""

import json
import multiprocessing
import os
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import torch.distributed as dist

from distctx import DistributedContext, ExplicitResolver, LaunchError, TorchBackend
from distctx.rendezvous import keys, protocol
from distctx.rendezvous.keys import Key
from distctx.rendezvous.store import PollingStore
from tests import hosts, jobs
from tests.rendezvous.test_protocol import ONE_A_NODE, count

NOBODY = 65534


def listening(ctx):
    links = psutil.Process().net_connections("tcp")
    return {each.laddr.ip for each in links if each.status == "LISTEN"}


def test_a_value_holds_only_under_its_name_and_key():
    plain, key = dist.HashStore(), Key(b"secret")
    ours, theirs = (PollingStore(plain, lambda _: None, each) for each in (key, key.derive("x")))
    ours.set("address", "here")
    plain.set("copied", plain.get("address"))
    plain.set("forged", "there")
    assert ours.get("address") == b"here" and ours.add("count", 2) == int(ours.get("count"))
    assert theirs.peek("address") is ours.peek("copied") is ours.peek("forged") is None
    assert ours.compare_set("address", "here", "moved") == b"moved"


def test_the_store_holds_no_secret():
    def rank(ctx):
        found = ctx._session.watchdog._rendezvous
        secrets = [found.token.encode(), found.key.secret, keys.key_for({}, True).secret]
        ctx.barrier()
        stored = Path(path).read_bytes()
        return b"distctx/meeting" in stored and not any(each in stored for each in secrets)

    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/store"
        assert (
            jobs.run(rank, 2, {"LOCAL_WORLD_SIZE": 2}, init_method=f"file://{path}") == [True] * 2
        )


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become a second user")
def test_another_user_can_neither_read_the_key_nor_take_a_ranks_place():
    def main():
        if not os.environ.get("AS_NOBODY"):
            return count()
        other_user = multiprocessing.Process(target=try_to_join)
        other_user.start()
        other_user.join()
        return other_user.exitcode

    def try_to_join():
        socket.getaddrinfo("127.0.0.1", None)  # loads a codec, from where nobody may not read
        os.setuid(NOBODY)
        with pytest.raises(PermissionError):
            Path("/tmp/distctx-0/key").read_bytes()
        with pytest.raises(LaunchError, match="has another key than this rank"):
            count()
        shutil.rmtree(f"/tmp/distctx-{NOBODY}")
        check_in_regardless()

    def check_in_regardless():
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        current = json.loads(store.get("distctx/meeting")[:-32])
        room = protocol._Namespace(dist.PrefixStore(f"distctx/{current['token']}", store), Key(b""))
        place = {"rank": 1, "world_size": 2, "host": "h", "pid": 1, "port": 1, "nonce": ""}
        room.write(f"ticket/{room.add('tickets', 1)}", {**place, "ip": "::1", "store_ip": "::1"})

    with jobs.Job(main, [{"RANK": 0, "WORLD_SIZE": 2}]) as job:
        job.add({"RANK": 1, "WORLD_SIZE": 2, "AS_NOBODY": 1})
        intruder = job.finish(but=[0])[1]
        assert intruder.value == 0, intruder.output
        job.add({"RANK": 1, "WORLD_SIZE": 2})
        assert jobs.values(job.finish()) == [2, 0, 2]


def test_across_hosts_the_secret_decides_and_only_the_jobs_network_is_listened_to(two_hosts):
    def main():
        hosts.move_to(two_hosts[min(int(os.environ["RANK"]), 1)])
        return jobs.in_block(listening)()

    env = {**ONE_A_NODE, "WORLD_SIZE": 2, "MASTER_ADDR": hosts.ADDRESSES[0]}
    with jobs.Job(main, [{"RANK": 0, "DISTCTX_SECRET": "right"}, {"RANK": 1}], env) as job:
        assert "DISTCTX_SECRET to the same" in str(job.finish(but=[0])[1].error)
        job.add({"RANK": 1, "DISTCTX_SECRET": ' "right"\r'})
        leader, _, follower = job.finish()
    assert [leader.value, follower.value] == [{address} for address in hosts.ADDRESSES]


@pytest.mark.parametrize(
    ("place", "is_shared"),
    [("a port", True), ("a port", False), ("a job's id", False), ("a file", False)],
)
def test_hosts_with_no_secret_need_a_shared_home(two_hosts, place, is_shared, tmp_path):
    def main():
        hosts.move_to(two_hosts[rank := int(os.environ["RANK"])])
        os.environ["HOME"] = str(tmp_path / str(0 if is_shared else rank))
        where = {"job_id": "7"} if place == "a job's id" else {"master_port": 29500}
        init_method = f"file://{tmp_path}/store" if place == "a file" else None
        resolver = ExplicitResolver(
            rank, 2, init_method=init_method, master_addr=hosts.ADDRESSES[0], num_nodes=2, **where
        )
        with DistributedContext(resolver, TorchBackend()) as ctx:
            return ctx.all_reduce(1)

    outcomes = jobs.outcomes_of(main, 2, {"MASTER_PORT": "", "MASTER_ADDR": ""})
    if is_shared:
        assert jobs.values(outcomes) == [2, 2]
        assert (tmp_path / "0/.cache/distctx/key").stat().st_mode & 0o777 == 0o600
    for outcome in [] if is_shared else outcomes:
        assert isinstance(outcome.error, LaunchError) and "Set DISTCTX_SECRET" in str(outcome.error)


def test_under_torchrun_on_one_machine_only_loopback_is_listened_to(two_hosts, tmp_path):
    (tmp_path / "train.py").write_text(
        "import distctx\nfrom tests.rendezvous.test_keys import listening\n"
        "with distctx.DistributedContext.auto() as ctx:\n    print('on', listening(ctx))\n"
    )
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2")
    public = (f"--master-addr={hosts.ADDRESSES[0]}", "--master-port=29500", tmp_path / "train.py")
    words = ("ip", "netns", "exec", two_hosts[0], *torchrun, *public)
    assert jobs.command(*words, env={"PYTHONPATH": jobs.ROOT}).count("{'127.0.0.1'}") == 2
