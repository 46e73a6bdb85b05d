"""Attention data parallelism in the simulator: where sequences go, and that no rank can hold up the group for ever."""

import math

import pytest
import trio

from actors_engine.actors.attention_dp.coordinator import Coordinator
from actors_engine.actors.cluster.transfers import Transfers
from actors_engine.actors.workers.ranks.group import RankGroup
from actors_engine.protocol import messages as m
from actors_engine.protocol.constraints import Grammar
from actors_engine.protocol.marks import Mark
from actors_engine.protocol.messages import BeamSearch, Generate, Prompt, Submit
from actors_engine.protocol.sampling import Sampling
from simulation.engine import SimulatedEngine
from simulation.planting import plant
from simulation.scenario import POISONOUS, Client, Fault, plain_scenario
from simulation.seeds import run


def on_three_ranks(**options):
    cache = {"max_tokens": 512, "tokens_per_block": 4}
    return plain_scenario(tp_size=3, enable_attention_dp=True, kv_cache_config=cache, **options)


def client(*tokens, max_tokens=20, seed=0, arrives=0.0, **handling):
    return Client([Submit(0, Prompt(tokens), Generate(max_tokens, Sampling(seed=seed)), **handling)], arrives)


async def placed(engine, clients):
    """Sends them at once, and returns how many of their sequences each rank has got."""
    before = [len(rank.submitted) for rank in engine.checker.ranks]
    streams = [engine.clients.open(each.submits) for each in clients]
    for stream in streams:
        async for _ in stream:
            pass
    return [len(rank.submitted) - count for rank, count in zip(engine.checker.ranks, before, strict=True)]


async def test_a_sequence_goes_to_the_rank_with_the_most_room(autojump_clock):
    async with SimulatedEngine(on_three_ranks()).started() as engine:
        short = [client(token, token) for token in range(6)]
        assert await placed(engine, [client(*[7] * 40), *short]) == [1, 3, 3]


async def test_a_sequence_goes_to_the_rank_that_has_its_prefix(autojump_clock):
    async with SimulatedEngine(on_three_ranks()).started() as engine:
        assert await placed(engine, [client(*[token] * 9) for token in range(3)]) == [1, 1, 1]
        assert await placed(engine, [client(*[2] * 9, token) for token in range(3)]) == [0, 0, 3]
        assert engine.statistics().counters.reused_tokens >= 3 * 9
        assert await placed(engine, [client(*[5] * 9, token) for token in range(3)]) == [3, 0, 0]  # not cached yet


async def test_a_common_prefix_does_not_bring_all_to_one_rank(autojump_clock):
    async with SimulatedEngine(on_three_ranks()).started() as engine:
        assert await placed(engine, [client(*[1] * 9, seed=seed) for seed in range(24)]) == [8, 8, 8]


async def test_the_beams_of_a_search_stay_on_one_rank(autojump_clock):
    search = Submit(0, Prompt((1, 2)), Generate(6, beams=BeamSearch("search", width=3, candidates=6)))
    async with SimulatedEngine(on_three_ranks()).started() as engine:
        assert await placed(engine, [Client([search])]) == [1 + 5 * 3, 0, 0]


