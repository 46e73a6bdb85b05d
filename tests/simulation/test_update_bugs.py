"""Bugs in pauses, sleep and updates, which the seeds with a trainer must catch."""

from actors_engine.actors.cluster.router import RoutedSequence
from actors_engine.actors.control import Control
from actors_engine.actors.scheduler.gate import Gate
from actors_engine.actors.scheduler.scheduler import Scheduler
from actors_engine.actors.workers.supervisor import Supervisor
from simulation.planting import catches_each
from simulation.seeds import Feature

PLANTED = {
    "update under a running sequence": (
        Gate.lets_none_run,
        "self._inside is not None and self._inside.isdisjoint(sequences)",
        "True",
        "planned during a pause|differs from the plain run|a step for a runner that is asleep",
    ),
    "admit while the engine is paused": (
        Scheduler._first_in_line,
        "self._gate.passed(self.waiting)",
        "self.waiting",
        "planned during a pause|differs from the plain run|a step for a runner that is asleep",
    ),
    "go on while asleep": (
        Control._proceed,
        " and not self.is_asleep",
        "",
        "planned during a pause|a step for a runner that is asleep",
    ),
    "replace a runner with the first weights": (
        Supervisor._on_reloaded,
        "self.model = reload.update",
        "pass",
        "a healthy runner was killed|differs from the plain run",
    ),
    "name the version of a refused update": (
        Supervisor._on_reloaded,
        "self.mark(Mark.RELOAD_REFUSED)",
        "self.version = '99'",
        "differs from the plain run",
    ),
    "reload under a copy of blocks": (
        Supervisor._advance_reload,
        "if not self._unanswered:",
        "if not any(isinstance(request, m.Reload) for request in self._unanswered.values()):",
        "reloaded under a copy",
    ),
    "resume on a server with other weights": (
        RoutedSequence.remaining,
        "weights_digest=digest",
        "weights_digest=None",
        "differs from the plain run",
    ),
}

test_a_planted_bug_is_caught = catches_each(PLANTED, Feature.TRAINER)
