import os
import socket

import attrs
import pytest

from distctx import EnvResolver, LaunchError, LaunchInfo, resolve
from distctx.rendezvous.endpoint import find_endpoint
from tests import jobs


def test_the_leader_is_read_from_a_schedulers_host_list(tmp_path):
    (tmp_path / "nodes").write_bytes(b"\xef\xbb\xbf\r\n x3001 \r\nx3002\r\n")
    pals = LaunchInfo("pals", 3, 4, job_id="1")
    assert find_endpoint(pals, {"PBS_NODEFILE": str(tmp_path / "nodes")}, 1).host == "x3001"
    lsf = LaunchInfo("lsf", 3, 4, job_id="1")
    assert find_endpoint(lsf, {"LSB_HOSTS": "batch2 h1 h1 h2 h2"}, 1).host == "h1"
    assert find_endpoint(lsf, {"LSB_HOSTS": "h1 h2 h3 h4"}, 1).host == "h1"


@pytest.mark.parametrize(
    ("launcher", "variable"), [("pals", "PBS_NODEFILE"), ("lsf", "LSB_DJOB_RANKFILE")]
)
def test_a_node_file_that_is_needed_and_unreadable_is_named(launcher, variable, tmp_path, caplog):
    info, environ = LaunchInfo(launcher, 3, 4, job_id="1"), {variable: str(tmp_path / "gone")}
    assert find_endpoint(attrs.evolve(info, master_addr="h1"), environ, 1).host == "h1"
    assert not caplog.text
    with pytest.raises(LaunchError, match="MASTER_ADDR is not set"):
        find_endpoint(info, environ, 1)
    assert f"node file {tmp_path / 'gone'}: [Errno 2] No such file" in caplog.text


def test_where_the_leader_cannot_be_found_the_error_says_what_to_export():
    with pytest.raises(LaunchError, match="mpirun -x MASTER_ADDR="):
        find_endpoint(LaunchInfo("openmpi", 1, 2, job_id="1"), {}, 1)


def test_an_aws_batch_child_with_no_address_is_told_of_awss_own_variable():
    def endpoint_of(node):
        environ = {"AWS_BATCH_JOB_NODE_INDEX": str(node), "AWS_BATCH_JOB_NUM_NODES": "2"}
        return find_endpoint(resolve(environ), environ, 1)

    assert str(endpoint_of(0)) == f"{socket.gethostname()}:29500"
    with pytest.raises(
        LaunchError, match="AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS is not set"
    ):
        endpoint_of(1)


class Grid(EnvResolver):
    name = "grid"

    def resolve(self, environ):
        return LaunchInfo("another name", int(environ["TASK"]), 2)

    def find_leader(self, info, environ, timeout):
        return attrs.evolve(info, master_addr="127.0.0.1", master_port=int(environ["MASTER_PORT"]))


def test_a_plug_in_says_how_to_find_its_leader():
    def rank(ctx):
        return ctx.all_reduce(1), ctx.launch_info.master_port == int(os.environ["MASTER_PORT"])

    assert jobs.run(rank, [{"TASK": 0}, {"TASK": 1}], resolvers=[Grid()]) == [(2, True)] * 2


def test_a_resolver_that_only_adjusts_a_built_in_one_keeps_its_way_to_the_leader():
    class Adjusting:
        name = "adjusting"

        def resolve(self, environ):
            return LaunchInfo("lsf", 1, 2, job_id="1")

    resolver, environ = Adjusting(), {"LSB_HOSTS": "h1 h2"}
    assert find_endpoint(resolver.resolve(environ), environ, 1, resolver).host == "h1"
