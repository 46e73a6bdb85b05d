"""From a seed to its run."""

import trio
import trio.testing

from support.order import repeatable_trio

from .adapters import with_adapters
from .attention_dp import with_attention_dp
from .beams import with_searches
from .cluster import SimulatedCluster
from .engine import SimulatedEngine
from .images import with_images
from .pooling import as_pooling
from .processors import with_processors
from .scenario import draw_cluster, draw_scenario, with_a_trainer


def draw(seed):
    """Even seeds speculate. Those that end in 8 or 9 have several engines behind a router.

    Those that end in 600 to 699 pool. Those that end in 700 to 999 have recurrent layers.
    A trainer visits every fifth thousand, from 1000 on.
    Those that end in 400 to 499 or 900 to 949 have logits processors, unless they have a router.
    In thousands that end in 4 or 6, some clients of the others search for beams.
    From 3000 on, the twenties and the seventies of each hundred have attention DP.
    From 2000 on, those that end in 200 to 299 or 800 to 899 have images.
    From 500 on, the second half of each hundred has adapters.
    """
    scenario = draw_cluster(seed) if seed % 10 >= 8 else draw_scenario(seed)
    if 600 <= seed % 1000 < 700:
        scenario = as_pooling(scenario)
    elif (400 <= seed % 1000 < 500 or 900 <= seed % 1000 < 950) and not scenario.servers:
        scenario = with_processors(scenario)
    elif seed // 1000 % 10 in (4, 6):
        scenario = with_searches(scenario)
    if seed >= 2000 and seed // 100 % 10 in (2, 8):
        scenario = with_images(scenario)
    if seed % 1000 >= 500 and seed % 100 >= 50:
        scenario = with_adapters(scenario)
    if seed >= 3000 and seed // 10 % 5 == 2:
        scenario = with_attention_dp(scenario)
    return with_a_trainer(scenario) if seed // 1000 % 5 == 1 else scenario


def simulate(seed, log=None):
    """Returns the number of messages and the marks reached. Raises if anything went wrong."""

    async def main():
        scenario = draw(seed)
        simulation = (SimulatedCluster if scenario.servers else SimulatedEngine)(scenario, log)
        await simulation.run_scenario()
        return simulation.totals()

    try:
        with repeatable_trio(seed):
            return trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0))
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        error.add_note(f"Replay it with: make simulate SEED={seed}")
        raise error from None
