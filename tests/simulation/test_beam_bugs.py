"""Bugs in beam search, which the seeds with searches must catch."""

from actors_engine.actors.beams.actor import Beams
from actors_engine.actors.beams.search import Search
from actors_engine.actors.scheduler.gate import Gate
from simulation.planting import catches_each
from simulation.seeds import Feature

PLANTED = {
    "update between two rounds": (
        Beams._hold,
        'hold.mode == "wait" and earlier',
        "False",
        "differs from the plain run|planned during a pause|a runner that is asleep",
    ),
    "start a search during a pause": (
        Beams._hold,
        "self._is_holding = True",
        "pass",
        "differs from the plain run|planned during a pause|a runner that is asleep",
    ),
    "hold the probes of a search that a pause waits for": (
        Gate.passed,
        " or sequence.submit.reader is Address.BEAMS",
        "",
        "did not drain",
    ),
    "take the answers in the order in which they came": (
        Beams._finish_round,
        "for probe in request.probes]",
        "for probe in request.answers]",
        "differs from the plain run",
    ),
    "miss a stop string that spans two tokens": (
        Search._extend,
        "parent.tail + ",
        "b' ' * len(parent.tail) + ",
        "differs from the plain run",
    ),
    "leave the probes of an aborted search running": (
        Beams._forget,
        "self._for_scheduler.append(m.Abort(probe, m.CANCELLED))",
        "pass",
        "a probe outlived its search",
    ),
}

test_a_planted_bug_is_caught = catches_each(PLANTED, Feature.SEARCHES)
