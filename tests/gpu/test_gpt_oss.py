"""gpt-oss as it is published, with its experts in MXFP4. `test_models.py` has it in 16 bits."""

import json

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from actors_engine import ConfigError, SamplingParams
from actors_engine.gpu.check.effort import Effort
from actors_engine.gpu.check.shapes import model_shapes
from actors_engine.gpu.check.suite import list_checks, run_check
from actors_engine.gpu.kernels import load_kernels
from actors_engine.gpu.weights.quantised import INT8, unpack
from actors_engine.gpu.weights.rounding import quantise
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.protocol.marks import Mark
from actors_engine.protocol.parallel import Shard
from actors_engine.server.checkpoint.reading import read_config_only
from support import oracle, tiny
from support.edited import ignored_lines, with_config
from support.kernels import TESTED
from support.local import PLAINEST, generate, generate_in_waves, random_prompt
from support.quantised import rewritten, tensors_of
from support.steering import repeating
from support.trained import CAPTURED, Eagle3

SCORED = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=3, prompt_logprobs=3)
MXFP4 = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"]}
CROWDED = {"max_num_tokens": 24, "kv_cache_config": {"max_tokens": 512, "tokens_per_block": 4}}


@pytest.fixture(scope="module")
def published(checkpoint, tmp_path_factory):
    """The checkpoint, and a twin with the floats that transformers makes of its experts."""
    torch.manual_seed(tiny.SEED)
    original = checkpoint("gpt-oss-even")
    packed = tensors_of(original)
    unpacked = dict(packed)
    for name in [name for name in packed if name.endswith("_proj")]:
        experts, inputs, outputs = packed.pop(name).shape
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = packed[f"{name}_scales"] = torch.randint(120, 124, blocks.shape[:3], dtype=torch.uint8)
        unpacked[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    config = json.loads((original / "config.json").read_text())
    del config["dtype"]
    config |= {"quantization_config": MXFP4, "experts_per_token": 3, "initial_context_length": 128}
    root = tmp_path_factory.mktemp("gpt-oss")
    return rewritten(original, root / "packed", packed, config), rewritten(original, root / "unpacked", unpacked)


def worst_error(model, judge, **options):
    (result,) = generate(model, [(random_prompt(60), SCORED)], dtype="float32", **options).results
    tokens, reported = oracle.scored_positions(result)
    return oracle.errors(reported, oracle.logprobs(judge, tokens)).max()


@pytest.mark.parametrize(
    "layout",
    [{}, {"tp_size": 2, "ep_size": 1}, pytest.param({"tp_size": 4, "ep_size": 2}, marks=pytest.mark.slow)],
    ids=["whole", "cut through a group", "four ranks"],
)
def test_mxfp4_agrees_with_transformers_and_nothing_is_ignored(published, layout, caplog):
    assert worst_error(*published, **layout) < 1e-3
    assert ignored_lines(caplog) == []


def test_experts_in_16_bits_are_divided_and_rounded_along_their_inputs(checkpoint, tmp_path):
    model = checkpoint("gpt-oss-even")
    tensors = {name: tensor.float() for name, tensor in tensors_of(model).items()}
    for name, tensor in tensors.items():
        if name.endswith("_proj"):
            tensor.copy_(torch.stack([unpack(quantise(matrix.T, INT8)).T for matrix in tensor]))
        elif name.endswith(("_proj.weight", "embed_tokens.weight", "lm_head.weight")):
            tensor.copy_(unpack(quantise(tensor, INT8)))
    rounded = rewritten(model, tmp_path / "rounded", tensors)
    assert worst_error(model, rounded, quantization="int8", tp_size=2, ep_size=1, kernels="reference") < 1e-3


@pytest.mark.parametrize("layout", [{}, pytest.param({"tp_size": 2, "ep_size": 2}, marks=pytest.mark.slow)], ids=str)
def test_chunks_reuse_and_an_eagle_change_no_bit(published, tmp_path, layout):
    torch.manual_seed(tiny.SEED)
    eagle = Eagle3(hidden_size=96, target_hidden_size=96)
    eagle.fc = torch.nn.Linear(len(CAPTURED) * 96, 96, bias=False)
    eagle.save(tmp_path / "eagle")
    drafter = {"decoding_type": "Eagle3", "speculative_model": str(tmp_path / "eagle")}
    drafter["eagle3_layers_to_capture"] = CAPTURED
    sampled = SamplingParams(max_tokens=10, ignore_eos=True, logprobs=2, temperature=0.9, seed=1)
    first = [(random_prompt(70), sampled), ("a", repeating("a", 30, logprobs=2))]
    second = [(random_prompt(70) + random_prompt(5), sampled)]

    run = generate_in_waves(published[0], [first, second], speculative_config=drafter, **CROWDED | layout)
    assert run.outputs == generate(published[0], first + second, **PLAINEST | layout).outputs
    assert run.runtime.input_processor.model.dtype == "bfloat16"  # which config.json does not say
    assert run.marks[Mark.HIT] and run.marks[Mark.WINDOW_SLID]
    assert any(delta.accepted for delta in run.deltas) and any(delta.accepted < delta.drafted for delta in run.deltas)


def test_the_check_of_a_device_covers_sinks_biases_and_the_clamp(published):
    config = EngineConfig(model=str(published[0]))
    shapes = model_shapes(read_config_only(config), config, Shard())
    assert shapes.expert_biases and shapes.activation.limit == 1.5
    checks = list_checks(
        load_kernels(TESTED, torch.bfloat16, 1), shapes, Effort(batch_sizes=(17,), context=40, window=20, neighbours=1)
    )
    for name in ("attention, 4/2 heads of 16, sinks, window", "experts, 3 of 6, MXFP4 weights"):
        assert not run_check(name, checks[name], promised=True).failed


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"hidden_act": "gelu"}, "hidden_act is 'gelu'"), ({"swiglu_limit": 0}, "in swiglu_limit")],
)
def test_a_config_that_cannot_be_computed_is_refused(published, tmp_path, fields, cause):
    with pytest.raises(ConfigError, match=cause):
        read_config_only(EngineConfig(model=str(with_config(published[0], tmp_path / "model", **fields))))
