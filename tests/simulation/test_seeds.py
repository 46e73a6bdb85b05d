"""The seeds of `make test`: all pass, they combine all features, and they reach every rare branch."""

import os
import subprocess
import sys
from itertools import combinations

from actors_engine.protocol.marks import Mark
from simulation.planting import find_seed
from simulation.seeds import EXCLUDES, NOTHING, Feature, features_of, marks_of

SEEDS = [
    *range(200),
    1439,  # a recurrent sequence ends under two steps with drafts, and the first has no mask for it
    1798682995957,  # a prompt hits what another sequence computed past its stop string
    1798691878060,  # a link freezes, and the router withdraws all its subrequests before the first ping
]


def test_the_seeds_have_every_pair_of_features_that_can_exist():
    drawn = set(map(features_of, SEEDS))
    for first, second in combinations(Feature, 2):
        can_exist = second not in EXCLUDES.get(first, NOTHING) and first not in EXCLUDES.get(second, NOTHING)
        assert any(first | second in features for features in drawn) == can_exist, (first, second)


def test_all_seeds_pass_and_reach_every_mark():
    reached = {mark for seed in SEEDS for mark in marks_of(seed)}
    for mark in Mark:
        if mark not in reached:
            find_seed(f"reach: {mark}", lambda seed, mark=mark: mark in marks_of(seed))


def test_a_seed_replays_exactly_in_another_process():
    def replay(hash_seed):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": hash_seed}
        return subprocess.check_output([sys.executable, "-m", "simulation", "replay", str(seed)], env=environment)

    wanted = {Mark.PREEMPTED, Mark.RUNNER_DIED, Mark.PULLED}
    seed = find_seed("preempt, pull and lose a runner", lambda seed: wanted <= marks_of(seed), Feature.ROUTER)
    first = replay("1")
    assert first == replay("2")
    assert b"RunnerLost" in first
