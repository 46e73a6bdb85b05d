"""Each way to divide a model agrees with one device within rounding, and with itself bit for bit."""

import json
import runpy
from pathlib import Path

import pytest
import torch
import transformers

from actors_engine import ConfigError, GuidedDecodingParams, SamplingParams
from actors_engine.gpu.blueprint import Blueprint
from actors_engine.gpu.kernels.weighing import Weighing
from actors_engine.gpu.parallel import peers
from actors_engine.gpu.weights import tensors as weights
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.marks import Mark
from actors_engine.protocol.parallel import Shard
from actors_engine.server.checkpoint.reading import read_checkpoint
from support import oracle
from support.cluster import all_blocks_return, lender, routed
from support.local import PLAINEST, complete, generate, local_runtime, random_prompt
from support.quantised import modelopt
from support.steering import repeating
from support.trained import words

pytestmark = pytest.mark.slow

SCORED = SamplingParams(max_tokens=4, logprobs=3, prompt_logprobs=3, ignore_eos=True)
JOBS = [
    (random_prompt(70)[:shared] + random_prompt(unique, shared), SamplingParams(**style, logprobs=2, ignore_eos=True))
    for shared, unique, style in [
        (70, 3, {"max_tokens": 14}),
        (0, 9, {"max_tokens": 14, "temperature": 1.0, "seed": 1, "n": 2, "prompt_logprobs": 1}),
        (45, 20, {"max_tokens": 14, "temperature": 0.8, "seed": 2, "top_p": 0.9}),
    ]
]
CROWDED = {"max_num_tokens": 24, "kv_cache_config": {"max_tokens": 104, "tokens_per_block": 4}}
CROWDED |= {"cuda_graph_config": {"enable_padding": True}, "num_threads": 1}


@pytest.fixture(autouse=True)
def both_kinds_of_sum(monkeypatch):
    """A row by itself is summed in one exchange, and a chunk in two."""
    monkeypatch.setattr(peers, "SMALL", 200)


def worst_error(model, judge, **layout):
    (result,) = generate(model, [(random_prompt(40), SCORED)], dtype="float32", **layout).results
    tokens, reported = oracle.scored_positions(result)
    return oracle.errors(reported, oracle.logprobs(judge, tokens)).max()


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param("llama-even", {"tp_size": 4}, marks=pytest.mark.soak),
        ("gemma3-even", {"tp_size": 2, "pp_size": 2}),
        ("mixtral-even", {"tp_size": 4, "ep_size": 2}),
        ("qwen3-moe-even", {"tp_size": 2, "moe_tensor_parallel_size": 1}),
    ],
)
def test_a_layout_is_right_and_keeps_its_bits(checkpoint, name, layout):
    model = checkpoint(name)
    assert worst_error(model, model, **layout) < 1e-3
    crowded = generate(model, JOBS, **CROWDED | layout)
    assert crowded.outputs == generate(model, JOBS, **PLAINEST | layout).outputs
    assert crowded.marks[Mark.HIT] and any(len(step.grants) > 1 for step in crowded.steps)


def test_experts_that_are_stored_together_are_divided_too(checkpoint, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint("qwen3-moe-even"))
    model.save_pretrained(tmp_path, save_original_format=False)
    assert b"experts.gate_up_proj" in (tmp_path / "model.safetensors").read_bytes()
    assert worst_error(tmp_path, tmp_path, tp_size=4, ep_size=2, tokenizer=checkpoint()) < 1e-3


@pytest.mark.soak
def test_a_quantised_deepseek_drafts_on_four_ranks(r1):
    (packed, unpacked), layout = r1, {"tp_size": 4, "ep_size": 2}
    assert worst_error(packed, unpacked, **layout) < 1e-3
    jobs = [*JOBS, ("a", repeating("a", 6, logprobs=2))]
    drafted = generate(packed, jobs, speculative_config={"decoding_type": "MTP"}, **CROWDED | layout)
    assert drafted.outputs == generate(packed, jobs, **PLAINEST | layout).outputs
    assert any(delta.accepted for delta in drafted.deltas)


@pytest.mark.parametrize("kind", ["MTP", "Eagle3", "NGram", "DraftTarget"])
def test_a_pipeline_speculates_and_changes_no_bit(family, kind):
    guided = {"guided_decoding": GuidedDecodingParams(regex="([a-z]+ ){6}")}
    # The first two prompts fit the pool together, and neither can finish while the other is in it.
    styles = [{"ignore_eos": True}, {"ignore_eos": True, "temperature": 0.9, "seed": 1, "n": 2}]
    styles.append(guided if kind == "MTP" else {"stop": ["jo"]})
    jobs = [(words(6, at), SamplingParams(max_tokens=40, logprobs=1, **style)) for at, style in enumerate(styles)]
    staged = generate(family.folder, jobs, pp_size=2, speculative_config=family.options(kind), **CROWDED)
    assert staged.outputs == generate(family.folder, jobs, **PLAINEST).outputs
    drafted, accepted = (sum(getattr(delta, name) for delta in staged.deltas) for name in ("drafted", "accepted"))
    assert accepted > drafted / 3 and staged.marks[Mark.PREEMPTED]


@pytest.mark.parametrize("kind", ["Eagle3", "DraftTarget"])
def test_small_drafters_stay_whole_beside_a_divided_model(family, kind):
    jobs = [(words(6), SamplingParams(max_tokens=30, ignore_eos=True, logprobs=1))]
    drafted = generate(family.folder, jobs, tp_size=2, speculative_config=family.options(kind))
    assert drafted.outputs == generate(family.folder, jobs, tp_size=2, **PLAINEST).outputs
    assert sum(delta.accepted for delta in drafted.deltas) > 10


