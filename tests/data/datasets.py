"""The datasets and samplers that people write. A sample is its number, with some noise."""

import itertools
import os
import random

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info


def sample(number):
    return {"number": number, "noise": random.random() + np.random.rand() + torch.rand(()).item()}


def quiet_sample(number):
    return {"number": number, "noise": 0.0}


class Table:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return sample(index)


class CountingTable(Table):
    """Its noise says how many samples this copy of it has loaded."""

    loaded = 0

    def __getitem__(self, index):
        self.loaded += 1
        return {"number": index, "noise": float(self.loaded)}

    def state_dict(self):
        return {"loaded": self.loaded}

    def load_state_dict(self, state):
        self.loaded = state["loaded"]


class TableByEpoch(Table):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return {"number": index, "noise": float(self.epoch)}


class Stream(IterableDataset):
    def __init__(self, length, ctx=None):
        self.length, self.ctx = length, ctx

    def __iter__(self):
        return map(sample, range(self.length))


class SplitsAmongWorkers(Stream):
    """As torch's manual advises."""

    def __iter__(self):
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return map(sample, range(first, self.length, step))


class SplitsAmongRanksAndWorkers(Stream):
    def __iter__(self):
        worker = get_worker_info()
        first, step = (worker.id, worker.num_workers) if worker else (0, 1)
        return map(sample, range(self.ctx.rank, self.length, self.ctx.world_size)[first::step])


class SplitsByWorkerId(Stream):
    """For two workers, each of which reads its own file."""

    def __iter__(self):
        return map(sample, range(get_worker_info().id, self.length, 2))


class OnlyAsksForWorkers(Stream):
    def __iter__(self):
        self.buffer_size = 64 // get_worker_info().num_workers
        return map(quiet_sample, range(self.length))


class HasPrivateNoise(Stream):
    def __iter__(self):
        return ({**quiet_sample(n), "private": os.urandom(4).hex()} for n in range(self.length))


class Files(Stream):
    """Shares out whole files. `length` is the number of rows in each."""

    def __iter__(self):
        ends = list(itertools.accumulate(self.length))
        for start, end in self.ctx.shard(list(itertools.pairwise([0, *ends]))):
            yield from map(sample, range(start, end))


class UnevenFiles(Files):
    def __init__(self, length, ctx):
        super().__init__([length - 9, 1, 5, 3], ctx)


class CallsShard(Stream):
    def __iter__(self):
        return map(sample, self.ctx.shard(range(self.length)))


class ShufflesAtTheStart(Stream):
    def __iter__(self):
        return map(sample, random.sample(range(self.length), self.length))


class ShufflesThroughABuffer(Stream):
    def __iter__(self):
        buffer = []
        for number in range(self.length):
            buffer.append(number)
            if len(buffer) > 4:
                yield sample(buffer.pop(np.random.randint(len(buffer))))
        yield from map(sample, buffer)


class ShufflesAndCallsShard(Stream):
    def __iter__(self):
        for item in self.ctx.shard(ShufflesThroughABuffer(self.length)):
            yield sample(item["number"])


class ShufflesByEpoch(Stream):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return map(sample, random.Random(self.epoch).sample(range(self.length), self.length))


class KeepsItsPlace(Stream):
    """As torchdata's manual advises. It goes back to the start when it runs out."""

    place = 0

    def __iter__(self):
        while self.place < self.length:
            self.place += 1
            yield quiet_sample(self.place - 1)
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class IteratorKeepsItsPlace(Stream):
    def __iter__(self):
        return _Cursor(self.length)


class _Cursor:
    def __init__(self, length):
        self.length, self.place = length, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.place == self.length:
            raise StopIteration
        self.place += 1
        return quiet_sample(self.place - 1)

    state_dict = KeepsItsPlace.state_dict
    load_state_dict = KeepsItsPlace.load_state_dict


def hugging_face(length, shards, shuffled=False):
    import datasets

    columns = {"number": range(length), "noise": [0.0] * length}
    stream = datasets.Dataset.from_dict(columns).to_iterable_dataset(num_shards=shards)
    return stream.shuffle(seed=3, buffer_size=5) if shuffled else stream


class SamplerThatKeepsItsPlace:
    """Shuffles anew for each pass, from a count of its own."""

    def __init__(self, length):
        self.length, self.passes, self.place = length, 0, 0

    def __len__(self):
        return self.length

    def __iter__(self):
        order = random.Random(self.passes).sample(range(self.length), self.length)
        while self.place < self.length:
            self.place += 1
            yield order[self.place - 1]
        self.passes, self.place = self.passes + 1, 0

    def state_dict(self):
        return {"passes": self.passes, "place": self.place}

    def load_state_dict(self, state):
        self.passes, self.place = state["passes"], state["place"]


def web_dataset(length, folder, splits_itself, **options):
    """Six files, which a second call finds written, shuffled with no seed."""
    import webdataset

    paths = [f"{folder}/{number}.tar" for number in range(6)]
    for number, path in enumerate(paths):
        if not os.path.exists(path):
            with webdataset.TarWriter(path) as tar:
                for row in range(number, length, 6):
                    tar.write({"__key__": str(row), "cls": row})
    by_node = webdataset.split_by_node if splits_itself else None
    options = {"shardshuffle": False, **options}
    stream = webdataset.WebDataset(paths, nodesplitter=by_node, empty_check=False, **options)
    return stream.shuffle(4).decode().map(lambda row: quiet_sample(row["cls"]))
