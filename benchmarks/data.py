"""Loading batches, and resuming late in a long epoch."""

import functools
import os
import resource
import time

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from benchmarks import ranks
from benchmarks.timing import across_jobs, against, medians, verdict
from distctx._internal import random_state
from distctx.testing import fake_context


def loading(ctx):
    data = TensorDataset(torch.randn(20_000, 64), torch.arange(20_000))
    ours = ctx.loader(data, train=True, batch_size=32)
    plain = DataLoader(data, batch_size=32, sampler=DistributedSampler(data))
    passes = {"ours": lambda: sum(1 for _ in ours), "theirs": lambda: sum(1 for _ in plain)}
    return medians(passes, 15, 1)


class Counted:
    def __init__(self, length):
        self.length, self.loaded = length, 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.loaded += 1
        return index


def resuming(length):
    data = Counted(length)
    loader = fake_context(1, 2).loader(data, train=True, batch_size=50)
    done = length * 9 // 10
    loader.load_state_dict({**loader.state_dict(), "samples": done, "batches": done // 100})
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    next(iter(loader))
    took, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "measure": f"first batch, 90% into {length:,} samples",
        "distctx": f"{took * 1e3:.0f} ms, {(peak - before) / 1024:.0f} MiB",
        "target": f"no skipped sample loaded, {verdict(data.loaded == 50)}",
    }


class Stream(IterableDataset):
    """Numbers, with a state that says which is next."""

    def __init__(self, length):
        self.length, self.next = length, 0

    def __iter__(self):
        for number in range(self.next, self.length):
            self.next = number + 1
            yield number
        self.next = 0

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.next = state["next"]


def resuming_a_stream(ctx):
    def make():
        return ctx.loader(Stream(10**6), train=True, batch_size=1000)

    loader, states = make(), {}
    for step, _ in enumerate(loader, 1):
        if step in (100, 900):
            states[step] = loader.state_dict()

    def first_batch(step):
        resumed = make()
        resumed.load_state_dict(states[step])
        assert next(iter(resumed))[0] == step * 1000

    times = medians({step: lambda step=step: first_batch(step) for step in states}, 41, 1)
    what = "first batch, 90% into a stream of 1,000,000 with its own state"
    return against(what, times[900], "10% into it", times[100], 1.1)


def rows_read(ctx):
    """The share of a Hugging Face stream's rows that this rank reads from their files."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets

    read = []

    def rows(files):
        for file in files:
            for number in range(1000 * file, 1000 * (file + 1)):
                read.append(number)
                yield {"number": number}

    stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"files": [*range(8)]})
    assert (
        ctx.all_reduce(
            sum(len(batch["number"]) for batch in ctx.loader(stream, train=True, batch_size=50))
        )
        == 8000
    )
    return len(read) / 8000


def reading_a_share(size):
    most = max(ranks.run(rows_read, size))
    return {
        "measure": f"rows that each of {size} ranks reads of a Hugging Face stream of 8 shards",
        "distctx": f"{most:.1%}",
        "target": f"1/{size}, {verdict(most == 1 / size)}",
    }


def seeding(ctx):
    """What a batch of a global batch costs beyond a plain one: seeding, loading and weighing it."""
    model = torch.nn.Linear(1, 1)
    engine = ctx.prepare(model, torch.optim.SGD(model.parameters()))
    plain = ctx.loader(range(2000), train=True)
    seeded = ctx.loader(range(2000), train=True, global_batch_size=50)
    seed = functools.partial(random_state.seed_rank, 7, ctx.device)
    passes = {
        "seeds": lambda: [seed() for _ in range(2 * 2000)],  # as it is read, and as it is yielded
        "seeded": lambda: list(engine.accumulate(seeded)),
        "plain": lambda: list(engine.accumulate(plain, 50)),
    }
    each = {name: seconds / 2000 for name, seconds in medians(passes, 9, 1).items()}
    return {
        "measure": "`global_batch_size` adds to a batch, with no workers",
        "distctx": f"{(each['seeded'] - each['plain']) * 1e3:.2f} ms",
        "beside": f"of which the loop's seeds: {each['seeds'] * 1e3:.2f} ms",
        "target": f"0.2 ms, {verdict(each['seeded'] - each['plain'] < 2e-4)}",
    }


def run():
    epoch = "an epoch of 625 batches"
    rows = [across_jobs(epoch, "DataLoader", lambda: ranks.run(loading, 1)[0], 1.03)]
    rows += [ranks.run_alone(lambda n=n: resuming(n)) for n in (10**6, 10**7)]
    rows += ranks.run(seeding, 1)
    return [*rows, ranks.run(resuming_a_stream, 1)[0], *map(reading_a_share, (2, 4))]
