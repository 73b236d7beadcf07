"""Saves from unusual places, and of unusual state, come back."""

import collections
import sys
import types

import pytest
import torch
from torch import nn

import distctx
from distctx import CheckpointError, Timeouts, UsageError
from distctx.checkpoint.storage import LocalStorage
from distctx.testing import fake_context
from tests import jobs, training
from tests.checkpoint.test_background import hold_writes_until

SHARDING = ["ddp", 2, 3, *training.FSDP]


def step(engine):
    engine.backward(training.loss_of(engine, training.data(4)))
    engine.step()
    return engine.full_state_dict()


@pytest.mark.parametrize("kind", SHARDING)
def test_saving_and_restoring_work_inside_any_block(kind, tmp_path):
    def rank(ctx):
        engine = training.with_an_engine(ctx, "AdamW", None, 1)
        states = [{"engine": engine}]
        if kind == "fsdp":
            states.append({"model": engine.module, "optimizer": engine.optimizer})
        blocks = [engine.evaluating, engine.editing, torch.inference_mode]
        for index, (state, block) in enumerate((s, b) for s in states for b in blocks):
            checkpoints = ctx.checkpoints(tmp_path / str(index), state)
            with block():
                checkpoints.save(1, background=index % 2)
            expected = step(engine)
            checkpoints.restore()
            torch.testing.assert_close(step(engine), expected, rtol=0, atol=0)
            with block():
                checkpoints.restore()
            torch.testing.assert_close(step(engine), expected, rtol=0, atol=0)

    jobs.run(rank, 2, backend=training.backend(kind))


class Growing(nn.Linear):
    """It has extra state and a buffer that grow, as an observer's do."""

    def __init__(self, length):
        super().__init__(2, 2)
        self.peaks = torch.arange(float(length))
        self.register_buffer("lows", torch.arange(float(length)))

    def get_extra_state(self):
        return self.peaks

    def set_extra_state(self, peaks):
        self.peaks = peaks

    def _load_from_state_dict(self, state, prefix, *args):
        self.lows.resize_(state[f"{prefix}lows"].shape)
        super()._load_from_state_dict(state, prefix, *args)


@pytest.mark.parametrize("kind", SHARDING)
def test_state_that_a_module_loads_by_itself_may_have_grown(kind, tmp_path):
    def rank(ctx):
        models = [nn.Sequential(Growing(length)) for length in (4, 1, 2)]
        used, fresh, other = (ctx.prepare(m, torch.optim.SGD(m.parameters())) for m in models)
        ctx.checkpoints(tmp_path, {"engine": used}).save(1)
        ctx.checkpoints(tmp_path, {"engine": fresh}).restore()
        other.load_full_state_dict(used.full_state_dict())
        return [(model[0].peaks.tolist(), model[0].lows.tolist()) for model in models]

    assert jobs.run(rank, 2, backend=training.backend(kind)) == [[([0, 1, 2, 3],) * 2] * 3] * 2


@pytest.mark.parametrize(
    ("name", "value", "is_ruined"),
    [
        ("running_var", torch.nan, True),
        ("weight", torch.inf, True),
        ("weight", -torch.inf, True),
        ("running_var", -torch.inf, False),
        ("weight", 3e38, False),
    ],
)
def test_what_counts_as_a_ruined_model(name, value, is_ruined, tmp_path, recwarn):
    model = nn.BatchNorm1d(2)
    checkpoints = fake_context().checkpoints(tmp_path, {"model": model}, keep=1)
    checkpoints.save(1)
    getattr(model, name).data.fill_(value)
    checkpoints.save(2)
    assert checkpoints.restore() == (1 if is_ruined else 2) and bool(recwarn) == is_ruined


@pytest.mark.filterwarnings("ignore:the checkpoint of step")
def test_a_model_that_always_holds_nan_keeps_its_checkpoints_and_pins(tmp_path):
    model = nn.Module()
    model.register_buffer("unset", torch.tensor(torch.nan))
    checkpoints = fake_context().checkpoints(tmp_path, {"model": model}, keep=2)
    for number in range(5):
        checkpoints.save(number, pin="best" if number == 1 else False)
    assert checkpoints.steps() == [1, 3, 4] and checkpoints.restore("best") == 1


def test_a_key_that_the_program_has_gained_stays_and_data_is_rolled_back(tmp_path):
    progress, counts = {"step": 1, "losses": {1: 0.5}}, collections.Counter(a=1)
    checkpoints = fake_context().checkpoints(tmp_path, {"progress": progress, "counts": counts})
    checkpoints.save(1)
    progress.update(step=2, best=9.0), progress["losses"].update({2: 0.4}), counts.update("ab")
    fake_context().checkpoints(tmp_path, {"progress": progress, "counts": counts}).restore()
    assert (progress, counts) == ({"step": 1, "losses": {1: 0.5}, "best": 9.0}, {"a": 1})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("where", ["state", "per_rank"])
