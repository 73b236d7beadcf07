import pytest
import torch

from distctx import LaunchError
from distctx.rendezvous.hardware import Location, choose_device, number_nodes, parse_device


def node(*gpus):
    return [Location("gpu01", None, None, gpu) for gpu in gpus]


@pytest.mark.parametrize(
    ("wanted", "gpus", "local_rank", "seats", "expected"),
    [
        (None, 0, 1, node(None, None), "cpu"),
        ("cpu", 0, 1, node(None, None), "cpu"),
        (None, 4, 1, node(None, None), "cuda:1"),
        ("cuda", 4, 1, node(None, None), "cuda:1"),
        (None, 1, 3, node("a", "b", "c", "d"), "cuda:0"),
        ("cuda:0", 1, 1, node("a", "a"), "cuda:0"),
        (2, 4, 0, node(None), "cuda:2"),
    ],
)
def test_the_device_is_chosen(wanted, gpus, local_rank, seats, expected):
    assert choose_device(parse_device(wanted), gpus, local_rank, seats) == torch.device(expected)


@pytest.mark.parametrize(
    ("wanted", "gpus", "seats", "words"),
    [
        (None, 2, node(None, None, None), "runs 3 ranks but has 2 GPUs"),
        (None, 1, node("a", "a"), "runs 2 ranks but has 1 GPUs"),
        ("cuda", 0, node(None), "sees 0 GPUs"),
        ("cuda:5", 2, node(None), "sees 2 GPUs"),
    ],
)
def test_too_few_gpus_is_refused_on_every_rank(wanted, gpus, seats, words):
    with pytest.raises(LaunchError, match=words):
        choose_device(parse_device(wanted), gpus, 0, seats)


@pytest.mark.parametrize(
    ("seats", "nodes"),
    [
        ([("b", None, None), ("a", None, None), ("b", None, None)], [0, 1, 0]),
        ([("a", 1, None), ("a", 0, None)], [1, 0]),
        ([("a", None, 0), ("a", None, 1), ("a", None, 0), ("a", None, 1)], [0, 0, 1, 1]),
    ],
)
def test_nodes_follow_the_launcher_and_else_host_names(seats, nodes):
    assert number_nodes([Location(*seat, None) for seat in seats]) == nodes


def test_tasks_that_see_different_gpus_each_divide_their_own():
    seats = [Location("gpu01", 0, rank, f"card {rank // 4 * 4}") for rank in range(8)]
    assert [choose_device(None, 4, rank, seats).index for rank in range(8)] == [0, 1, 2, 3] * 2
