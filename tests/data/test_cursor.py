"""Which iterations count, in loops that train, and where those loops resume."""

import itertools

import pytest
import torch

from distctx import CollectiveMismatch, UsageError
from distctx.testing import fake_context, simulate
from tests.data import datasets


class Trainer:
    """Keeps the batches that it has trained on, and those of each pass for accuracy."""

    def __init__(self, state=None, ctx=None, length=6, **options):
        self.ctx = ctx or fake_context()
        model = torch.nn.Linear(1, 1)
        self.engine = self.ctx.prepare(model, torch.optim.SGD(model.parameters(), 0.01))
        self.loader = self.ctx.loader(range(length), train=True, **options)
        self.trained, self.measured, self.saves = [], [], []
        if state:
            self.loader.load_state_dict(state)

    def step(self, batch):
        self.engine.backward(self.engine(batch.float()[:, None]).sum())
        self.engine.step()
        self.trained += batch.tolist()

    def save(self):
        self.saves.append((self.loader.state_dict(), len(self.trained)))

    def train(self, batches=None):
        for batch in self.loader if batches is None else batches:
            self.step(batch)
            self.save()

    def measure(self):
        self.measured.append(sorted(int(batch) for batch in self.loader))

    def peek(self):
        next(iter(self.loader))

    def epochs(self, explicit):
        return self.loader.epochs(3) if explicit else range(self.loader.epoch, 3)


def accuracy_after(t, explicit):
    for _ in t.epochs(explicit):
        t.train()
        t.measure()
        t.save()


def peek_before_the_loop(t, explicit):
    t.peek()
    for _ in t.epochs(explicit):
        t.train()


def peek_in_each_epoch(t, explicit):
    for _ in t.epochs(explicit):
        t.peek()
        t.train()


def held_peek_in_each_epoch(t, explicit):
    for _ in t.epochs(explicit):
        held = iter(t.loader)
        next(held)
        t.train()


def statistics_before_the_loop(t, explicit):
    t.measure()
    for _ in t.epochs(explicit):
        t.train()


def accuracy_before_each_update(t, explicit):
    for _ in t.epochs(explicit):
        for batch in t.loader:
            if t.loader.epoch:
                t.measure()
            t.step(batch)
            t.save()


def peek_before_each_update(t, explicit):
    for _ in t.epochs(explicit):
        for batch in t.loader:
            t.peek()
            t.step(batch)
            t.save()


def accuracy_then_training(t, explicit):
    for _ in t.loader.epochs(3):
        t.measure()
        t.train()


def two_passes_that_train(t, explicit):
    for _ in t.loader.epochs(3):
        t.train()
        t.peek()
        t.train()


@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize(
    "loop",
    [
        accuracy_after,
        peek_before_the_loop,
        peek_in_each_epoch,
        held_peek_in_each_epoch,
        statistics_before_the_loop,
        accuracy_before_each_update,
        peek_before_each_update,
        accuracy_then_training,
        two_passes_that_train,
    ],
)
def test_a_run_that_resumes_from_any_save_trains_as_the_unbroken_one(loop, explicit):
    unbroken = Trainer()
    loop(unbroken, explicit)
    assert len(unbroken.trained) >= 12
    for state, done in unbroken.saves:
        resumed = Trainer(state)
        loop(resumed, explicit)
        assert resumed.trained == unbroken.trained[done:], state
        assert all(rows == list(range(6)) for rows in resumed.measured), state


def test_once_a_loader_has_been_trained_on_a_pass_with_no_update_moves_nothing():
    t = Trainer()
    t.train()
    t.measure()
    assert t.loader.epoch == 1


def test_one_batch_that_is_trained_on_is_a_pass():
    t = Trainer()
    for _ in range(3):
        for batch in t.loader:
            t.step(batch)
            break
    assert t.loader.epoch == 3


def test_a_resumed_run_that_leaves_out_a_pass_of_the_saved_one_is_refused_before_its_update():
    unbroken = Trainer()
    statistics_before_the_loop(unbroken, explicit=False)
    resumed = Trainer(unbroken.saves[2][0])
    with pytest.raises(UsageError, match=r"read batches from this loader.*loader\.epochs"):
        resumed.train()
    assert resumed.engine.updates == 0


