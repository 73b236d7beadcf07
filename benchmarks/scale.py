"""Connections and traffic of the busiest rank, counted, and worked out for 10,000 ranks."""

import time

from benchmarks import ranks
from distctx.health.watching.network import neighbours
from distctx.transport.exchange import FRAME, route


class Counting:
    def __init__(self, pair):
        self.pair, self.recv, self.sent = pair, pair.recv, 0

    def send(self, tensors, *rest):
        self.sent += tensors[0].nbytes
        return self.pair.send(tensors, *rest)


def rank(ctx):
    wire, mesh = ctx._group.links.exchange, ctx._session.watchdog.network
    for pair in wire.pairs.values():
        pair.gloo = Counting(pair.gloo)
    ctx.all_reduce({"loss": 0.5})
    sent = sum(pair.gloo.sent for pair in wire.pairs.values())
    before = mesh.bytes_sent
    time.sleep(4)
    own = [len(wire.pairs), sent, 2 * len(mesh.audience), (mesh.bytes_sent - before) // 4]
    return ctx.all_reduce(own, "max")


def run():
    counted = {size: ranks.run(rank, size)[0] for size in (8, 64)}
    size = 10_000
    peers = max(
        len(partners) + (twin is not None)
        for twin, partners in (route(r, size) for r in range(size))
    )
    links = 2 * max(len(neighbours(range(size), r)) for r in range(size))
    counted["10,000 (worked out)"] = [
        peers,
        peers * FRAME,
        links,
        counted[64][3] * links // counted[64][2],
    ]
    columns = (
        "ranks",
        "exchange sockets",
        "bytes sent a call",
        "watchdog sockets",
        "watchdog bytes/s",
    )
    return [dict(zip(columns, (size, *row), strict=True)) for size, row in counted.items()]
