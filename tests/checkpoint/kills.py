"""Kill a job at random moments of its saves, or take its store away, and see what restores."""

import collections
import functools
import itertools
import json
import os
import random
import secrets
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from safetensors.torch import load_file

from distctx import CheckpointError, Timeouts, UsageError
from distctx.checkpoint.locations import open_storage
from distctx.testing import fake_context
from tests import jobs
from tests.checkpoint import as_sharded

SIZE = 200_000


def keep_saving(ctx, location, sharded, background):
    """Says which step is known to be committed, and goes on after a store's error."""
    state = {}
    checkpoints = ctx.checkpoints(location, {"state": state}, keep=1)
    for step in itertools.count(1):
        weights = torch.full((SIZE,), float(step))
        state["weights"] = as_sharded(weights) if sharded else weights
        try:
            checkpoints.save(step, background=background)
            checkpoints.wait()
        except CheckpointError:
            jobs.announce("refused")
            if ctx.any(jobs.happened("enough")):
                return
        else:
            jobs.announce(f"committed-{step}")
            jobs.announce("saving")


def survives(location, job):
    """Whether all that was committed restores, and whether a save was caught in the middle."""
    events = [path.name for path in job.dir.glob("event-committed-*") if not path.suffix]
    committed = max(int(name.rpartition("-")[2]) for name in events)

    def restore():
        state = {}
        step = fake_context(0, 2).checkpoints(location, {"state": state}).restore()
        whole = step is not None and step >= committed and bool((state["weights"] == step).all())
        return whole, any(
            name.endswith("unfinished") for name in open_storage(location, {}).names()
        )

    return jobs.alone(restore, job.environment)


def trial(server, seed, strike):
    rng = random.Random(seed)
    sharded, background = seed % 2, seed // 2 % 2
    with tempfile.TemporaryDirectory() as location:
        if server:
            location = server.make_bucket(f"kills-{secrets.token_hex(6)}") + "/run"
        main = jobs.in_block(
            lambda ctx: keep_saving(ctx, location, sharded, background),
            timeouts=Timeouts(unreachable=3),
        )
        with jobs.Job(main, 2, server.environment if server else {}) as job:
            job.wait_for("saving")  # on a busy machine, the first saves may miss the short limit
            time.sleep(rng.uniform(0, 0.3 if server else 0.05))
            strike(job, rng)
            return survives(location, job)


def counted(results):
    return {
        "left an unfinished folder": sum(unfinished for _, unfinished in results),
        "lost": sum(not whole for whole, _ in results),
    }


def killing(server, count):
    def kill(job, rng):
        job.signal(signal.SIGKILL, rng.choice([[0], [1], [0, 1]]))
        job.finish()

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda seed: trial(server, seed, kill), range(count)))
    return counted(results)


def outages(server, count):
    def take_away(job, rng):
        with rng.choice([server.down, server.frozen])():
            job.announce("enough")
            jobs.values(job.finish())

    return counted([trial(server, seed, take_away) for seed in range(count)])


def signalling(folder, count):
    """Have a handler save at random moments of a job. How did those saves end?

    Each update adds one to every weight, momentum and count, so a torn one shows.
    """

    class Counting(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter += 1
                self.state[parameter]["count"] = self.state[parameter].get("count", 0) + 1

    def build(ctx, seed):
        model = torch.nn.ParameterList(torch.zeros(()) for _ in range(40))
        optimizer = Counting(model.parameters(), {"lr": 1.0})
        scheduler = torch.optim.lr_scheduler.ConstantLR(optimizer)
        engine = ctx.prepare(model, optimizer, scheduler=scheduler)
        loader = ctx.loader(range(10**5), train=True)
        return engine, loader, ctx.checkpoints(folder / str(seed), {"e": engine, "l": loader})

    def train(ctx, seed):
        (engine, loader, checkpoints), rng = build(ctx, seed), random.Random(seed)
        outcome, length = [], rng.choice([1, 1, 2])

        def handle(number, frame):
            try:
                checkpoints.save(0)
                outcome.append(length)
            except (CheckpointError, UsageError) as error:
                assert "watch_preemption" in str(error), error
                outcome.append(None)

        signal.signal(signal.SIGALRM, handle)
        for _ in engine.accumulate(loader, length) if seed % 2 or length > 1 else loader:
            engine.backward(sum(engine.module))
            if engine.step() and engine.updates == 2:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 0.02))
            if outcome:
                break
        return outcome[0]

    def ending(ctx, seed):
        if (length := train(ctx, seed)) is None:
            return "refused"
        engine, loader, checkpoints = build(ctx, seed)
        checkpoints.restore()
        counts = {each.item() for each in engine.module} | {loader.position / length}
        counts |= {each["count"] for each in engine.optimizer.state.values()}
        return "saved" if counts == {engine.updates} == {engine.scheduler.last_epoch} else "torn"

    main = jobs.in_block(lambda ctx: collections.Counter(ending(ctx, s) for s in range(count)))
    return jobs.values(jobs.outcomes_of(main, 1, deadline=jobs.DEADLINE + 2 * count))[0]


def killing_exports(folder, count):
    """Kill exports over an earlier one, at a random change to the folder. Which is then loaded?"""

    def export(place, value, size, countdown):
        def kill(event, arguments):
            if event in ("os.rename", "os.remove", "os.link", "open") and str(place) in str(
                arguments
            ):
                countdown[0] -= 1
                if not countdown[0]:
                    os.kill(os.getpid(), signal.SIGKILL)

        model = torch.nn.ParameterList(torch.full((100,), float(value)) for _ in range(3))
        engine = fake_context().prepare(model)
        sys.addaudithook(kill)
        engine.export(place, max_shard_size=size)

    def loaded(place):
        """As transformers finds the files."""
        names = {"model.safetensors"}
        if not (place / "model.safetensors").exists():
            index = json.loads((place / "model.safetensors.index.json").read_text())
            names = set(index["weight_map"].values())
        weights = {k: v for name in names for k, v in load_file(place / name).items()}
        assert len(weights) == 3
        (value,) = torch.cat(list(weights.values())).unique().tolist()
        return value

    counts, rng, place = collections.Counter(), random.Random(0), folder / "out"
    jobs.alone(functools.partial(export, place, 0, 400, [-1]))
    for value in range(1, 10 * count):
        size, before = rng.choice([400, 400, 800, "1GB"]), loaded(place)
        main = functools.partial(export, place, value, size, [rng.randint(1, 45)])
        (outcome,) = jobs.outcomes_of(main, [{}])
        if outcome.status == -signal.SIGKILL:
            counts[{before: "old", value: "new"}[loaded(place)]] += 1
        else:
            assert outcome.status == 0 and loaded(place) == value, outcome
            assert not [name for name in os.listdir(place) if name.startswith(".")]
        if counts.total() == count:
            break
    assert counts.total() == count
    return counts
