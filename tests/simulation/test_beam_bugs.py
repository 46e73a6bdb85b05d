"""Bugs in beam search, which the seeds with searches must catch."""

import re

import pytest

from actors_engine.actors.beams.actor import Beams
from actors_engine.actors.beams.search import Search
from actors_engine.actors.scheduler.gate import Gate
from simulation.seeds import simulate
from simulation.test_seeds import SEARCH_SEEDS, plant

# As in test_update_bugs.py.
PLANTED = {
    "update between two rounds": (
        6001,
        Beams._hold,
        'hold.mode == "wait" and earlier',
        "False",
        "differs from the plain run|planned during a pause|a runner that is asleep",
    ),
    "start a search during a pause": (
        6000,
        Beams._hold,
        "self._is_holding = True",
        "pass",
        "differs from the plain run|planned during a pause|a runner that is asleep",
    ),
    "hold the probes of a search that a pause waits for": (
        6001,
        Gate.passed,
        " or sequence.submit.reader is Address.BEAMS",
        "",
        "did not drain",
    ),
    "take the answers in the order in which they came": (
        4000,
        Beams._finish_round,
        "for probe in request.probes]",
        "for probe in request.answers]",
        "differs from the plain run",
    ),
    "miss a stop string that spans two tokens": (
        4009,
        Search._extend,
        "parent.tail + ",
        "b' ' * len(parent.tail) + ",
        "differs from the plain run",
    ),
    "leave the probes of an aborted search running": (
        4004,
        Beams._forget,
        "self._for_scheduler.append(m.Abort(probe, CANCELLED))",
        "pass",
        "a probe outlived its search",
    ),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    last_caught_by, *changes, complaint = PLANTED[bug]
    plant(monkeypatch, changes)
    with pytest.raises(AssertionError) as caught:
        for seed in [last_caught_by, *SEARCH_SEEDS]:
            simulate(seed)
    assert re.search(complaint, repr(caught.value))
