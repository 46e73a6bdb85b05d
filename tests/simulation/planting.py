"""Planting bugs, and finding a seed that shows something: that a bug is caught, or that a rare branch is reached.

`shortcuts.json` names the seed that showed it last. If that no longer does, the test searches, and is only slower.
Run the tests with SAVE_SHORTCUTS=1 to store what they find.
"""

import inspect
import json
import os
import re
import textwrap
from pathlib import Path

import pytest

from .seeds import NOTHING, seeds_with, simulate

SHORTCUTS = Path(__file__).with_name("shortcuts.json")
MAX_SEEDS = 2000


def find_seed(goal, shows_it, features=NOTHING):
    """Fails unless `shows_it` is true of one of the first seeds with these features."""
    shortcuts = json.loads(SHORTCUTS.read_text())
    if goal in shortcuts and shows_it(shortcuts[goal]):
        return shortcuts[goal]
    seed = next(filter(shows_it, seeds_with(features, MAX_SEEDS)), None)
    if seed is None:
        pytest.fail(f"none of {MAX_SEEDS} seeds will {goal}")
    if os.environ.get("SAVE_SHORTCUTS"):
        SHORTCUTS.write_text(json.dumps(shortcuts | {goal: seed}, indent=1, sort_keys=True) + "\n")
    else:
        print(f"It took a search to {goal}. Run the tests with SAVE_SHORTCUTS=1.")
    return seed


def assert_caught(bug, complaint, features=NOTHING):
    def complains(seed):
        try:
            simulate(seed)
        except (AssertionError, LookupError) as error:
            return bool(re.search(complaint, repr(error)))
        return False

    find_seed(f"catch: {bug}", complains, features)


def plant(monkeypatch, changes):
    """Each change is a method, a piece of its source, and what to put there instead."""
    sources = {}
    for method, old, new in zip(changes[::3], changes[1::3], changes[2::3], strict=True):
        source = sources.get(method) or textwrap.dedent(inspect.getsource(method))
        assert source.count(old) == 1, "the code has changed; plant this bug anew"
        sources[method] = source.replace(old, new)
    for method, source in sources.items():
        namespace = {}
        exec(source, method.__globals__, namespace)
        owner = method.__globals__[method.__qualname__.split(".")[0]]
        monkeypatch.setattr(owner, method.__name__, namespace[method.__name__])


def catches_each(bugs, features=NOTHING):
    """A test for each bug of a table, which has the changes that plant it and then the complaint that must follow."""

    @pytest.mark.parametrize("bug", bugs)
    def test(monkeypatch, bug):
        *changes, complaint = bugs[bug]
        plant(monkeypatch, changes)
        assert_caught(bug, complaint, features)

    return test
