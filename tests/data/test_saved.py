"""Places that earlier releases saved."""

import pytest
import torch

from distctx.testing import fake_context
from tests import jobs
from tests.data import datasets

#: Written by 0.2.0, by running `record` on each loop.
PLACES = jobs.ROOT / "tests" / "fixtures" / "format-1" / "loader-places.pt"
LOOPS = ["plain", "epochs", "peek", "second pass", "forever"]
DATA = {"indices": datasets.Table, "stream": datasets.KeepsItsPlace}


def run(loop, data, state=None):
    """Yield each batch's rows and the loader, from the place in `state`."""
    loader = fake_context().loader(DATA[data](5), train=True, batch_size=2)
    if state:
        loader.load_state_dict(state)
    if loop == "forever":
        for batch in loader.forever():
            if loader.epoch == 2:
                return
            yield batch["number"].tolist(), loader
    for _ in range(loader.epoch, 2) if loop == "plain" else loader.epochs(2):
        if loop == "peek":
            next(iter(loader))
        for _ in range(1 + (loop == "second pass")):
            for batch in loader:
                yield batch["number"].tolist(), loader


def record(loop, data):
    return [(rows, loader.state_dict()) for rows, loader in run(loop, data)]


@pytest.mark.filterwarnings("ignore:an earlier release saved the loader at the last batch")
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("loop", LOOPS)
def test_each_place_of_the_last_release_resumes_with_the_batches_that_followed_it(loop, data):
    recorded = torch.load(PLACES)[loop, data]
    assert len(recorded) >= 6
    for done, (_, state) in enumerate(recorded, 1):
        rest = [rows for rows, _ in run(loop, data, state)]
        assert rest == [rows for rows, _ in recorded[done:]], state


def test_a_state_of_the_first_release_resumes_a_stream_by_its_count():
    state = {"epoch": 0, "batches": 2, "samples": 0, "seed": 0, "items": None, "in_turns": False}
    state.update(world_size=2, batch_size=2, stream_workers=0)
    loader = fake_context(1, 2).loader(datasets.Stream(16), train=False, batch_size=2)
    loader.load_state_dict(state)
    assert [batch["number"].tolist() for batch in loader] == [[9, 11], [13, 15]]
