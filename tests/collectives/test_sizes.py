"""Values over 2 GiB. Their zeros are never touched, so they take little memory."""

import numpy as np
import pytest
import torch

from distctx import CollectiveMismatch
from distctx.transport import packing
from tests import jobs


def test_assert_same_reads_past_four_gibibytes():
    def rank(ctx):
        tensor = torch.from_numpy(np.zeros(2**32 + 1024, np.uint8))
        tensor[2**20] = ctx.rank
        with pytest.raises(CollectiveMismatch):
            ctx.assert_same(tensor)

    jobs.values(jobs.outcomes_of(jobs.in_block(rank), 2, deadline=2 * jobs.DEADLINE))


def test_the_bytes_of_a_tensor_over_two_gibibytes_are_all_there():
    tensor = torch.from_numpy(np.zeros(2**31 + 8, np.uint8))
    tensor[-1] = 7
    data = packing.raw_bytes(tensor)
    assert (len(data), data[-1]) == (2**31 + 8, 7)
