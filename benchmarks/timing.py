"""Comparing callables fairly on a noisy machine: in turns, by medians."""

import statistics
import time


def medians(contenders, rounds, calls, between=lambda: None):
    """Seconds a call. Each round times `calls` calls in a row of each contender."""
    samples = {name: [] for name in contenders}
    for number in range(rounds + 1):
        order = list(contenders.items())
        for name, call in order if number % 2 else reversed(order):
            between()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            if number:  # the first round warms up
                samples[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each) for name, each in samples.items()}


def verdict(met):
    return "met" if met else "**missed**"


def against(what, ours, peer, theirs, limit):
    """A row for a target of the form 'within `limit` times the peer'."""
    return {
        "measure": what,
        "distctx": f"{ours * 1e3:.1f} ms",
        "beside": f"{peer}: {theirs * 1e3:.1f} ms",
        "ratio": f"{ours / theirs:.3f}",
        "target": f"{limit:.2f}, {verdict(ours / theirs <= limit)}",
    }
