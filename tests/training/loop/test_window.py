"""The table of phases, with no tensor and no process."""

import itertools
import re

import pytest

from distctx import UsageError
from distctx.training.loop.window import TRANSITIONS, WITH_GRADIENTS, Event, Phase, transition
from tests import jobs


def after(*events):
    phase = Phase.EMPTY
    for event in events:
        phase = transition(phase, Event[event])
    return phase


@pytest.mark.parametrize(
    ("events", "phase"),
    [
        ("BACKWARD BEGIN_UPDATE END_UPDATE ENGINE_STEP", Phase.ENDED),
        ("BACKWARD BACKWARD ENGINE_STEP NEXT_BATCH", Phase.CARRYING),
        ("BACKWARD EARLY_OPTIMIZER_STEP ZERO_GRAD_IN_WINDOW NEXT_BATCH", Phase.CARRYING),
        ("BACKWARD ZERO_GRAD BACKWARD", Phase.BACKWARD),
        ("BACKWARD PARTIAL_STEP BEGIN_UPDATE END_UPDATE", Phase.UPDATED),
        ("BACKWARD DISCARD ENGINE_STEP NEXT_BATCH", Phase.EMPTY),
        ("BEGIN_UPDATE BEGIN_CLOSURE BACKWARD BEGIN_UPDATE END_UPDATE", Phase.UPDATED),
    ],
)
def test_the_loops_that_people_write(events, phase):
    assert after(*events.split()) is phase


@pytest.mark.parametrize(
    ("events", "words"),
    [
        ("BACKWARD ENGINE_STEP BACKWARD", "no new batch"),
        ("BACKWARD ZERO_GRAD_IN_WINDOW", "would drop part of the window"),
        ("BACKWARD PARTIAL_STEP NEXT_BATCH", "only some of the engine's optimizers"),
        ("CLOSE_UNUSED BACKWARD", "ended at its first batch"),
        ("BEGIN_UPDATE BACKWARD", "cannot take a backward while the update is being made"),
    ],
)
def test_the_loops_that_are_refused(events, words):
    with pytest.raises(UsageError, match=words):
        after(*events.split())


def test_only_an_update_or_a_call_that_says_so_loses_gradients():
    on_purpose = (Event.BEGIN_UPDATE, Event.END_UPDATE, Event.DISCARD, Event.ZERO_GRAD, Event.RESET)
    for phase, event in itertools.product(WITH_GRADIENTS, set(Event) - set(on_purpose)):
        outcome = TRANSITIONS[event].get(phase)
        assert outcome not in set(Phase) - WITH_GRADIENTS, (phase, event)


def test_every_phase_can_be_reached_and_left():
    reached = {each for row in TRANSITIONS.values() for each in row.values()}
    assert set(Phase) <= reached
    assert {transition(phase, Event.RESET) for phase in Phase} == {Phase.EMPTY}


def test_the_manual_has_every_phase():
    page = (jobs.ROOT / "docs" / "architecture.md").read_text()
    assert set(re.findall(r"^\| `([A-Z_]+)` \|", page, re.MULTILINE)) == set(Phase.__members__)
