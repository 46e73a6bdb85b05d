"""Policies, one at a time, in the simulated engine."""

import json
import sys

import pytest
import trio

from actors_engine.actors.tracer import Tracer
from actors_engine.protocol.constraints import Grammar
from actors_engine.protocol.errors import OverloadedError
from actors_engine.protocol.marks import Mark
from actors_engine.protocol.messages import Generate, Prompt, Submit
from actors_engine.protocol.sampling import Sampling
from simulation.engine import SimulatedEngine
from simulation.processors import SECONDS
from simulation.scenario import BROKEN, POISONOUS, Client, plain_scenario


def client(length=4, max_tokens=10, seed=0, arrives=0.0, aborts_after=None, reads_every=0.0, salt="", **handling):
    submit = Submit(0, Prompt((1,) * length, salt), Generate(max_tokens, Sampling(seed=seed)), **handling)
    return Client([submit], arrives, aborts_after, reads_every)


async def visit_all(engine, clients):
    """Each client's outcome, and when it had read it. The engine checks each against the plain run."""
    results = [None] * len(clients)

    async def run_client(index):
        (outcome,) = await engine.run_client(clients[index])
        results[index] = outcome, trio.current_time()

    async with trio.open_nursery() as nursery:
        for index in range(len(clients)):
            nursery.start_soon(run_client, index)
    return results


@pytest.mark.parametrize(("disabled", "depth"), [(False, 2), (True, 1)])
async def test_the_next_step_is_planned_while_this_one_runs(autojump_clock, disabled, depth):
    async with SimulatedEngine(plain_scenario(disable_overlap_scheduler=disabled)).started() as engine:
        engine.clients.open(client().submits)
        await trio.sleep(0.0005)
        assert len(engine.scheduler.in_flight) == depth


@pytest.mark.parametrize(("policy", "preempts"), [("MAX_UTILIZATION", True), ("GUARANTEED_NO_EVICT", False)])
async def test_only_one_policy_preempts(autojump_clock, policy, preempts):
    pool = {"max_tokens": 64, "tokens_per_block": 4}
    scenario = plain_scenario(kv_cache_config=pool, scheduler_config={"capacity_scheduler_policy": policy})
    async with SimulatedEngine(scenario).started() as engine:
        await visit_all(engine, [client(max_tokens=28, seed=seed) for seed in range(6)])
        assert bool(engine.marks[Mark.PREEMPTED]) == preempts
        assert max(len(step.grants) for step in engine.runners.steps) == (6 if preempts else 2)


async def test_priority_goes_first(autojump_clock):
    async with SimulatedEngine(plain_scenario(max_batch_size=1)).started() as engine:
        queue = [client(arrives=0.001 * (i + 1), priority=priority) for i, priority in enumerate([0.2, 0.5, 0.9])]
        _, low, middle, high = (time for _, time in await visit_all(engine, [client(), *queue]))
        assert high < middle < low


async def test_priority_starves_nobody(autojump_clock):
    engine = SimulatedEngine(plain_scenario(max_batch_size=1))
    engine.check = lambda *_: None  # with a queue this long, the invariants would take most of the time
    async with engine.started():
        flood = [client(max_tokens=40, arrives=0.35 * i, priority=1.0) for i in range(230)]  # faster than it is served
        (_, lowly), *others = await visit_all(engine, [client(arrives=5, priority=0.0), *flood])
        assert 60 < lowly < others[-20][1]


async def test_a_deadline_fires_while_nothing_else_happens(autojump_clock):
    async with SimulatedEngine(plain_scenario()).started() as engine:
        engine.runners.inject("freeze")
        began = trio.current_time()
        ((outcome, ended),) = await visit_all(engine, [client(timeout=3)])
        assert outcome.ending.reason == "timeout"
        assert ended - began == pytest.approx(3)


async def test_health_follows_progress(autojump_clock):
    async with SimulatedEngine(plain_scenario(stall_timeout=8)).started() as engine:
        engine.runners.inject("lag")
        engine.clients.open(client().submits)
        await trio.sleep(20)
        assert engine.supervisor.healthy
        assert not engine.runners.steps
        engine.runners.inject("freeze")
        await trio.sleep(5)
        assert not engine.supervisor.healthy
        await trio.sleep(10)
        assert engine.supervisor.healthy
        assert (engine.supervisor.epoch, engine.clients.streams) == (2, {})


