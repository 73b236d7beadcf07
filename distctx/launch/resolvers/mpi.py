"""Resolvers for the launchers of MPI: Open MPI, the MPICH family, and Cray's PALS."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar

import attrs

from distctx.launch import pmi
from distctx.launch.info import LaunchInfo
from distctx.launch.resolver import EnvReader, TableResolver, hosts_in_file, require_leader

# Open MPI's mpirun. OMPI_COMM_WORLD_NODE_RANK counts within a node, so it is not used.


class OpenMpiResolver(TableResolver):
    """The processes of one mpirun."""

    name = "openmpi"
    markers = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    table = {
        "rank": "OMPI_COMM_WORLD_RANK",
        "world_size": "OMPI_COMM_WORLD_SIZE",
        "local_rank": "OMPI_COMM_WORLD_LOCAL_RANK",
        "local_world_size": "OMPI_COMM_WORLD_LOCAL_SIZE",
    }
    job = ("PMIX_NAMESPACE",)

    def refine(self, env: EnvReader) -> None:
        """Take the number of nodes, where it can be trusted."""
        # This counts the allocation's nodes, some of which may run no rank.
        nodes = env.number("OMPI_MCA_orte_num_nodes")
        if nodes and nodes <= env.values.get("world_size", 0):
            env.put("num_nodes", nodes, "OMPI_MCA_orte_num_nodes")

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """Ask mpirun's PMIx server for rank 0's host."""
        host = info.master_addr or pmi.leaders_host_from_pmix(environ)
        return require_leader(
            attrs.evolve(info, master_addr=host),
            "mpirun -x MASTER_ADDR=<host> -x MASTER_PORT=<port> ...",
        )


# MPICH, Intel MPI and MVAPICH, and anything else that sets PMI_RANK.


class BarePmiResolver(TableResolver):
    """Any launcher that speaks PMI. It is tried after those that set PMI's variables too."""

    name = "pmi"
    markers: ClassVar[tuple[str, ...]] = ("PMI_RANK", "PMI_SIZE")
    table = {
        "rank": ("PMI_RANK", "MV2_COMM_WORLD_RANK", "PMI_ID"),
        "world_size": ("PMI_SIZE", "MV2_COMM_WORLD_SIZE"),
        "local_rank": ("MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK"),
        "local_world_size": ("MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE"),
    }
    job = ("PMI_JOBID",)

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """Have rank 0 publish its host through the launcher's PMI socket."""
        return require_leader(
            pmi.find_leader(info, environ, timeout),
            "mpiexec -genv MASTER_ADDR <host> -genv MASTER_PORT <port> ...",
        )


class HydraResolver(BarePmiResolver):
    """The MPICH family, recognised by its own variables so that it wins over an outer scheduler."""

    markers = ("MPI_LOCALNRANKS", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE")


# HPE Cray's PALS mpiexec, usually under PBS.


class PalsResolver(TableResolver):
    """The processes of one PALS application."""

    name = "pals"
    markers = ("PALS_RANKID",)
    table = {
        "rank": "PALS_RANKID",
        "world_size": "PMI_SIZE",
        "local_rank": "PALS_LOCAL_RANKID",
        "local_world_size": "PALS_LOCAL_SIZE",
        "node_rank": "PALS_NODEID",
    }
    job = ("PBS_JOBID", "PALS_APID")

    def find_leader(
        self, info: LaunchInfo, environ: Mapping[str, str], timeout: float
    ) -> LaunchInfo:
        """Rank 0 runs on the first host of PBS's node file."""
        if info.master_addr:
            return info
        first = next(iter(hosts_in_file(environ.get("PBS_NODEFILE"))), None)
        return attrs.evolve(info, master_addr=first)