@pytest.mark.parametrize(
    ("name", "context", "generation"),
    [
        ("llama-even", {"tp_size": 4}, {}),
        ("llama-even", {}, {"tp_size": 4}),
        ("gemma3-even", {"tp_size": 2}, {"pp_size": 3}),
    ],
)
async def test_servers_of_different_layouts_hand_over(checkpoint, caplog, name, context, generation):
    model, job = checkpoint(name), (random_prompt(90), SamplingParams(max_tokens=6, logprobs=3, ignore_eos=True))
    servers = [lender(model, dtype="float32", **layout) for layout in (context, generation)]
    async with routed(servers[:1], servers[1:]) as router:
        (result,) = await complete(router, [job])
        await all_blocks_return(*servers)
    assert [grant.end - grant.start for step in servers[1].runner.steps for grant in step.grants] == [1] * 5
    expected = oracle.logprobs(model, job[0] + result.outputs[0].token_ids)[89:]
    scores = [
        (at, token, score.logprob) for at, top in enumerate(result.outputs[0].logprobs) for token, score in top.items()
    ]
    assert oracle.errors(scores, expected).max() < 1e-3
    assert "tokens may depend on where a request runs" in caplog.text


async def test_servers_of_one_layout_hand_over_to_the_bit(r1):
    options = {"tp_size": 2, "pp_size": 2, "speculative_config": {"decoding_type": "MTP"}}
    servers = [lender(r1[0], **options) for _ in range(2)]
    async with routed(servers[:1], servers[1:]) as router:
        results = await complete(router, JOBS)
    async with (alone := local_runtime(r1[0], tp_size=2, **PLAINEST)).open():
        assert [result.outputs for result in results] == [result.outputs for result in await complete(alone, JOBS)]
    assert servers[1].system.transfers.traffic.received_bytes and not servers[1].system.marks[Mark.PULL_FAILED]


def blueprint(rank, **options):
    config = parse_options(EngineConfig, options)
    rank_peers = peers.Peers(Shard.of_rank(rank, config))
    return Blueprint(read_checkpoint(config)[0], config, Weighing(torch.bfloat16), rank_peers, lambda _: None)


def test_a_rank_reads_only_its_shard(checkpoint, monkeypatch):
    def counted(entry, *index):
        tensor = read(entry, *index)
        elements[0] += tensor.numel() * ("_proj.weight" in entry.name)
        return tensor

    read, elements = weights.FileTensor.read, [0]
    monkeypatch.setattr(weights.FileTensor, "read", counted)
    generate(checkpoint("llama-even"), [])
    whole, elements[0] = elements[0], 0
    generate(checkpoint("llama-even"), [], tp_size=2, pp_size=2)
    assert elements[0] == whole > 0


@pytest.mark.soak
def test_deepseek_r1_plans_onto_eight_ranks(tmp_path):
    shape = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/shapes.py"))["DEEPSEEK_V3"]
    declared = modelopt("NVFP4", exclude_modules=["*.self_attn*", "model.layers.61*"])
    (tmp_path / "config.json").write_text(json.dumps(shape | {"num_nextn_predict_layers": 1}))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(declared))
    options = {"model": str(tmp_path), "load_format": "dummy", "speculative_config": {"decoding_type": "MTP"}}
    sizes = [blueprint(rank, tp_size=8, ep_size=8, **options).weigh() / 2**30 for rank in (0, 7)]
    assert [round(size, 1) for size in sizes] == [52.3, 52.3]
    assert round(blueprint(7, tp_size=8, ep_size=8, enable_attention_dp=True, **options).weigh() / 2**30, 1) == 73.0


@pytest.mark.parametrize(
    ("name", "options", "complaint"),
    [
        ("llama-even", {"tp_size": 3}, "tp_size 3 does not divide the model's 4 heads; use 1 or 2 or 4"),
        ("llama", {"tp_size": 2}, "intermediate size of 107; use 1, or pp_size"),
        ("llama", {"pp_size": 3}, "has 2 layers"),
        ("llama-even", {"tp_size": 2, "ep_size": 2}, "has no experts"),
        ("mixtral-even", {"tp_size": 4, "ep_size": 4}, "does not divide the model's 6 experts .* use 1 or 2$"),
        ("mixtral-even", {"ep_size": 2}, r"must be tp_size \(1\)"),
        ("llama-even", {"tp_size": 2, "deterministic": False}, "leave deterministic on"),
        ("mixtral-even", {"tp_size": 5, "enable_attention_dp": True}, "6 experts .* use tp_size 1 or 2 or 3 or 4 or 6"),
        ("qwen3.5-moe", {"tp_size": 6, "ep_size": 2, "enable_attention_dp": True}, "6 experts .* use 3 or 6$"),
    ],
)
def test_what_does_not_divide_is_refused_from_the_configuration(checkpoint, name, options, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read_checkpoint(parse_options(EngineConfig, {"model": str(checkpoint(name))}, options))


def test_too_few_gpus_are_refused(checkpoint, monkeypatch):
    monkeypatch.setattr("actors_engine.gpu.loading.choose_kernels", lambda *_: "cuda")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ConfigError, match="tp_size times pp_size is 2, but this host has 1 visible GPUs"):
        generate(checkpoint("llama-even"), [], tp_size=2)
