"""Running a job whose ranks share one card: the machine's first GPU, or the pretend one."""

import contextlib
import functools
import os

import pytest
import torch
import torch.distributed as dist

from distctx import DistributedContext
from tests import jobs
from tests.gpu import pretend

_spare_groups, _hanging = [], []
_pretend_server = jobs.Server("tests.gpu.preloaded")


class Card:
    """A device to run jobs on. Its static methods are for the ranks of those jobs."""

    name = ""
    #: The backend to give `torch.compile`.
    compiler = ""

    def outcomes(self, main, size=2):
        """`main()` in a process for each rank, which sees the card."""
        raise NotImplementedError

    def each(self, main, size=2):
        """What `main()` returns on each rank. It opens its own blocks, with `open`."""
        return jobs.values(self.outcomes(main, size))

    def open(self, backend):
        return DistributedContext.auto(device=f"{self.name}:0", backend=backend)

    def block(self, fn, size=2, **options):
        return self.outcomes(jobs.in_block(fn, device=f"{self.name}:0", **options), size)

    def run(self, fn, size=2, **options):
        return jobs.values(self.block(fn, size, **options))


class Pretend(Card):
    """A race between streams that changes bytes fails its jobs."""

    name, transport, compiler = pretend.NAME, pretend.TRANSPORT, "aot_eager"

    def __init__(self, group_class):
        self.group_class = group_class

    def outcomes(self, main, size=2, **hardware):
        def with_a_card():
            pretend.install(**hardware, group_class=self.group_class)
            result = main()
            races = [race for race in pretend.allocator.races if race.changes_bytes]
            assert not races, "\n".join(map(str, races))
            return result

        return jobs.outcomes_of(with_a_card, size, server=_pretend_server)

    @staticmethod
    @contextlib.contextmanager
    def never_waiting():
        pretend.queue.waits.clear()
        yield
        assert not pretend.queue.waits, pretend.queue.waits

    @staticmethod
    def limit_memory(size):
        pretend.allocator.capacity = size

    @staticmethod
    def hang():
        pretend.queue.hang_at_next_collective()

    @staticmethod
    def prepare_to_hang():
        pass


class Real(Card):
    name, transport, compiler = "cuda", "nccl", "inductor"

    def outcomes(self, main, size=2):
        # NCCL lets ranks share a card if it takes them for different hosts.
        ranks = [{"RANK": r, "WORLD_SIZE": size, "NCCL_HOSTID": f"host{r}"} for r in range(size)]
        env = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
        return jobs.outcomes_of(main, ranks, {**env, "CUDA_VISIBLE_DEVICES": first_gpu()})

    @staticmethod
    @contextlib.contextmanager
    def never_waiting():
        torch.cuda.set_sync_debug_mode("error")
        yield
        torch.cuda.set_sync_debug_mode("default")

    @staticmethod
    def limit_memory(size):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])

    @staticmethod
    def hang():
        """Queue a collective that no other rank joins, so that nothing but an abort ends it."""
        _hanging.append(torch.ones(1, device="cuda"))
        dist.all_reduce(_hanging[-1], group=_spare_groups[dist.get_rank() % 2])

    @staticmethod
    def prepare_to_hang():
        """Connect a group for each of two ranks to hang in. Collective."""
        for _ in range(2):
            _spare_groups.append(dist.new_group())
            dist.all_reduce(torch.ones(1, device="cuda"), group=_spare_groups[-1])
        torch.cuda.synchronize()


def first_gpu():
    """The tests' own process hides the GPUs, and notes which there were."""
    return os.environ["DISTCTX_TEST_VISIBLE_DEVICES"].split(",")[0]


@functools.cache
def has_a_gpu():
    visible = {"CUDA_VISIBLE_DEVICES": first_gpu()}
    return torch.backends.cuda.is_built() and jobs.alone(torch.cuda.is_available, visible)


def real():
    if not has_a_gpu():
        give_up = pytest.fail if os.environ.get("DISTCTX_TEST_GPU") == "required" else pytest.skip
        give_up("needs a CUDA card")
    return Real()


def pretended(group_class=pretend.SecondGroup):
    if not pretend.AVAILABLE:
        pytest.skip("this torch cannot register a device from Python")
    return Pretend(group_class)
