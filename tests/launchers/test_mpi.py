import sys

import pytest

from tests import jobs
from tests.launchers.conftest import DIGITS, SCRIPT, assert_trained, need

pytestmark = pytest.mark.launcher
HOSTS = "127.0.0.2,127.0.0.3"
OPEN_MPI = (
    *("mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", 2),
    *("--mca", "oob_tcp_if_include", "lo", "--mca", "btl", "self,tcp"),
    *("--mca", "btl_tcp_if_include", "lo"),
)
MPICH = ("mpiexec.mpich", "-iface", "lo", "-n", 2)


@pytest.mark.parametrize("launcher", [OPEN_MPI, MPICH], ids=["openmpi", "mpich"])
def test_the_example_trains(launcher, tmp_path):
    need(launcher[0])
    assert_trained(jobs.command(*launcher, *DIGITS, cwd=tmp_path), 2)


def test_open_mpi_finds_the_leader_on_two_nodes_and_mpi_still_starts(tmp_path):
    need(OPEN_MPI[0])
    agent = tmp_path / "instead-of-ssh"
    agent.write_text(
        f'#!/bin/sh\nexport TMPDIR={tmp_path}/$1\nmkdir -p $TMPDIR\nshift\nexec sh -c "$*"\n'
    )
    agent.chmod(0o755)
    nodes = ("--mca", "plm_rsh_agent", agent, "-H", HOSTS)
    output = jobs.command(*OPEN_MPI, *nodes, sys.executable, SCRIPT, "mpi", "libmpi.so.40")
    assert output.count("block 1: openmpi 2/2") == output.count("MPI says 0 0") == 2


def test_mpich_finds_the_leader_on_two_nodes_and_mpi_still_starts():
    need(MPICH[0])
    nodes = ("-launcher", "fork", "-hosts", HOSTS, "-genv", "UCX_NET_DEVICES", "lo")
    output = jobs.command(*MPICH, *nodes, sys.executable, SCRIPT, "mpi", "libmpich.so.12")
    assert output.count("block 1: pmi 2/2") == output.count("MPI says 0 0") == 2
