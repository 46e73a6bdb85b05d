"""Attention data parallelism on real models. It is right, and neither a request's rank nor the load changes a bit."""

from pathlib import Path

import pytest
import torch
import yaml

from actors_engine import SamplingParams
from actors_engine.actors.attention_dp.placement import Placement
from actors_engine.gpu.step.batch import Shape
from actors_engine.gpu.step.lockstep import agreed_shapes
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.layout import plan_layout
from actors_engine.protocol.marks import Mark
from actors_engine.server.checkpoint.reading import read_checkpoint
from support import images, oracle
from support.cluster import all_blocks_return, lender, routed
from support.local import PLAINEST, complete, generate, local_runtime, random_prompt
from support.pooling import TEXTS, pool_once, save_model
from support.steering import repeating
from support.trained import words

SCORED = random_prompt(40), SamplingParams(max_tokens=4, logprobs=3, prompt_logprobs=3, ignore_eos=True)
JOBS = [
    (
        random_prompt(length, seed),
        SamplingParams(max_tokens=10, logprobs=2, ignore_eos=True, temperature=1.0, seed=seed),
    )
    for seed, length in enumerate([70, 3, 9, 30, 17])
]
CROWDED = {"max_num_tokens": 24, "kv_cache_config": {"max_tokens": 104, "tokens_per_block": 4}}
CROWDED |= {"cuda_graph_config": {"enable_padding": True}, "num_threads": 1}


def on_ranks(count, **more):
    return {"tp_size": count, "ep_size": count, "enable_attention_dp": True} | more


def worst_error(result, judge):
    tokens, reported = oracle.scored_positions(result)
    return oracle.errors(reported, oracle.logprobs(judge, tokens)).max()


async def outputs_of(runtime, jobs):
    return [result.outputs for result in await complete(runtime, jobs)]


async def test_a_thousand_chats_finish_on_padded_batches_with_relaxed_drafts(r1):
    """A TensorRT-LLM user's own options. `test_ranks.py` has them on the command line, and on eight ranks."""
    sample = yaml.safe_load((Path(__file__).parents[1] / "samples/mtp-0.20.yaml").read_text())
    flags = {"max_batch_size": 128, "max_num_tokens": 163840, "max_seq_len": 163840, "num_threads": 1}
    flags |= {"kv_cache_config": {"max_tokens": 163840}}
    lengths = [12] * 190 + [1 + index % 3 for index in range(810)]
    jobs = [
        ("<think>" + words(1, index), SamplingParams(max_tokens=length, ignore_eos=True, seed=index))
        for index, length in enumerate(lengths)
    ]
    async with (runtime := local_runtime(r1[0], sample, flags, on_ranks(2))).open():
        outputs = await outputs_of(runtime, jobs[:190]) + await outputs_of(runtime, jobs[190:])
    assert [len(choice.token_ids) for (choice,) in outputs] == lengths
    padded = [done for done in runtime.runner.reports if 80 < len(done.deltas) < 100 == done.bucket]
    steps = [done.step for done in padded if any(delta.accepted for delta in done.deltas)]
    assert len(set(steps)) < len(steps), "no step was padded on both ranks"


@pytest.mark.slow
async def test_the_bits_depend_on_neither_the_rank_nor_the_load(r1, monkeypatch):
    """A token has terms on up to four ranks. A sum of only two would be the same in either order."""
    jobs = [SCORED, *JOBS, ("a", repeating("a", 6, logprobs=2))]
    layout = on_ranks(4, ep_size=2, dtype="float32")
    drafting = {"speculative_config": {"decoding_type": "MTP", "max_draft_len": 3}}
    async with (crowded := local_runtime(r1[0], CROWDED, layout, drafting)).open():
        together = await complete(crowded, jobs)
    assert worst_error(together[0], r1[1]) < 1e-3
    assert all(scheduler.steps for scheduler in crowded.system.schedulers) and crowded.system.marks[Mark.RANK_IDLED]
    assert any(delta.accepted for done in crowded.runner.reports for delta in done.deltas)

    async with (plain := local_runtime(r1[0], PLAINEST, layout)).open():
        for rank in range(4):
            monkeypatch.setattr(Placement, "choose", lambda self, _, rank=rank: self._ranks[rank])
            some = slice(None) if rank == 0 else slice(1)
            assert await outputs_of(plain, jobs[some]) == [result.outputs for result in together[some]]


@pytest.mark.soak
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gemma4-experts", on_ranks(3)),
        ("nemotron-3-latent", on_ranks(4, ep_size=2)),
        ("gpt-oss-even", on_ranks(2, ep_size=1)),
        ("qwen3.5-moe", on_ranks(3, pp_size=2)),
        ("mixtral-even", on_ranks(6)),
    ],
)
def test_other_families_are_right_and_keep_their_bits(checkpoint, name, layout):
    model = checkpoint(name)
    options = layout | {"dtype": "float32"}
    crowded = generate(model, [SCORED, *JOBS], **CROWDED | options | {"kv_cache_config": {"max_tokens": 4096}})
    assert worst_error(crowded.results[0], model) < 1e-3
    assert crowded.outputs == generate(model, [SCORED, *JOBS], in_turn=True, **PLAINEST | options).outputs


