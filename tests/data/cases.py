"""Random data pipelines, each run unbroken, and then stopped and resumed.

A case is drawn from its seed alone, so `outcomes([seed])` repeats a failure.
"""

import collections
import contextlib
import dataclasses
import functools
import os
import random
import tempfile
import warnings

import torch
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SubsetRandomSampler

from distctx import DistributedContext
from distctx._internal import random_state
from tests import jobs
from tests.data import datasets, global_cases

EPOCHS = 3
COMPARED = ("number", "noise", "other")
TABLES = [datasets.Table, datasets.CountingTable, datasets.TableByEpoch]
STREAMS = [
    datasets.Stream,
    datasets.SplitsAmongWorkers,
    datasets.SplitsAmongRanksAndWorkers,
    datasets.CallsShard,
    datasets.ShufflesAtTheStart,
    datasets.ShufflesThroughABuffer,
    datasets.ShufflesAndCallsShard,
    datasets.ShufflesByEpoch,
    datasets.KeepsItsPlace,
    datasets.IteratorKeepsItsPlace,
    datasets.UnevenFiles,
    datasets.HasPrivateNoise,
    "web dataset",
    "web dataset, split by node",
    "hugging face",
    "hugging face, shuffled",
    "hugging face, split by node",
]
SAMPLERS = [
    "ours",
    "distributed",
    "random",
    "random batches",
    "listed batches",
    "stateful",
    "the rank's own",
    "with a generator",
]
LOOPS = [
    "epochs",
    "accumulate",
    "peek",
    "second pass",
    "step limit",
    "zip",
    "padded",
    "forever",
    "forever, accumulate",
    "plain",
    "plain, peek",
    "plain, accuracy",
    "accuracy first",
    "leader evaluates",
    "rollback",
]


@dataclasses.dataclass(frozen=True)
class Case:
    seed: int
    ranks: int
    data: object
    sampler: str
    loop: str
    length: int
    batch_size: int
    workers: int
    persistent: bool
    shards: int
    #: Where the run is stopped, as a share of the places at which it could save.
    stop: float

    @classmethod
    def draw(cls, seed):
        dice = random.Random(seed)
        data = dice.choice(dice.choice([TABLES, STREAMS]))
        workers = dice.choice([0] * 12 + [1, 2, 2, 3])  # forking them takes most of the time
        return cls(
            seed,
            ranks=dice.randint(1, 3),
            data=data,
            sampler=dice.choice(SAMPLERS) if data in TABLES else "none",
            loop=dice.choice(LOOPS),
            length=dice.randint(12, 30),
            batch_size=dice.randint(1, 4),
            workers=workers,
            persistent=bool(workers) and dice.random() < 0.4,
            shards=dice.choice([1, 4, 6]),
            stop=dice.random(),
        )

    def loader(self, ctx, folder):
        options = {"batch_size": self.batch_size, **self._sampler(ctx)}
        if "web dataset" in str(self.data):
            with ctx.leader_first():
                os.makedirs(f"{folder}-files", exist_ok=True)
                data = datasets.web_dataset(self.length, f"{folder}-files", "by node" in self.data)
        elif isinstance(self.data, str):
            data = datasets.hugging_face(self.length, self.shards, "shuffled" in self.data)
            if "by node" in self.data:
                from datasets.distributed import split_dataset_by_node

                data = split_dataset_by_node(data, ctx.rank, ctx.world_size)
        else:
            data = self.data(self.length) if self.data in TABLES else self.data(self.length, ctx)
        train = self.loop != "padded"
        if self.data is datasets.SplitsAmongRanksAndWorkers:
            options.update(shard=False, tail="pad" if train else None)
        if self.data is datasets.HasPrivateNoise:
            options["shard"] = "items"
        return ctx.loader(
            data,
            train=train,
            num_workers=self.workers,
            persistent_workers=self.persistent,
            **options,
        )

    @property
    def is_split_by_user(self):
        by_hand = self.data is datasets.SplitsAmongRanksAndWorkers or "by node" in str(self.data)
        return by_hand or self.sampler in ("distributed", "the rank's own")

    def _sampler(self, ctx):
        numbers, shared = range(self.length), {"shard": "sampler"}
        if self.sampler == "distributed":
            return {"sampler": DistributedSampler(numbers, ctx.world_size, ctx.rank)}
        if self.sampler == "random":
            return {"sampler": RandomSampler(numbers), **shared}
        if self.sampler == "the rank's own":
            own = [(ctx.rank + n) % self.length for n in range(0, self.length, ctx.world_size)]
            return {"sampler": SubsetRandomSampler(own)}
        if self.sampler == "with a generator":
            generator = torch.Generator().manual_seed(self.seed)
            return {"sampler": RandomSampler(numbers, generator=generator), **shared}
        if self.sampler == "stateful":
            return {"sampler": datasets.SamplerThatKeepsItsPlace(self.length), **shared}
        if "batches" in self.sampler:
            order = RandomSampler(numbers) if "random" in self.sampler else numbers
            batches = BatchSampler(order, self.batch_size, drop_last=False)
            batches = batches if "random" in self.sampler else list(batches)
            return {"batch_sampler": batches, "batch_size": 1, **shared}
        return {}


