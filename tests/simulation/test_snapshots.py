"""What a model with recurrent layers computes again, and what its snapshots cost. Each output is the plain run's."""

import random

import pytest
import trio

from actors_engine.actors.cache.snapshots import MARK
from actors_engine.protocol.cache_kinds import CHANCE_OVERLAP
from actors_engine.protocol.marks import Mark
from actors_engine.protocol.messages import Generate, Prompt, Submit
from actors_engine.protocol.sampling import Sampling
from simulation.engine import SimulatedEngine
from simulation.scenario import VOCAB, Client, plain_scenario

STOP = 0
DRAFTS = 3
SPECULATION = [{}, *({"decoding_type": kind, "max_draft_len": DRAFTS} for kind in ("NGram", "MTP"))]


def start(pool=4096, speculation=None, reuse=True, **options):
    """A state is as large as 32 blocks, so regular snapshots lie beyond the end of these prompts."""
    cache = {"max_tokens": pool, "tokens_per_block": 8, "enable_block_reuse": reuse}
    scenario = plain_scenario(
        positions=1000, state_units=32, kv_cache_config=cache, speculative_config=speculation or {}, **options
    )
    scenario.draft_accuracy = "random"
    engine = SimulatedEngine(scenario)
    return engine.started()


def text(length, seed):
    """Its first token is its seed."""
    return (seed, *random.Random(seed).choices(range(1, VOCAB), k=length - 1))


async def ask(engine, tokens, max_tokens=4, stop_tokens=(), branch_points=(), choices=1):
    prompt = Prompt(tuple(tokens), branch_points=branch_points)
    tasks = [Generate(max_tokens, Sampling(stop_tokens=stop_tokens, choice=choice)) for choice in range(choices)]
    outcomes = await engine.run_client(Client([Submit(0, prompt, task) for task in tasks]))
    await trio.sleep(1)
    return outcomes


def snapshots(engine):
    nodes = [engine.cache.index.top]
    for node in nodes:
        nodes += node.children
    return [node for node in nodes if node.tokens[:1] == (MARK,)]


@pytest.mark.parametrize("speculation", SPECULATION, ids=lambda options: options.get("decoding_type"))
async def test_a_chat_goes_on_from_the_end_of_the_last_reply(autojump_clock, speculation):
    async with start(speculation=speculation, pool=8192) as engine:
        chat = ()
        for turn in range(1, 11):
            prompt = (*chat, *text(10, turn))
            (reply,) = await ask(engine, prompt, max_tokens=80, stop_tokens=(STOP,))
            assert reply.ending.reason == "stop"
            # A stop token is computed only if a step was already under way. Drafts keep the state a row behind.
            assert reply.cached_tokens == max(len(chat) - bool(speculation), 0)
            chat = (*prompt, *reply.tokens)


async def test_prompts_that_arrive_together_compute_what_they_share_twice(autojump_clock):
    system = text(200, 1)
    async with start(max_num_tokens=32) as engine:
        results = []

        async def one(seed):
            results.extend(await ask(engine, (*system, *text(20, seed))))

        async with trio.open_nursery() as nursery:
            for seed in range(2, 8):
                nursery.start_soon(one, seed)
        assert sorted(result.cached_tokens for result in results) == [0, 0, 200, 200, 200, 200]


async def test_a_chance_overlap_of_the_first_two_prompts_costs_the_others_little(autojump_clock):
    system = text(200, 1)
    questions = [(*text(3, 2), *text(20, 3)), (*text(3, 2), *text(20, 4)), text(20, 5), text(20, 6)]
    async with start() as engine:
        hits = [(await ask(engine, (*system, *question)))[0].cached_tokens for question in questions]
        assert hits == [0, 0, 203 - CHANCE_OVERLAP, 200]


@pytest.mark.parametrize("speculation", SPECULATION, ids=lambda options: options.get("decoding_type"))
async def test_choices_share_their_prompt(autojump_clock, speculation):
    async with start(speculation=speculation, max_num_tokens=32) as engine:
        choices = await ask(engine, text(100, 1), choices=4)
        assert sorted(choice.cached_tokens for choice in choices) == [0, 99, 99, 99]


async def test_snapshots_of_an_endless_chat_stay_within_the_pool(autojump_clock):
    async with start(pool=1536) as engine:
        layout = engine.scenario.layout
        chat = ()
        for turn in range(16):
            prompt = (*chat, *text(10, 1 + turn % 11))
            (reply,) = await ask(engine, prompt)
            assert reply.cached_tokens == max(len(chat) - 1, 0)
            assert len(snapshots(engine)) * layout.pages_per_state + layout.blocks(len(chat)) <= layout.pages
            chat = (*prompt, *reply.tokens)
        assert engine.cache.pool.evictions > 20


async def test_states_count_in_admission(autojump_clock):
    async with start(pool=3 * (32 + 2) * 8, reuse=False) as engine:
        await ask(engine, text(8, 1), choices=6)
        assert max(len(step.grants) for step in engine.runners.steps) == 3
        assert engine.marks[Mark.ADMISSION_REFUSED] and not engine.marks[Mark.PREEMPTED]


async def test_a_long_prompt_has_regular_snapshots(autojump_clock):
    scenario = plain_scenario(positions=400, state_units=2, kv_cache_config={"max_tokens": 1024, "tokens_per_block": 8})
    async with SimulatedEngine(scenario).started() as engine:
        document = text(300, 1)
        await ask(engine, document)
        (edited,) = await ask(engine, (*document[:250], STOP, *document[251:]))
        assert edited.cached_tokens == 3 * 64