@pytest.mark.parametrize("explicit", [False, True])
def test_training_anew_after_a_save_that_followed_a_break_is_refused(explicit):
    t = Trainer()
    with pytest.raises(UsageError, match=r"epochs\(n, batches="):
        for _ in t.epochs(explicit):
            t.train(itertools.islice(t.loader, 2))
            t.save()
    assert t.engine.updates == 2


def test_training_on_a_peek_again_and_again_is_refused_at_the_second_update():
    t = Trainer()
    with pytest.raises(UsageError, match=r"forever\(\)"):
        for _ in range(5):
            t.step(next(iter(t.loader)))
    assert t.engine.updates == 1


def test_a_loop_that_sets_its_epochs_or_has_one_batch_gets_neither_error():
    t, whole = Trainer(), Trainer(batch_size=6)
    for epoch in range(3):
        t.loader.set_epoch(epoch)
        t.train(itertools.islice(t.loader, 2))
        t.save()
        t.step(next(iter(t.loader)))
        t.step(next(iter(t.loader)))
        whole.step(next(iter(whole.loader)))
    assert (t.engine.updates, whole.engine.updates) == (12, 3)


def test_overfitting_one_batch_is_no_error():
    t = Trainer()
    batch = next(iter(t.loader))
    for _ in range(3):
        t.step(batch)
    assert t.engine.updates == 3


@pytest.mark.ranks(2)
def test_a_leader_may_hold_its_peek_across_a_barrier(dist_ctx):
    loader = dist_ctx.loader(range(16), train=True, batch_size=4)
    if dist_ctx.is_leader:
        held = iter(loader)
        next(held)
    dist_ctx.barrier()
    rows = [row for batch in loader for row in dist_ctx.all_concat(batch).tolist()]
    assert sorted(rows) == list(range(16)) and loader.epoch == 1


@pytest.mark.parametrize("kind", ["indices", "stream", "calls shard", "shared sampler", "sampler"])
@pytest.mark.ranks(1, 3)
def test_in_a_guard_that_one_rank_runs_a_loader_reads_all_of_the_data(dist_ctx, kind):
    data, options = datasets.Table(10), {}
    if kind in ("stream", "calls shard"):
        data = (datasets.Stream if kind == "stream" else datasets.CallsShard)(10, dist_ctx)
    elif kind == "shared sampler":
        options = {"sampler": range(10), "shard": "sampler"}
    loader = dist_ctx.loader(data, train=False, batch_size=2, **options)
    if kind == "sampler":
        loader = torch.utils.data.DataLoader(data, 2, sampler=dist_ctx.sampler(data, tail="exact"))

    def rows():
        return sorted(row for batch in loader for row in batch["number"].tolist())

    assert dist_ctx.from_leader(rows) == list(range(10))
    assert sorted(dist_ctx.all_concat(rows())) == list(range(10))
    if kind == "indices":
        assert dist_ctx.from_leader(lambda: len(loader)) == 5


def test_a_sampler_that_the_user_has_split_is_refused_in_such_a_guard():
    ctx = fake_context(0, 2)
    sampler = torch.utils.data.DistributedSampler(range(8), 2, 0)
    loader = ctx.loader(range(8), train=False, sampler=sampler)
    with pytest.raises(UsageError, match="would see a part of the data"):
        ctx.leader_only(lambda: list(loader))()


@pytest.mark.ranks(2)
def test_under_leader_first_each_rank_reads_its_share(dist_ctx):
    with dist_ctx.leader_first():
        rows = [int(batch) for batch in dist_ctx.loader(range(6), train=False)]
    assert dist_ctx.all_concat(rows) == list(range(6))


@pytest.mark.parametrize("data", [datasets.Table(10), datasets.Stream(10)])
def test_a_sharded_pass_that_only_the_leader_makes_is_an_error(data):
    def rank(ctx):
        loader = ctx.loader(data, train=False, batch_size=2)
        if ctx.is_leader:
            list(loader)
        ctx.barrier()

    with pytest.raises(CollectiveMismatch, match=r"others have not begun(.|\n)*from_leader"):
        simulate(rank, 2)