@pytest.mark.soak
def test_without_experts_each_rank_has_the_bits_of_one_device(checkpoint):
    """Nothing is split, so the number of ranks need not divide anything."""
    spread = generate(checkpoint(), JOBS, tp_size=2, enable_attention_dp=True, num_threads=1)
    assert all(scheduler.steps for scheduler in spread.runtime.system.schedulers)
    alone = generate(checkpoint(), JOBS, enable_attention_dp=True, **PLAINEST)
    assert spread.outputs == alone.outputs == generate(checkpoint(), JOBS, **PLAINEST).outputs


@pytest.mark.soak
async def test_blocks_go_from_any_rank_to_any_other(checkpoint):
    model = checkpoint("mixtral-even")
    layouts = on_ranks(2), on_ranks(2, pp_size=2)
    servers = [lender(model, num_threads=1, **layout) for layout in layouts]
    async with routed(servers[:1], servers[1:]) as router:
        handed_over = await outputs_of(router, JOBS)
        await all_blocks_return(*servers)
    async with (alone := local_runtime(model, PLAINEST, layouts[0])).open():
        assert handed_over == await outputs_of(alone, JOBS)
    assert all(cache.marks[Mark.LENT] for cache in servers[0].system.caches)
    assert all(cache.marks[Mark.PULLED] for cache in servers[1].system.caches)
    assert {grant.end - grant.start for step in servers[1].runner.steps for grant in step.grants} == {1}


@pytest.mark.soak
def test_every_rank_serves_logits_processors_and_returns_logits(checkpoint):
    def halve(req_id, logits, token_ids, stream_ptr, client_id):
        logits[..., len(token_ids[0]) % 2 :: 2] = -torch.inf

    asked = SamplingParams(max_tokens=6, ignore_eos=True, logits_processor=halve, return_generation_logits=True)
    jobs = [*((random_prompt(length), asked) for length in (5, 6)), JOBS[1]]
    together = generate(checkpoint("mixtral-even"), jobs, **CROWDED | on_ranks(3))
    alone = generate(checkpoint("mixtral-even"), jobs[:2], in_turn=True, **PLAINEST | on_ranks(3))
    assert all(scheduler.steps for scheduler in together.runtime.system.schedulers)
    for (prompt, _), (ours,), (plain,) in zip(jobs, together.outputs, alone.outputs, strict=False):
        assert all((token - length) % 2 for length, token in enumerate(ours.token_ids, len(prompt)))
        assert ours.token_ids == plain.token_ids and torch.equal(ours.generation_logits, plain.generation_logits)


@pytest.mark.soak
def test_embeddings_are_spread_over_the_ranks(checkpoint, tmp_path):
    save_model(tmp_path)
    spread, runtime = pool_once(tmp_path, "embed", TEXTS, tp_size=2, enable_attention_dp=True)
    assert torch.equal(spread, pool_once(tmp_path, "embed", TEXTS)[0])
    assert all(scheduler.steps for scheduler in runtime.system.schedulers)

    def with_experts(**options):
        return pool_once(checkpoint("mixtral-even"), "embed", TEXTS, runner="pooling", dtype="float32", **options)[0]

    spread = with_experts(max_num_tokens=24, **on_ranks(3))
    assert torch.equal(spread, with_experts(**PLAINEST | on_ranks(3)))
    torch.testing.assert_close(spread, with_experts(), atol=1e-4, rtol=0)


@pytest.mark.soak
def test_a_rank_encodes_the_images_of_its_own_requests(tmp_path):
    images.save("qwen3_vl_moe", tmp_path)
    files = [images.as_file(images.picture(40, 30, seed)) for seed in range(2)]
    jobs = [(images.with_images(f"{images.QWEN_PLACEHOLDER} is", file), SCORED[1]) for file in files]
    with images.decode_in_this_process():
        together = generate(tmp_path, [*jobs, JOBS[0]], max_num_tokens=24, **on_ranks(3))
        assert together.outputs[:2] == generate(tmp_path, jobs, in_turn=True, **PLAINEST | on_ranks(3)).outputs
    assert all(scheduler.steps for scheduler in together.runtime.system.schedulers)
    assert together.outputs[0] != together.outputs[1]


def test_in_the_same_memory_eight_ranks_hold_eight_times_the_latent_cache(r1):
    def tokens(**options):
        config = parse_options(EngineConfig, {"model": str(r1[0]), "tp_size": 8, "ep_size": 8}, options)
        return plan_layout(read_checkpoint(config)[0], config, 2**28).tokens * config.attention_ranks

    assert tokens(enable_attention_dp=True) == 8 * tokens()


def test_ranks_that_all_decode_share_one_bucket():
    idle = Shape(0, 0, 0, 0)
    wanted = [Shape(8, 2, 8, 2, bucket=True, draft_depth=3), Shape(4, 4, 4, 4, bucket=True), idle]
    assert set(agreed_shapes(wanted, pads_decode=True)) == {Shape(16, 4, 16, 4, True, 3, (16,) * 3, (4,) * 3)}
    beside_a_prefill = agreed_shapes([*wanted, Shape(500, 9, 0, 0)], pads_decode=True)
    assert {(shape.rank_rows, shape.rank_sampled) for shape in beside_a_prefill} == {((8, 4, 1, 500), (2, 4, 1, 1))}
    assert agreed_shapes([idle] * 2, pads_decode=True) == [idle] * 2
