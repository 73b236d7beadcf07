"""Random histories of one directory, held against a simple model of what must survive.

Jobs start, save, pin, roll back and read. Any call may meet a fault at any one of its requests to
the storage: an error, a kill, or a stall. During a stall other jobs act, from within the stalled
request, so that every interleaving is the same in each run of its seed. The folder of a save
may also vanish. At the end the directory is copied, both copies are trained on, and they are
merged.
"""

import collections
import contextlib
import dataclasses
import errno
import logging
import operator
import random
import warnings
from unittest import mock

import fsspec
import torch
from torch import nn

from distctx import CheckpointError
from distctx.checkpoint.directory import Directory
from distctx.checkpoint.locations import open_storage
from distctx.checkpoint.save import Job
from distctx.testing import fake_context
from distctx.training.state.deferred import Deferred

REQUESTS = ("names", "size", "read", "write", "create", "remove", "fetch")


class Killed(Exception):
    """Ends a call. Its job then reaches the storage no more, as if the process had gone."""


@dataclasses.dataclass
class Commit:
    number: int
    job: str
    step: int
    pin: bool | str
    is_finite: bool
    #: Whether a later job had committed before it ended, and even before it began.
    may_be_superseded: bool
    is_superseded: bool


class Player:
    """One job, whose storage can be made to fail or stall at a chosen request."""

    def __init__(self, location, keep):
        self.state = {"number": None, "weight": nn.Parameter(torch.zeros(2))}
        self.checkpoints = fake_context().checkpoints(location, {"state": self.state}, keep=keep)
        self.step, self.is_dead, self.is_busy = 0, False, False
        self.countdown, self.fault = -1, None
        storage = self.checkpoints._directory.storage
        for name in REQUESTS:
            setattr(storage, name, self._with_faults(getattr(storage, name)))

    @property
    def run(self):
        return self.checkpoints._job and self.checkpoints._job.run

    def _with_faults(self, request):
        def make(*args):
            if self.is_dead:
                raise Killed
            self.countdown -= 1
            return self.fault(lambda: request(*args)) if self.countdown == 0 else request(*args)

        return make


