"""Comparing callables fairly on a noisy machine: in turns, by medians."""

import contextlib
import ctypes
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

M_MMAP_THRESHOLD = -3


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


def across_jobs(what, peer, job, limit, count=9):
    """A row for the median of `count` runs of `job`, which gives our time and the peer's.

    Two equal models in one process differ by up to 5% for as long as it lives, so more rounds
    in one job cannot settle a 3% target.
    """
    runs = sorted((job() for _ in range(count)), key=lambda run: run["ours"] / run["theirs"])
    least, most = (run["ours"] / run["theirs"] for run in (runs[0], runs[-1]))
    row = against(what, runs[count // 2]["ours"], peer, runs[count // 2]["theirs"], limit)
    return {**row, "ratio": f"{row['ratio']} ({least:.2f} to {most:.2f})"}


@contextlib.contextmanager
def peak_growth():
    """Yields a list that comes to hold the most bytes that the body added to the resident size."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)  # so that what is freed is given back
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, growth = _kibibytes("VmRSS"), []
    yield growth
    growth.append((_kibibytes("VmHWM") - before) * 1024)


@contextlib.contextmanager
def busy_cores():
    """Keep a loop spinning on every core, in our session so that it competes as a rank does."""
    with contextlib.ExitStack() as stack:
        for _ in range(os.cpu_count()):
            loop = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(loop.kill)
        yield


def _kibibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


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
