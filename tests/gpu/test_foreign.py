"""Models that have no file here: they agree with transformers, keep the engine's features, or are refused."""

import json
import re
import shutil

import pytest
import torch
import transformers

from actors_engine import LLM, ConfigError, GuidedDecodingParams, RequestError, SamplingParams
from actors_engine.gpu.models.foreign.decoder import ForeignDecoder, weigh_foreign
from actors_engine.gpu.weights.quantised import INT8, unpack
from actors_engine.gpu.weights.rounding import quantise
from actors_engine.protocol.config.engine import EngineConfig
from actors_engine.protocol.marks import Mark
from actors_engine.server.checkpoint.reading import read_checkpoint
from support import oracle, tiny
from support.edited import ignored_lines, with_config
from support.local import PLAINEST, generate, random_prompt
from support.quantised import rewritten, tensors_of

SCORED = SamplingParams(max_tokens=12, ignore_eos=True, logprobs=2, prompt_logprobs=2)
TOLERANCE = 1e-4  # of a logprob in float32
LONG_ROPE = tiny.rope("longrope", short_factor=[1.5] * 7, long_factor=[4.0] * 7, original_max_position_embeddings=128)
RUNNING = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "phi3": LONG_ROPE | {"sliding_window": 24, "original_max_position_embeddings": 128},
    "olmo2": {},
    "granite": {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "logits_scaling": 0.5},
    "stablelm": {"partial_rotary_factor": 2 / 7},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "gemma2": {"head_dim": 16, "query_pre_attn_scalar": 4, "attn_logit_softcapping": 3.0, "sliding_window": 900},
    "granite_swa": {"attention_multiplier": 0.3, "sliding_window": 900},  # it has sinks
    "afmoe": {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 26},
}
VISION = {"depth": 1, "embed_dim": 8, "hidden_size": 84, "num_heads": 1}
WRAPPED = {  # the text model's config, and the rest
    "qwen2_vl": (tiny.rope("default", mrope_section=[3, 2, 2]), {"vision_config": VISION}),
    "llava": ({"model_type": "olmo2"}, {"vision_config": tiny.VISION | {"model_type": "clip_vision_model"}}),
}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "num_key_value_heads": 6, "index_n_heads": 2}
REFUSED = {
    "deepseek_v32": (LATENT, "architecture 'deepseek_v32', which is not supported: it.* picks"),
    "doge": ({}, "architecture 'doge', which is not supported: its DogeAttention.[a-z_]+ does not work with our"),
    "lfm2_moe": ({"layer_types": ["conv", "full_attention"]}, "would be computed wrongly"),
    "bloom": ({}, "its attention cannot be replaced"),
    "llama4_text": (
        {"attention_chunk_size": 64, "head_dim": 16, "moe_layers": [], "intermediate_size_mlp": 50},
        "neither causal nor a sliding window",
    ),
}


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    root = tmp_path_factory.mktemp("foreign")

    def folder(family):
        if not (root / family).exists():
            fields = RUNNING[family] if family in RUNNING else REFUSED[family][0]
            tiny.save_random(family, tiny.SHAPE | {"pad_token_id": None} | fields, root / family)
        return root / family

    return folder


def worst_error(model, result, auto_class=transformers.AutoModelForCausalLM):
    """Only transformers' eager attention has soft caps and sinks."""
    tokens, reported = oracle.scored_positions(result)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    judge = auto_class.from_pretrained(model, dtype=torch.float32, **eager).requires_grad_(False)
    return oracle.errors(reported, judge(torch.tensor([tokens])).logits[0].log_softmax(-1)).max()


@pytest.mark.parametrize("family", RUNNING)
def test_a_chunked_and_preempted_crowd_agrees_with_transformers(foreign, caplog, family):
    jobs = [(random_prompt(length), SCORED) for length in (1, 70, 33, 50)]
    options = {"kv_cache_config": {"max_tokens": 96, "tokens_per_block": 4}, "max_num_tokens": 20}
    padded = {"batch_sizes": [8], "enable_padding": True}
    run = generate(foreign(family), jobs, dtype="float32", cuda_graph_config=padded, **options)
    assert isinstance(run.runtime.runner.executor.model, ForeignDecoder)
    assert any(len(step.grants) > 1 for step in run.steps) and any(done.bucket for done in run.reports)
    assert run.marks[Mark.WINDOW_SLID if family == "phi3" else Mark.PREEMPTED]
    assert max(worst_error(foreign(family), result) for result in run.results) < TOLERANCE
    assert caplog.text.count("the same bits in every batch are not promised") == 1


