"""From a seed to its run."""

import functools
import itertools
import random
from enum import Flag, auto

import trio
import trio.testing

from support.order import stable_trio

from .adapters import with_adapters
from .attention_dp import with_attention_dp
from .beams import with_searches
from .cluster import SimulatedCluster
from .engine import SimulatedEngine
from .images import with_images
from .pooling import as_pooling
from .processors import with_processors
from .scenario import as_cluster, draw_scenario, with_a_trainer


class Feature(Flag):
    SPECULATION = auto()
    RECURRENT = auto()
    ROUTER = auto()
    POOLING = auto()
    SEARCHES = auto()
    PROCESSORS = auto()
    IMAGES = auto()
    ADAPTERS = auto()
    ATTENTION_DP = auto()
    TRAINER = auto()


NOTHING = Feature(0)
# How many of the seeds draw each feature. The draws are independent, so all features meet that can.
SHARES = dict.fromkeys(Feature, 0.25) | {Feature.SPECULATION: 0.5, Feature.POOLING: 0.1}
EXCLUDES = {
    Feature.POOLING: Feature.SPECULATION | Feature.SEARCHES | Feature.PROCESSORS | Feature.IMAGES | Feature.ADAPTERS,
    Feature.ROUTER: Feature.PROCESSORS,
}
# What the features change in a scenario, in this order. The other two are part of its model.
CHANGES = {
    Feature.ROUTER: as_cluster,
    Feature.POOLING: as_pooling,
    Feature.SEARCHES: with_searches,
    Feature.PROCESSORS: with_processors,
    Feature.IMAGES: with_images,
    Feature.ADAPTERS: with_adapters,
    Feature.ATTENTION_DP: with_attention_dp,
    Feature.TRAINER: with_a_trainer,
}


def features_of(seed):
    features = NOTHING
    for feature, share in SHARES.items():
        if random.Random(f"has {feature.name} {seed}").random() < share:
            features |= feature
    for feature, excluded in EXCLUDES.items():
        if feature in features:
            features &= ~excluded
    return features


def seeds_with(features, count):
    """The first seeds that have these features, and perhaps others."""
    return itertools.islice((seed for seed in itertools.count() if features in features_of(seed)), count)


def draw(seed):
    features = features_of(seed)
    scenario = draw_scenario(seed, Feature.SPECULATION in features, Feature.RECURRENT in features)
    for feature, change in CHANGES.items():
        if feature in features:
            scenario = change(scenario)
    return scenario


def run(scenario, log=None):
    """Returns the number of messages and the marks reached. Raises if anything went wrong."""

    async def main():
        simulation = (SimulatedCluster if scenario.servers else SimulatedEngine)(scenario, log)
        await simulation.run_scenario()
        return simulation.totals()

    try:
        with stable_trio(scenario.seed):
            return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    except ExceptionGroup as group:
        # The first error stops the engine, and its clients then complain of that.
        raise min(_errors_in(group), key=lambda error: "has shut down" in str(error)) from None


def _errors_in(group):
    for error in group.exceptions:
        yield from _errors_in(error) if isinstance(error, ExceptionGroup) else [error]


def simulate(seed, log=None):
    try:
        return run(draw(seed), log)
    except Exception as error:
        error.add_note(f"Replay it with: make simulate SEED={seed}")
        raise


@functools.cache
def marks_of(seed):
    """Tests share these runs, so none may call this while a bug is planted."""
    _, marks = simulate(seed)
    return frozenset(marks)