async def test_each_rank_runs_a_batch_of_its_own(autojump_clock):
    async with SimulatedEngine(on_three_ranks(max_batch_size=2)).started() as engine:
        for token in range(8):
            engine.clients.open(client(token, max_tokens=80).submits)
        await trio.sleep(0.2)
        now = engine.statistics()
        assert (now.running, now.waiting, now.blocks) == (6, 2, 3 * 512 // 4)


def test_a_pull_that_has_waited_for_a_new_runner_has_a_deadline():
    scenario = on_three_ranks(cache_transceiver_config={"backend": "DEFAULT"})
    coordinator = Coordinator(scenario.config)
    transfers = Transfers(scenario.config)
    (submit,) = client(*[1] * 9, source=m.KvSource("peer", 1, "lease", 9)).submits
    for message in (m.RunnerUp(1, scenario.layout), m.RunnerLost("it died"), submit, m.RunnerUp(2, scenario.layout)):
        for address, sent in coordinator.handle(message, now=0.0):
            if address is m.Address.TRANSFERS:
                transfers.handle(sent, now=0.0)
    assert coordinator.ranks[0].cache.leases.pulls()
    assert transfers.deadline < math.inf


THREE = [client(1, 2), client(3, 4), client(5, 6)]
GUIDED = [client(token, grammar=Grammar("regex", "a")) for token in range(2)]
# The clients, the faults, and what must have happened.
TROUBLES = {
    "an idle rank": ([client(1, 2)], [], Mark.RANK_IDLED),
    "a lagging rank": (THREE, [Fault(0.05, "lag")] * 2, Mark.RANK_IDLED),
    "a dying rank": (THREE, [Fault(0.05, "die")], Mark.RUNNER_DIED),
    "a frozen rank": ([*THREE[:2], client(7, arrives=1.0)], [Fault(0.05, "freeze")], Mark.RUNNER_STALLED),
    "a fatal request": ([client(*[1] * 40), client(2, seed=POISONOUS)], [], Mark.RANKS_TOOK_TURNS),
    "grammars": ([*GUIDED, client(3, arrives=0.3)], [], Mark.GRAMMAR_REUSED),
    "a pause": (THREE[:2], [Fault(0.05, "pause keep", "trainer")], Mark.RANK_IDLED),
}


def go_through(trouble):
    """The engine compares each outcome with the plain run, and checks that all has drained."""
    scenario = on_three_ranks(max_num_tokens=4)
    scenario.clients, scenario.faults, _ = TROUBLES[trouble]
    _, marks = run(scenario)
    return marks


@pytest.mark.parametrize("trouble", TROUBLES)
def test_the_group_gets_through(trouble):
    assert go_through(trouble)[TROUBLES[trouble][-1]]


# The trouble, a method, a piece of its source, what to put there instead, and the complaint that must follow.
PLANTED = {
    "wait until every rank has a plan": (
        "an idle rank",
        Coordinator._take_plans,
        "if not self.unsent or",
        "if len({rank for rank, _ in self.unsent}) < len(self.ranks) or",
        "did not drain",
    ),
    "leave an idle rank out of the step": (
        "an idle rank",
        RankGroup._divide,
        "dict(zip(self.ranks, cycle(plans)))",
        "{rank: plan for rank, plan in zip(self.ranks, plans) if plan.grants}",
        "a healthy runner was killed",
    ),
    "go on without a lagging rank": (
        "a lagging rank",
        RankGroup._once_all_have_replied,
        "    replies[rank] = reply",
        "    if isinstance(reply, m.StepDone):\n"
        "        return [m.StepDone(reply.step, ())] * 2 + [reply] if rank is self._leader else []\n"
        "    replies[rank] = reply",
        "did not drain",
    ),
    "keep the plans for a group that has died": (
        "a frozen rank",
        Coordinator._recover,
        "self.unsent.clear()",
        "pass",
        "did not drain",
    ),
    "wait for a step of a group that has died": (
        "a dying rank",
        Coordinator._recover,
        "self.in_flight.clear()",
        "pass",
        "did not drain",
    ),
    "tell only the ranks that were at work of a death": (
        "a fatal request",
        Coordinator._recover,
        "for rank in self.ranks:",
        "for rank in at_work:",
        "did not drain",
    ),
    "blame a request for another rank's": (
        "a fatal request",
        Coordinator._recover,
        "at_work != {rank}",
        "False",
        "an innocent request",
    ),
    "never run a suspect alone": (
        "a fatal request",
        Coordinator._take_plans,
        "any(rank.scheduler.suspects for rank in self.ranks)",
        "False",
        "going in circles",
    ),
    "pass on only one rank's request for masks": (
        "grammars",
        Coordinator._ask_for_masks,
        "if not (self.in_flight and self._masks_wanted):",
        "if not (self.in_flight and self.ranks[0] in self._masks_wanted):",
        "a healthy runner was killed",
    ),
    "pause as soon as one rank has": (
        "a pause",
        Coordinator._pass_on,
        "self._ranks_held == len(self.ranks)",
        "self._ranks_held == 1",
        "a rank is at work during a pause",
    ),
}


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught(monkeypatch, bug):
    trouble, *changes, complaint = PLANTED[bug]
    plant(monkeypatch, changes)
    monkeypatch.setattr("simulation.harness.MAX_MESSAGES", 1000)
    with pytest.raises(AssertionError, match=complaint):
        go_through(trouble)
