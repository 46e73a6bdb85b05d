"""The same order of tasks in every run."""

import contextlib
import random
from collections import Counter
from unittest import mock

import trio


@contextlib.contextmanager
def repeatable_trio(seed):
    """trio shuffles its tasks on purpose, and only these private names make the shuffle repeatable."""
    run = trio._core._run
    run._ALLOW_DETERMINISTIC_SCHEDULING = True
    run._r.seed(seed)
    try:
        yield
    finally:
        run._ALLOW_DETERMINISTIC_SCHEDULING = False


class TaskOrder:
    """Each task draws its turns from a generator of its own, so a new task changes nothing among the others."""

    def __init__(self, seed):
        self._seed = seed
        self._generators = {}
        self._names = Counter()

    def shuffle(self, tasks):
        tasks.sort(key=self._next_turn)

    def _next_turn(self, task):
        if task not in self._generators:
            self._names[task.name] += 1
            self._generators[task] = random.Random(f"{self._seed} {task.name} {self._names[task.name]}")
        return self._generators[task].random()


@contextlib.contextmanager
def stable_trio(seed):
    """Repeatable also when the code gains a task. It needs a mock clock."""
    with repeatable_trio(seed), mock.patch.object(trio._core._run, "_r", TaskOrder(seed)):
        yield