class Stopped(Exception):
    pass


class Run:
    """One start of a case's program. `events` has its batches and its closing code."""

    def __init__(self, ctx, case, folder, stop_at):
        self.ctx, self.case, self.stop_at = ctx, case, stop_at
        self.events, self.places_to_save = [], 0
        ctx.seed(case.seed)
        self.loader = case.loader(ctx, folder)
        self.state = {"loader": self.loader}
        if case.loop == "zip":
            self.state["longer"] = ctx.loader(range(200), train=True)
        if "accumulate" in case.loop or "accuracy" in case.loop:
            model = torch.nn.Linear(1, 1)
            self.state["engine"] = ctx.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        self.progress = self.state["progress"] = {"steps": 0}
        self.checkpoints = ctx.checkpoints(folder, self.state)
        self.checkpoints.restore()
        with contextlib.suppress(Stopped):
            if "forever" in case.loop:
                self.count_steps()
            elif "plain" in case.loop:
                self.count_by_range()
            else:
                self.count_epochs()

    def count_steps(self):
        if self.progress["steps"] < 20:
            self.train(None, self.loader.forever(), steps=20)

    def count_by_range(self):
        for epoch in range(self.loader.epoch, EPOCHS):
            if "peek" in self.case.loop:
                next(iter(self.loader), None)
            self.train(epoch, self.loader)
            if "accuracy" in self.case.loop:
                self.check_whole(self.ctx.all_concat(self.numbers()))
            self.events.append((epoch, "closing code"))
            self.may_save()

    def numbers(self):
        return [number for batch in self.loader for number in batch["number"].tolist()]

    def check_whole(self, numbers):
        assert set(numbers) == set(range(self.case.length)), f"a pass saw only {numbers}"

    def count_epochs(self):
        loop, loader = self.case.loop, self.loader
        for epoch in loader.epochs(EPOCHS, batches=2 if loop == "step limit" else None):
            batches = loader
            if loop == "peek":
                next(iter(loader), None)
            elif loop == "accuracy first":
                self.check_whole(self.ctx.all_concat(self.numbers()))
            elif loop == "leader evaluates" and not self.case.is_split_by_user:
                with random_state.preserved():  # a resumed run evaluates once more
                    self.check_whole(self.ctx.from_leader(self.numbers))
            elif loop == "zip":
                self.state["longer"].set_epoch(epoch)
                pairs = zip(batches, self.state["longer"], strict=False)
                batches = ({**batch, "other": other} for batch, other in pairs)
            elif loop == "padded":
                batches = (batch if real else {} for batch, real in self.ctx.padded(loader))
            try:
                self.train(epoch, batches)
                if loop == "second pass":
                    self.train(f"{epoch} again", loader)
                self.events.append((epoch, "closing code"))
                self.may_save()
            except Stopped:
                if loop != "rollback":
                    raise
                self.checkpoints.restore()

    def train(self, label, batches, steps=None):
        engine = self.state.get("engine")
        for batch in engine.accumulate(batches, 2) if engine else batches:
            seen = {key: value.tolist() for key, value in batch.items() if key in COMPARED}
            self.events.append((label, seen))
            self.progress["steps"] += 1
            if engine:
                engine.backward(engine(batch["number"].float()[:, None] / 30).mean())
            if engine is None or engine.step():
                self.may_save()
                if steps and self.progress["steps"] >= steps:
                    return

    def may_save(self):
        self.ctx.barrier()
        self.places_to_save += 1
        if self.places_to_save == self.stop_at:
            self.checkpoints.save(self.stop_at)
            self.saved_events = len(self.events)
            if self.case.loop != "rollback":
                raise Stopped
        if (
            self.case.loop == "rollback"
            and self.stop_at
            and self.places_to_save == self.stop_at + 2
        ):
            del self.events[self.saved_events :]
            raise Stopped