@pytest.mark.parametrize("frozen", [True, False])
async def test_a_runner_with_only_a_transfer_in_hand_is_watched(autojump_clock, frozen):
    async with SimulatedEngine(
        plain_scenario(stall_timeout=8, cache_transceiver_config={"backend": "DEFAULT"})
    ).started() as engine:
        await visit_all(engine, [client(max_tokens=1, lease="kept for a peer")])
        if frozen:
            engine.runners.inject("freeze")
        await trio.sleep(9.5)
        assert engine.supervisor.epoch == 1 + frozen
        assert engine.marks[Mark.RUNNER_PROBED] and not engine.marks[Mark.TRANSFER_TIMED_OUT]


@pytest.mark.parametrize(("seed", "cause"), [(POISONOUS, "failed 3 times"), (BROKEN, "NaN")])
async def test_a_request_that_keeps_failing_ends_alone(autojump_clock, seed, cause):
    async with SimulatedEngine(plain_scenario()).started() as engine:
        crowd = [client(max_tokens=30), client(max_tokens=30, seed=1), client(seed=seed, arrives=0.05)]
        *others, (cursed, _) = await visit_all(engine, crowd)
        assert cause in cursed.ending.cause
        assert [outcome.ending.reason for outcome, _ in others] == ["length", "length"]


async def test_a_suspect_with_a_slow_processor_holds_up_nobody(autojump_clock, monkeypatch):
    monkeypatch.setitem(SECONDS, "very slow", [100])
    (submit,) = client(max_tokens=2, processor="very slow").submits
    slow = Client([submit.with_sampling(has_processors=True)])
    async with SimulatedEngine(plain_scenario()).started() as engine, trio.open_nursery() as nursery:
        nursery.start_soon(engine.run_client, slow)
        await trio.sleep(0.0005)
        engine.runners.inject("die")
        ((_, finished),) = await visit_all(engine, [client(arrives=2)])
        assert finished < 10 and engine.marks[Mark.RETRIED_ALONE]


async def test_a_client_that_leaves_frees_its_blocks_within_two_steps(autojump_clock):
    async with SimulatedEngine(plain_scenario()).started() as engine:
        stream = engine.clients.open(client(max_tokens=80).submits)
        await trio.sleep(0.2)
        steps = len(engine.runners.steps)
        stream.abort()
        await trio.sleep(1)
        assert len(engine.runners.steps) - steps <= 2
        engine.checker.drained(runner_is_back=True)


async def test_a_reader_that_never_reads_holds_up_nobody(autojump_clock):
    async with SimulatedEngine(plain_scenario()).started() as engine:
        unread = engine.clients.open(client(max_tokens=80, salt="unshared").submits)
        await visit_all(engine, [client(max_tokens=90)])
        engine.checker.drained(runner_is_back=True)
        ((_, everything),) = await anext(unread)
        assert len(everything.tokens) == 80


async def test_the_queue_is_bounded(autojump_clock):
    async with SimulatedEngine(plain_scenario(max_batch_size=2, max_queue_size=3)).started() as engine:
        engine.clients.open(client().submits * 4)
        with pytest.raises(OverloadedError):
            engine.clients.open(client().submits * 2)
        engine.clients.open(client().submits)


@pytest.mark.slow
async def test_a_steps_cost_does_not_grow_with_the_queue(autojump_clock):
    """Counted in calls, which unlike seconds do not depend on the machine."""

    async def calls_per_step(waiting):
        engine = SimulatedEngine(
            plain_scenario(max_batch_size=8, max_queue_size=waiting, kv_cache_config={"max_tokens": 512})
        )
        engine.check = lambda *_: None
        async with engine.started():
            engine.clients.open(client(length=40, max_tokens=50).submits * waiting)
            await trio.sleep(0.1)
            steps = len(engine.runners.steps)
            calls = 0

            def count(frame, event, _):
                nonlocal calls
                calls += "trio" not in frame.f_code.co_filename and "simulation" not in frame.f_code.co_filename

            sys.setprofile(count)
            await trio.sleep(3)
            sys.setprofile(None)
            assert len(engine.scheduler.waiting) > waiting - 60
            return calls / (len(engine.runners.steps) - steps)

    assert await calls_per_step(10_000) < 1.05 * await calls_per_step(100)


