"""`loader.epochs`, `forever` and `position`, and what loops without them are told."""

import itertools

import pytest
import torch

from distctx import UsageError
from distctx.testing import fake_context
from tests.data import datasets


def make(length=6, **options):
    return fake_context().loader(range(length), train=True, **options)


def resumed(state, length=6):
    loader = make(length)
    loader.load_state_dict(state)
    return loader


def flat(batches):
    return [int(batch) for batch in batches]


def test_a_peek_or_a_second_pass_does_not_move_the_epoch():
    loader, orders = make(), []
    for epoch in loader.epochs(3):
        next(iter(loader))
        orders.append(flat(loader))
        assert flat(loader) == orders[-1] and loader.epoch == epoch
    plain = make()
    assert orders == [flat(plain) for _ in range(3)] and loader.epoch == 3


def test_a_peek_takes_nothing_from_a_stream_that_keeps_its_place_even_if_it_is_held():
    loader = fake_context().loader(datasets.KeepsItsPlace(4), train=True)
    for _ in loader.epochs(2):
        next(iter(loader))
        held = iter(loader)
        next(held)
        assert [batch["number"].item() for batch in loader] == [0, 1, 2, 3]


def test_a_held_peek_is_no_part_of_a_later_save():
    ctx = fake_context()
    loader = ctx.loader(range(4), train=True)
    for _ in loader.epochs(1):
        held = iter(loader)
        next(held)
        ctx.barrier()
        assert [loader.state_dict()["batches"] for _ in loader] == [1, 2, 3, 4]


def test_a_save_at_the_last_batch_resumes_with_an_empty_pass_and_one_after_it_at_the_next_epoch():
    loader = make()
    for _ in loader.epochs(1):
        for _ in loader:
            inside = loader.state_dict()
        after = loader.state_dict()
    for state, expected in ((inside, [(0, 0), (1, 6)]), (after, [(1, 6)])):
        loader = resumed(state)
        assert [(epoch, len(flat(loader))) for epoch in loader.epochs(2)] == expected


def test_a_plain_loop_that_was_saved_at_its_last_batch_still_closes_that_epoch():
    loader = make()
    for _ in loader:
        inside = loader.state_dict()
    for state, expected in ((inside, [(0, 0), (1, 6)]), (loader.state_dict(), [(1, 6)])):
        loader = resumed(state)
        assert [(epoch, len(flat(loader))) for epoch in range(loader.epoch, 2)] == expected


@pytest.mark.parametrize("explicit", [False, True])
def test_with_no_update_to_go_by_a_new_pass_after_a_save_and_a_break_warns(explicit):
    loader = make()
    with pytest.warns(UserWarning, match="batches="):
        for _ in loader.epochs(3) if explicit else range(3):
            flat(itertools.islice(loader, 2))
            assert loader.state_dict()["batches"] == 2


def test_a_rollback_in_a_plain_loop_keeps_the_place():
    whole, loader = flat(make()), make()
    for step, _ in enumerate(loader):
        if step == 1:
            state = loader.state_dict()
        if step == 4:
            loader.load_state_dict(state)
            break
    assert flat(loader) == whole[2:]


def test_position_leaves_out_what_accumulate_has_read_ahead():
    ctx, model = fake_context(), torch.nn.Linear(1, 1)
    engine = ctx.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    loader, positions = ctx.loader(torch.ones(5, 1), train=True), []
    for _ in loader.epochs(2):
        positions.append(loader.position)
        for x in engine.accumulate(map(ctx.to_device, loader), 3):
            engine.backward(engine(x).sum())
            engine.step()
            positions.append(loader.position)
    assert positions == [0, 1, 2, 3, 4, 5] * 2 and engine.updates == 4


def test_windows_over_forever_span_epochs():
    ctx, model = fake_context(), torch.nn.Linear(1, 1)
    engine = ctx.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    loader, updated = ctx.loader(torch.ones(4, 1), train=True), []
    for x in itertools.islice(engine.accumulate(loader.forever(), 3), 9):
        engine.backward(engine(x).sum())
        updated.append((engine.step(), loader.epoch))
    assert updated == list(zip([False, False, True] * 3, [0] * 4 + [1] * 4 + [2], strict=True))


def test_bad_counts_and_an_empty_pass_are_errors():
    with pytest.raises(UsageError, match="never yield"):
        next(make(2, batch_size=3, drop_last=True).forever())
    with pytest.raises(UsageError, match="batches=0"):
        make().epochs(2, batches=0)
    with pytest.raises(UsageError, match=r"n=1\.5"):
        make().epochs(1.5)
