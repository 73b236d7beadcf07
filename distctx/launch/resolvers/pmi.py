"""MPICH, Intel MPI and MVAPICH, and anything else that sets PMI_RANK."""

from typing import ClassVar

from distctx.launch.resolver import TableResolver


class BarePmiResolver(TableResolver):
    name = "pmi"
    markers: ClassVar[tuple[str, ...]] = ("PMI_RANK", "PMI_SIZE")
    table = {
        "rank": ("PMI_RANK", "MV2_COMM_WORLD_RANK", "PMI_ID"),
        "world_size": ("PMI_SIZE", "MV2_COMM_WORLD_SIZE"),
        "local_rank": ("MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK"),
        "local_world_size": ("MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE"),
    }
    job = ("PMI_JOBID",)


class HydraResolver(BarePmiResolver):
    """The variables that only these launchers set, so they beat a scheduler around them."""

    markers = ("MPI_LOCALNRANKS", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE")