@pytest.mark.parametrize("background", [False, True])
def test_ordinary_containers_come_back(dist_ctx, where, background, tmp_path):
    def containers():
        return {
            "window": collections.deque([1.0, dist_ctx.rank], 5),
            "lists": collections.defaultdict(list, a=[1]),
            "by hand": collections.defaultdict(lambda: 7, a=1),
            "others": [frozenset("ab"), {1}, range(3), b"", types.SimpleNamespace(a=1)],
            "ordered": [collections.Counter("aab"), collections.OrderedDict(a=1)],
        }

    def open_with(values):
        return dist_ctx.checkpoints(tmp_path, **{"state": {}, where: {"values": values}})

    open_with(containers()).save(1, background=background)
    window, by_hand = collections.deque(maxlen=5), collections.defaultdict(lambda: 7)
    empty, existing = {}, {"window": window, "by hand": by_hand}
    open_with(empty).restore(), open_with(existing).restore()
    assert empty == existing == containers() and existing["window"] is window
    assert (empty["window"].maxlen, empty["lists"]["new"], by_hand["new"]) == (5, [], 7)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("background", [False, True])
def test_an_old_background_error_is_raised_after_the_next_save(dist_ctx, background, tmp_path):
    def full(*args):
        del storage.write
        raise OSError("No space left on device")

    checkpoints = dist_ctx.checkpoints(tmp_path, {"state": {}})
    storage = checkpoints._directory.storage
    storage.write = full
    checkpoints.save(20, background=True)
    with pytest.raises(CheckpointError, match=r"step 20.*No space.*Step 29 has been saved"):
        checkpoints.save(29, background=background)
    assert checkpoints.steps() == [29]


@pytest.mark.parametrize("leaving", [[0, 1], [0]])
def test_an_exit_with_a_status_waits_for_a_slow_background_save(leaving, tmp_path):
    def rank(ctx):
        ticks = jobs.seconds(2)  # well beyond the time that a failed job would give it
        hold_writes_until(lambda: next(ticks, "over"))
        ctx.checkpoints(tmp_path, {"state": {}}).save(1, background=True)
        if ctx.rank in leaving:
            sys.exit(99)
        ctx.barrier()

    outcomes = jobs.outcomes_of(jobs.in_block(rank, timeouts=Timeouts(grace=1)), 2)
    assert [outcomes[rank].error.code for rank in leaving] == [99] * len(leaving)
    assert all(outcome.error for outcome in outcomes)
    assert fake_context(0, 2).checkpoints(tmp_path, {"state": {}}).restore() == 1


def test_an_error_that_is_not_absence_is_no_damage(tmp_path, monkeypatch):
    checkpoints = fake_context().checkpoints(tmp_path, {"state": {}})
    checkpoints.save(1), checkpoints.save(2)
    fetch = LocalStorage.fetch

    def failing(storage, name):
        if name.startswith("step-00000002"):
            raise OSError(22, "InvalidRequest")
        return fetch(storage, name)

    monkeypatch.setattr(LocalStorage, "fetch", failing)
    with pytest.raises(CheckpointError, match="InvalidRequest"):
        checkpoints.restore()


@pytest.mark.parametrize(
    "url", ["ftpp://me:SECRET@127.0.0.1/run", "ftp://me:SECRET@127.0.0.1:1/run"]
)
def test_no_error_shows_a_password(url):
    ctx = fake_context()
    for call in (
        lambda: ctx.checkpoints(url, {}).restore(),
        lambda: ctx.save({}, url),
        lambda: distctx.read_weights(url),
    ):
        with pytest.raises(CheckpointError, match=r"me:\*\*\*@") as caught:
            call()
        assert "SECRET" not in f"{caught.value} {caught.value.__cause__}"


def test_no_directory_is_a_usage_error():
    with pytest.raises(UsageError, match="None is not a place"):
        fake_context().checkpoints(None, {})


def test_a_container_of_many_modules_is_restored_whole(tmp_path):
    def build():
        return nn.Sequential(*(nn.Sequential(nn.Linear(1, 1), Growing(1)) for _ in range(120)))

    saved, fresh = build(), build()
    fake_context().checkpoints(tmp_path, {"model": saved}).save(1)
    fake_context().checkpoints(tmp_path, {"model": fresh}).restore()
    torch.testing.assert_close(fresh.state_dict(), saved.state_dict(), rtol=0, atol=0)