@pytest.mark.parametrize("family", WRAPPED)
def test_a_wrapper_serves_its_text_model_and_drops_its_encoder(tmp_path, caplog, family):
    text, others = WRAPPED[family]
    torch.manual_seed(tiny.SEED)
    auto_class = transformers.AutoModelForImageTextToText
    model = auto_class.from_config(transformers.AutoConfig.for_model(family, text_config=tiny.SHAPE | text, **others))
    tiny.randomise_weights(model, family)
    model.save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()

    run = generate(tmp_path, [(random_prompt(length), SCORED) for length in (40, 7)], max_num_tokens=20)
    assert max(worst_error(tmp_path, result, auto_class) for result in run.results) < TOLERANCE
    assert run.runtime.input_processor.model.end_tokens == (tiny.END,)
    (line,) = ignored_lines(caplog)
    assert re.search(r"ignored: model\.(visual|vision_tower)\.\*$", line)


def test_with_int8_it_agrees_with_transformers_on_the_rounded_weights(foreign, tmp_path):
    model = foreign("granite")
    (result,) = generate(model, [(random_prompt(30), SCORED)], dtype="float32", quantization="int8").results
    rounded = {
        name: unpack(quantise(tensor.float(), INT8)) if re.search("(_proj|lm_head).weight", name) else tensor.float()
        for name, tensor in tensors_of(model).items()
    }
    assert worst_error(rewritten(model, tmp_path / "rounded", rounded), result) < TOLERANCE
    assert worst_error(model, result) > 100 * TOLERANCE


def test_reuse_drafts_and_grammars_work_in_the_checkpoints_own_dtype(foreign):
    prompt, guided = random_prompt(20) * 3, GuidedDecodingParams(regex="(abc){9}")
    jobs = [(prompt, SamplingParams(max_tokens=40, guided_decoding=guided))] * 2
    jobs.append((prompt, SamplingParams(max_tokens=6, ignore_eos=True)))
    run = generate(foreign("granite"), jobs, in_turn=True, speculative_config={"decoding_type": "NGram"})
    assert [result.cached_tokens for result in run.results] == [0, 59, 59]
    assert [choices[0].text for choices in run.outputs[:2]] == ["abc" * 9] * 2
    assert any(delta.accepted for delta in run.deltas)
    assert run.outputs[2] == generate(foreign("granite"), jobs[2:], **PLAINEST).outputs[0]


def test_long_rope_is_served_only_within_its_original_context(foreign):
    with pytest.raises(RequestError, match="the model's context is 128 tokens"):
        generate(foreign("phi3"), [([1] * 128, SCORED)])


@pytest.mark.parametrize("family", REFUSED)
def test_what_would_be_computed_wrongly_is_refused_by_the_loaded_model_too(foreign, monkeypatch, family):
    monkeypatch.setattr("actors_engine.gpu.models.foreign.config.check_skeleton", lambda *_: None)
    with pytest.raises(ConfigError, match=REFUSED[family][1]):
        generate(foreign(family), [])


@pytest.mark.parametrize("family", REFUSED)
def test_config_json_alone_shows_that_it_cannot_run(foreign, tmp_path, family):
    shutil.copy(foreign(family) / "config.json", tmp_path)
    with pytest.raises(ConfigError, match=REFUSED[family][1]):
        read_checkpoint(EngineConfig(model=str(tmp_path)))


@pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa", "deepseek_v4"])
def test_the_architecture_is_named_before_the_quantisation(tmp_path, family):
    config = {"model_type": family, "quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConfigError, match=f"architecture '{family}', which is not supported: its sparse attention"):
        read_checkpoint(EngineConfig(model=str(tmp_path)))


@pytest.mark.parametrize(("family", "options"), [("olmoe", {}), ("gpt2", {}), ("olmoe", {"quantization": "int8"})])
def test_it_is_weighed_as_it_is_held(foreign, family, options):
    """Linear layers take the checkpoint's two bytes, or int8's. Fused experts and all else take four."""
    runtime = generate(foreign(family), [], **options).runtime
    model = runtime.runner.executor.model._model._model
    layers = linear_layers(foreign(family))
    linear = sum(INT8.nbytes(*layer.weight.shape) if options else 2 * layer.weight.numel() for layer in layers)
    linear += sum(4 * layer.bias.numel() for layer in layers if layer.bias is not None)
    weighed = weigh_foreign(read_checkpoint(runtime.config)[0], runtime.config, torch.bfloat16)
    assert weighed == linear + sum(parameter.nbytes for parameter in model.parameters())


def linear_layers(folder):
    modules = transformers.AutoModelForCausalLM.from_pretrained(folder).modules()
    return [module for module in modules if isinstance(module, torch.nn.Linear | transformers.Conv1D)]


def test_what_transformers_passes_over_is_named(foreign, tmp_path, caplog):
    tensors = tensors_of(foreign("olmo2")) | {"model.layers.0.self_attn.q_proj.bias": torch.ones(84)}
    config = json.loads((foreign("olmo2") / "config.json").read_text()) | tiny.rope(
        "yarn", attn_factor=0.9, **tiny.STRETCH
    )
    generate(model := rewritten(foreign("olmo2"), tmp_path / "model", tensors, config), [])
    assert ignored_lines(caplog) == [
        f"{model} has settings that are ignored: RoPE's attn_factor in config.json",
        f"{model} has tensors that are ignored: model.layers.*.self_attn.q_proj.bias",
    ]


def test_tensors_with_pefts_names_are_called_that(foreign, tmp_path):
    tensors = {f"base_model.model.{name}": tensor for name, tensor in tensors_of(foreign("olmo2")).items()}
    with pytest.raises(ConfigError, match="PEFT had wrapped"):
        generate(rewritten(foreign("olmo2"), tmp_path / "model", tensors), [])


@pytest.mark.parametrize(
    ("fields", "options", "cause"),
    [
        ({"architectures": ["Olmo2ForTokenClassification"]}, {}, "use a decoder-only language model"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}, {}, "quantised"),
        ({"num_hidden_layers": 3}, {}, r"tensor model\.layers\.2\..* is missing"),
        ({"model_type": "unheard_of"}, {}, "architecture 'unheard_of', which is not supported: transformers"),
        ({"intermediate_size": 100}, {}, r"down_proj.weight has shape \[84, 107\], but config.json implies \[84, 100"),
        ({"hidden_size": "wide"}, {}, "config.json of .*hidden_size"),
        (
            {"hidden_act": "unheard_of"},
            {},
            r"cannot be built from its files \(transformers fails in Olmo2MLP.__init__\); check",
        ),
        ({}, {"speculative_config": {"decoding_type": "MTP"}}, "a drafter other than NGram"),
        ({}, {"load_format": "dummy"}, "load_format dummy"),
        ({}, {"tensor_parallel_size": 2}, "on one device; drop tp_size"),
        ({}, {"pipeline_parallel_size": 2}, "on one device; drop tp_size and pp_size"),
    ],
)
def test_a_checkpoint_or_an_option_that_does_not_fit_is_refused(foreign, tmp_path, fields, options, cause):
    with pytest.raises(ConfigError, match=cause):
        generate(with_config(foreign("olmo2"), tmp_path / "model", **fields), [], **options)


OWN_CODE = """
import pathlib
import transformers

pathlib.Path({sign!r}).touch()

class Config(transformers.Olmo2Config):
    model_type = "home_made"

class Model(transformers.Olmo2ForCausalLM):
    config_class = Config
"""


def test_a_checkpoints_own_code_runs_only_if_it_is_trusted(foreign, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    classes, sign = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}, tmp_path / "has run"
    model, jobs = (
        with_config(foreign("olmo2"), tmp_path / "model", model_type="home_made", auto_map=classes),
        [("Hi", SCORED)],
    )
    (model / "own.py").write_text(OWN_CODE.format(sign=str(sign)))
    with pytest.raises(ConfigError, match="--trust_remote_code"):
        generate(model, jobs)
    assert not sign.exists()
    assert generate(model, jobs, trust_remote_code=True).outputs == generate(foreign("olmo2"), jobs).outputs
    assert sign.exists()


@pytest.mark.soak
def test_the_real_gpt2_in_a_real_runner():
    name, params = "openai-community/gpt2", SamplingParams(max_tokens=24, logprobs=1, prompt_logprobs=1)
    prompts = ["The capital of France is", "1, 2, 3, 4,", "Once upon a time, " * 20]
    with LLM(name, max_num_tokens=32) as llm:
        together, alone = llm.generate(prompts, params), [llm.generate(prompt, params) for prompt in prompts]
    assert together[1].outputs[0].text.startswith(" 5, 6, 7")
    assert max(worst_error(name, result) for result in together) < 1e-3
    assert [result.outputs for result in together] == [result.outputs for result in alone]