def check(ctx, case, folder, parts):
    """What became of a case: "equal", or what was wrong. A warning is wrong too.

    Each seed also draws a training with a global batch, which changes its number of ranks.
    """
    resized = global_cases.Case.draw(case.seed, case.ranks)
    distance = ctx.broadcast(global_cases.check(ctx, resized, f"{folder}-global", parts))
    if not distance < 1e-5:
        return f"WRONG {resized}: the weights are {distance} from those of one rank"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        unbroken = Run(ctx, case, folder, None)
        stop_at = 1 + int(case.stop * unbroken.places_to_save)
        events = Run(ctx, case, folder, stop_at).events
        if case.loop != "rollback":
            events = events + Run(ctx, case, folder, None).events
    said = " ".join(str(each.message) for each in caught if is_ours(each))
    said = " ".join(ctx.all_gather(said))
    problem = problem_with_samples(case, ctx.all_concat(unbroken.events))
    if events != unbroken.events:
        pairs = zip([*events, None], [*unbroken.events, None], strict=False)
        at, pair = next((at, pair) for at, pair in enumerate(pairs) if pair[0] != pair[1])
        problem = f"stopped at {stop_at}; event {at} is {pair[0]}, not {pair[1]}"
    if said.strip():
        problem = f"a false alarm: {said}"
    if problems := [each for each in ctx.all_gather(problem) if each]:
        return f"WRONG {case}: {problems[0]}"
    return "equal"


def is_ours(warning):
    return "tests/data" in warning.filename and warning.category is not ResourceWarning


def problem_with_samples(case, events):
    """Each epoch has each sample once, but for padding."""
    if "forever" in case.loop:
        return None
    for epoch in range(EPOCHS):
        batches = [batch for label, batch in events if label == epoch and isinstance(batch, dict)]
        counts = collections.Counter(n for batch in batches for n in batch.get("number", ()))
        missing, repeated = case.length - len(counts), counts.total() - len(counts)
        may_miss = may_repeat = 0
        if case.is_split_by_user and case.data in TABLES:
            may_repeat = case.ranks - 1
        elif case.loop != "padded" and case.data in TABLES:
            may_repeat = (case.ranks - 1) * (case.batch_size if "batches" in case.sampler else 1)
        elif case.loop != "padded":  # one step's padding, and the first's if a rank has no file
            steps = 2 if case.data is datasets.UnevenFiles else 1
            may_repeat = steps * (case.ranks - 1) * case.batch_size
        if case.loop == "step limit":
            may_miss = case.length
        if missing > may_miss or repeated > may_repeat:
            return f"epoch {epoch} misses {missing} samples and repeats {repeated}"
    return None


def outcomes(seeds, deadline=jobs.DEADLINE):
    """The outcome of each case, from one job for each number of ranks."""
    cases, found = list(map(Case.draw, seeds)), []
    for size in {case.ranks for case in cases}:
        with tempfile.TemporaryDirectory() as folder:
            main = functools.partial(check_all, [c for c in cases if c.ranks == size], folder)
            environment = {"HF_HUB_OFFLINE": 1, "HF_HOME": folder}
            found += jobs.values(jobs.outcomes_of(main, size, environment, deadline=deadline))[0]
    return found


def check_all(cases, folder):
    """After an error, the remaining cases run in a new block."""
    results = []
    while len(results) < len(cases):
        try:
            with DistributedContext.auto() as ctx:
                parts = {}
                for case in cases[len(results) :]:
                    results.append(check(ctx, case, f"{folder}/{case.seed}", parts))
        except Exception as error:
            results.append(f"WRONG {case}: {error!r}")
    return results