class Play:
    """One history.

    Attributes:
        runs: The model. For each run, every commit that was ever made in it, oldest first.
        counts: How often each kind of event has come up.
    """

    def __init__(self, location, seed):
        self.location, self.rng = location, random.Random(seed)
        self.keep = self.rng.choice([1, 1, 2, 3])
        self.directory = Directory(open_storage(location, None))
        self.players, self.numbers, self.log = [], 0, []
        self.runs = collections.defaultdict(list)
        self.counts = collections.Counter()

    def play(self, length):
        for _ in range(length):
            self.act(depth=0)
            self.check()
        for run in list(self.runs):
            self.check_space(run)
        self.check()
        if len(self.runs) == 1:
            self.diverge_and_merge()

    def diverge_and_merge(self):
        """The copy that has come further wins, or else a job that still runs. None is lost."""
        rng, places = self.rng, [self.location, f"{self.location}-copy"]
        copy_over(*places)
        before, steps = set(self.present().values()), rng.sample(range(1000, 1100), 100)
        made, live = [[], []], None

        def save(player, step):
            self.numbers += 1
            player.state["number"] = self.numbers
            player.checkpoints.save(step)
            return step, self.numbers

        for side, place in enumerate(places):
            for _ in range(rng.randint(0, 3)):
                player = Player(place, self.keep)
                player.checkpoints.restore()
                made[side] += [save(player, steps.pop()) for _ in range(rng.randint(1, 3))]
                live = live if side else player
        self.note("merged", made)
        copy_over(*reversed(places))
        merged = set(self.present().values()) - before
        if not any(made):
            return
        if live and rng.random() < 0.3:
            winner, last = 0, save(live, steps.pop())
        else:
            last, winner = max((each[-1], side) for side, each in enumerate(made) if each)
        for _ in range(2):
            player = Player(self.location, self.keep)
            assert (player.checkpoints.restore(), player.state["number"]) == last
            *_, last = [save(player, steps.pop()) for _ in range(self.keep + 1)]
        assert merged & {number for _, number in made[1 - winner]} <= set(self.present().values())
        self.counts["diverged"] += all(made)

    def note(self, event, *details):
        self.counts[event] += 1
        self.log.append((event, *details))

    def act(self, depth):
        idle = [each for each in self.players[-3:] if not (each.is_dead or each.is_busy)]
        kind = self.rng.choices(
            ["save", "resume", "roll back", "read", "fresh"], [12, 4, 2, 3, 0.5]
        )
        if not idle or kind == ["resume"]:
            self.resume(depth)
        elif kind == ["fresh"]:
            self.note("fresh")
            self.players.append(Player(self.location, self.keep))
        elif kind == ["read"]:
            self.restore(Player(self.location, self.keep), depth)
        elif kind == ["roll back"]:
            self.roll_back(self.rng.choice(idle))
        else:
            self.save(self.rng.choice([*idle, idle[-1]]), depth)

    @contextlib.contextmanager
    def with_a_fault(self, player, depth, requests):
        """Yields a list, which gets the name of the fault if there is one."""
        kind = self.rng.choice(["stall", "stall", "kill", "error", "vanish", None, None, None])
        is_late, struck = self.rng.random() < 0.5, []

        def fault(request):
            self.note(kind, is_late)
            struck.append(kind)
            with contextlib.ExitStack() as afterwards:
                afterwards.callback(strike) if is_late else strike()
                return request()

        def strike():
            if kind == "stall":
                for _ in range(self.rng.randint(1, 4)):
                    self.act(depth + 1)
            elif kind == "vanish":
                self.remove_unfinished_folder(player)
            elif kind == "kill":
                player.is_dead = True
                raise Killed
            else:
                raise self.rng.choice([ConnectionError("cut"), OSError(errno.EIO, "failed")])

        player.fault, player.is_busy = fault, True
        player.countdown = self.rng.randint(1, requests) if kind and depth < 2 else -1
        try:
            yield struck
        finally:
            player.countdown, player.is_busy = -1, False

    def remove_unfinished_folder(self, player):
        job, storage = player.checkpoints._job, self.directory.storage
        for entry, owner in self.directory.history().unfinished.items():
            if job and owner and owner == job._owner and storage.names(entry.name):
                self.counts["vanished"] += 1
                fs, root = fsspec.core.url_to_fs(str(self.location))
                fs.rm(f"{root}/{entry.name}", recursive=True)

    def save(self, player, depth):
        rng, self.numbers = self.rng, self.numbers + 1
        number, player.step = self.numbers, player.step + rng.choice([0, 1, 1, 1, 2])
        pin, is_finite = rng.choice([False] * 6 + ["best", "best", True]), rng.random() > 0.1
        player.state.update(number=number, part=torch.full((2,), number))
        player.state["weight"].data.fill_(number if is_finite else torch.nan)
        if rng.random() < 0.3:
            player.state["part"] = Deferred((2,), torch.int64, player.state["part"].clone)
        self.note("save", self.players.index(player), number, player.step, pin, is_finite)
        run = player.run
        jobs_before = {commit.job for commit in self.runs.get(run, ())}
        is_first = not (player.checkpoints._job and player.checkpoints._job._owner)
        with self.with_a_fault(player, depth, 22) as struck:
            try:
                player.checkpoints.save(player.step, pin=pin, background=rng.random() < 0.4)
                player.checkpoints.wait()
            except CheckpointError as error:
                assert struck and not isinstance(error.__cause__, AssertionError), error
                assert struck != ["stall"] or "cleared this" in str(error), error
                if number not in self.present().values():
                    return
        job, commits = player.checkpoints._job._owner.job, self.runs[player.run]
        assert not is_first or all(job > each for each in jobs_before)
        may_be = any(commit.job > job for commit in commits) or bool(depth)
        is_late = any(each > job for each in jobs_before)
        commits.append(Commit(number, job, player.step, pin, is_finite, may_be, is_late))
        self.counts["superseded"] += is_late

    def resume(self, depth):
        player = Player(self.location, self.keep)
        if self.restore(player, depth):
            self.players.append(player)

    def restore(self, player, depth):
        """A restore gives the commit that was the last when it began, or a later one."""
        self.note("restore")
        floors = {run: self.last(run) for run in self.runs}
        with self.with_a_fault(player, depth, 8) as struck:
            try:
                player.step = player.checkpoints.restore() or 0
            except CheckpointError as error:
                assert not isinstance(error.__cause__, AssertionError), error
                is_ambiguous = "which one you mean" in str(error) and self.has_several_runs()
                assert is_ambiguous or (struck and struck != ["stall"]), error
                return False
        number = player.state["number"]
        assert (number is None and not floors) or (number and len(floors) <= 1)
        for run, floor in floors.items():
            recency = {c.number: (c.job, c.number) for c in self.runs[run]}
            if floor.is_finite and self.last(run).is_finite and not depth:
                assert recency[number] >= recency[floor.number]
            assert player.state["part"].tolist() == [number] * 2
        return True

    def has_several_runs(self):
        """A save that is stalled just now may have committed, without the model knowing yet."""
        return len({*self.runs, *(each.run for each in self.players if each.is_busy)}) > 1

    def roll_back(self, player):
        if player.run in self.runs:
            step = self.rng.choice(player.checkpoints.steps())
            self.note("roll back", self.players.index(player), step)
            assert player.checkpoints.restore(step) == step
            player.step = step

    # What must hold

    def last(self, run):
        return max(self.runs[run], key=lambda commit: (commit.job, commit.number))

    def present(self):
        """The number in each checkpoint that the directory has. Each must be whole."""
        found = {}
        for entry in self.directory.history().commits:
            reader = Player(self.directory.locate(entry), None)
            reader.checkpoints.restore()
            found[entry] = reader.state["number"]
        return found

    def in_run(self, run):
        player = Player(self.location, self.keep)
        player.checkpoints._job = Job()
        player.checkpoints._job.run = run
        return player

    def number_of(self, run, wanted):
        reader = self.in_run(run)
        reader.checkpoints.restore(wanted)
        return reader.state["number"]

    def check(self):
        assert not self.directory.history().unreadable
        for run, commits in self.runs.items():
            finite = [commit for commit in commits if commit.is_finite]
            last, restored = self.last(run), self.number_of(run, None)
            if last.is_finite:
                assert restored == last.number
            assert not finite or restored in [commit.number for commit in finite]
            claims = sorted((c for c in finite if c.pin == "best"), key=lambda c: (c.job, c.number))
            if sure := [commit for commit in claims if not commit.may_be_superseded]:
                possible = [
                    c.number for c in claims[claims.index(sure[-1]) :] if not c.is_superseded
                ]
                assert self.number_of(run, "best") in possible

    def check_space(self, run):
        """Once a job has resumed and saved, only what is kept or pinned takes any space."""
        before, player = self.present(), self.in_run(run)
        player.step = player.checkpoints.restore()
        self.players.append(player)
        self.numbers += 1
        player.state["number"] = self.numbers
        player.state["weight"].data.zero_()
        player.checkpoints.save(player.step + 1)
        job = player.checkpoints._job._owner.job
        self.runs[run].append(Commit(self.numbers, job, player.step + 1, False, True, False, False))

        present, history = set(self.present().values()), self.directory.history()
        own = {commit.number for commit in self.runs[run]}
        for_good = {commit.number for commit in self.runs[run] if commit.pin is True}
        assert for_good <= present and set(before.values()) - own <= present
        assert len(own & present - for_good) <= self.keep + 2  # one named, and one with NaN
        assert not history.abandoned and not history.emptied
        assert all(owner.run != run for owner in history.unfinished.values())


