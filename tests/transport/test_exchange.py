import pytest

from distctx.transport.exchange import route


@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 100, 1000, 10_000])
def test_rounds_and_connections_grow_as_log_n(size):
    routes = [route(rank, size) for rank in range(size)]
    for rank, (twin, partners) in enumerate(routes):
        assert len(partners) + (twin is not None) <= size.bit_length()
        assert all(routes[partner][1][step] == rank for step, partner in enumerate(partners))