async def test_the_trace_shows_states_and_steps(autojump_clock):
    written = []
    tracer = Tracer(written.append)
    async with (
        SimulatedEngine(plain_scenario(trace="on"), tracer=tracer).started() as engine,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(engine.run_client, client(max_tokens=20))
        await trio.sleep(0.1)
        engine.runners.inject("die")
    tracer.close()
    events = json.loads(b"".join(written))
    assert [e["name"] for e in events if e["ph"] == "B"] == ["waiting", "running", "waiting", "running"]
    assert [e["args"]["until"] for e in events if e["ph"] == "E"] == ["admit", "runner lost", "admit", "end"]
    assert sum(e["ph"] == "X" for e in events) == 20


async def test_a_fetch_from_the_host_tier_holds_up_no_step(autojump_clock):
    cache = {"max_tokens": 160, "tokens_per_block": 4, "host_cache_size": 2**16}
    async with SimulatedEngine(plain_scenario(kv_cache_config=cache, max_num_tokens=16)).started() as engine:
        for token in range(1, 6):
            await engine.run_client(Client([Submit(0, Prompt((token,) * 40), Generate(1))]))
        await trio.sleep(10)
        engine.runners.swap_seconds = [5]
        (_, bystander), (fetched, later) = await visit_all(
            engine, [client(max_tokens=20), client(length=40, arrives=0.05)]
        )
        assert fetched.cached_tokens == 39
        assert bystander < later - 4


async def test_a_slow_compile_or_a_late_mask_holds_up_nobody_for_long(autojump_clock):
    async with SimulatedEngine(plain_scenario()).started() as engine:
        engine.workers["compiler"].compile_seconds = [5]
        engine.workers["matcher"].mask_seconds = [2]
        guided = client(max_tokens=3, grammar=Grammar("regex", "a"))
        began = trio.current_time()
        (_, slow), (_, first), (_, second) = await visit_all(
            engine, [guided, client(), client(max_tokens=60, arrives=6.8)]
        )
        assert first - began < 0.5
        assert second - began < 8.2 < 11 < slow - began
        assert engine.marks[Mark.MASK_LATE] == 2


async def test_only_so_many_unused_grammars_are_kept(autojump_clock):
    async with SimulatedEngine(plain_scenario()).started() as engine:
        for text in [*range(100), 99, 0]:
            await engine.run_client(client(max_tokens=1, grammar=Grammar("regex", str(text))))
        assert (len(engine.guide.entries), engine.marks[Mark.GRAMMAR_REUSED]) == (65, 1)


def drafting(draft_accuracy, **options):
    scenario = plain_scenario(
        positions=400,
        kv_cache_config={"max_tokens": 2**15},
        speculative_config={"decoding_type": "MTP", "max_draft_len": 4} | options,
    )
    scenario.draft_accuracy = draft_accuracy
    return SimulatedEngine(scenario).started()


async def test_right_drafts_save_steps_and_the_next_step_is_still_planned_ahead(autojump_clock):
    async with drafting("right") as engine:
        stream = engine.clients.open(client(max_tokens=101).submits)
        await trio.sleep(0.05)
        assert len(engine.scheduler.in_flight) == 2
        await trio.sleep(5)
        ((_, reply),) = await anext(stream)
        assert (len(engine.runners.steps), len(reply.tokens), reply.drafted, reply.accepted) == (21, 101, 80, 80)


async def test_drafting_pauses_while_it_does_not_pay_and_comes_back_when_it_does(autojump_clock):
    async with drafting("wrong", decoding_type="DraftTarget") as engine:
        stream = engine.clients.open(client(max_tokens=390).submits)
        await trio.sleep(2)
        ((_, wrong),) = await anext(stream)
        engine.scenario.draft_accuracy = "right"
        await trio.sleep(5)
        ((_, right),) = await anext(stream)
        assert 0 == wrong.accepted < wrong.drafted < len(wrong.tokens) / 4
        assert right.accepted > len(right.tokens) / 2


async def test_a_larger_batch_drafts_less_and_beyond_max_concurrency_not_at_all(autojump_clock):
    async def drafts_per_token(batch, **options):
        async with drafting("random", **options) as engine:
            results = await visit_all(engine, [client(max_tokens=50, seed=seed) for seed in range(batch)])
            return sum(outcome.drafted for outcome, _ in results) / (50 * batch)

    alone = await drafts_per_token(1)
    crowded = await drafts_per_token(32)
    assert await drafts_per_token(32, max_concurrency=2) < 0.01 < crowded < alone / 2


async def test_a_step_is_offered_only_so_many_tokens_of_prompts(autojump_clock, monkeypatch):
    monkeypatch.setattr("actors_engine.actors.scheduler.scheduler.MAX_ADMISSION_TOKENS", 10)
    async with SimulatedEngine(plain_scenario()).started() as engine:
        await visit_all(engine, [client(length=5, salt=str(salt)) for salt in range(8)])
        assert max(len(step.joins) for step in engine.runners.steps) == 2