def copy_over(source, target):
    """As `cp -r` or rsync does, which remove nothing."""
    ours, theirs = open_storage(source, None), open_storage(target, None)
    fs, root = fsspec.core.url_to_fs(str(source))
    for name in (path.removeprefix(f"{root}/") for path in fs.find(root)):
        theirs.write(name, operator.methodcaller("write", ours.read(name)), lambda: None)


def with_one_client(location):
    """A history has hundreds of readers, and an S3 client for each would take most of its time."""
    fs, _ = fsspec.core.url_to_fs(location, use_listings_cache=False)
    return mock.patch("fsspec.core.url_to_fs", lambda url, **_: (fs, fs._strip_protocol(url)))


def play(location, seed, length=12):
    """Play one history, and return how often each kind of event came up."""
    history = Play(location, seed)
    logging.disable(logging.WARNING)
    try:
        # Or each mark that another job has removed would be waited for, as on NFS.
        at_once = mock.patch("distctx.checkpoint.restore._CACHE_DELAY", 0)
        with warnings.catch_warnings(), at_once, with_one_client(location):
            warnings.simplefilter("ignore", RuntimeWarning)  # of NaN
            history.play(length)
    except Exception as error:
        raise AssertionError(f"history {seed} has gone wrong after {history.log}") from error
    finally:
        logging.disable(logging.NOTSET)
    return history.counts
