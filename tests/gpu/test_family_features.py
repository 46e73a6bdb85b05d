"""Gemma 4, GLM, Kimi, MiniMax and Ministral with the engine's features. `test_models.py` has each of them alone."""

import json

import pytest
import torch

from actors_engine import ConfigError, SamplingParams
from actors_engine.gpu.weights.random_weights import RandomWeights
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.layout import plan_layout
from actors_engine.protocol.marks import Mark
from actors_engine.server.checkpoint.quantization.reading import parse_quantization
from actors_engine.server.checkpoint.reading import read_checkpoint, read_config_only
from support import oracle, tiny, trained
from support.drafts import watch_drafts
from support.edited import ignored_lines, with_config
from support.local import PLAINEST, generate, random_prompt
from support.published import rename_tensors
from support.quantised import quantise
from support.steering import repeating

SLOW = pytest.mark.slow
SOAK = pytest.mark.soak
SCORED = [(random_prompt(150), SamplingParams(max_tokens=4, logprobs=3, prompt_logprobs=3, ignore_eos=True))]
STEM = random_prompt(140)
JOBS = [
    (STEM, SamplingParams(max_tokens=12, logprobs=2, ignore_eos=True)),
    ([*STEM[:131], 7, 8], SamplingParams(max_tokens=12, logprobs=2, ignore_eos=True, temperature=1.0, seed=1)),
    ("aaaa", repeating("a", 9, logprobs=2)),
]
CROWDED = {"max_num_tokens": 48, "num_threads": 1, "kv_cache_config": {"tokens_per_block": 4}, "in_turn": True}


def worst_error(model, judge, **options):
    tokens, reported = oracle.scored_positions(generate(model, SCORED, dtype="float32", **options).results[0])
    return oracle.errors(reported, oracle.logprobs(judge, tokens)).max()


def read(model, **options):
    return read_checkpoint(parse_options(EngineConfig, {"model": str(model)}, options))[0]


@pytest.fixture(scope="module")
def eagle3(tmp_path_factory):
    """It is untrained, so only a steered sequence accepts its drafts."""
    torch.manual_seed(tiny.SEED)
    folder = tmp_path_factory.mktemp("drafter") / "eagle3"
    trained.Eagle3(all_tokens=True).save(folder)
    layers = {"eagle3_layers_to_capture": trained.CAPTURED}
    return {"decoding_type": "Eagle3", "speculative_model": str(folder), "max_draft_len": 3} | layers


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("gemma4-small", {}),
        pytest.param("gemma4-small", {"tp_size": 2}, marks=SOAK),
        pytest.param("gemma4-experts", {"tp_size": 2, "ep_size": 2}, marks=SLOW),
        pytest.param("minimax-even", {"tp_size": 4, "ep_size": 2}, marks=SLOW),
        pytest.param("gemma4-experts", {"tp_size": 2, "pp_size": 2}, marks=SOAK),
        *(
            pytest.param(name, layout, marks=SOAK)
            for name in ("glm4-moe", "glm4-moe-lite", "kimi-k25", "minimax-m2")
            for layout in ({}, {"tp_size": 2, "ep_size": 2}, {"pp_size": 2})
        ),
        *(pytest.param("mistral3", layout, marks=SOAK) for layout in ({}, {"tp_size": 2, "pp_size": 2})),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_a_layout_is_right_and_chunks_reuse_and_drafts_change_no_bit(checkpoint, eagle3, name, layout):
    model = checkpoint(name)
    if layout:
        assert worst_error(model, model, **layout) < 1e-3
    crowded = generate(model, JOBS, speculative_config=eagle3, **CROWDED | layout)
    assert crowded.outputs == generate(model, JOBS, **PLAINEST | layout).outputs
    assert crowded.marks[Mark.HIT]
    assert 0 < sum(delta.accepted for delta in crowded.deltas) < sum(delta.drafted for delta in crowded.deltas)


@pytest.mark.parametrize("name", ["glm4-moe", pytest.param("glm4-moe-lite", marks=SLOW)])
def test_glms_mtp_layer_computes_what_transformers_layer_does(tmp_path, monkeypatch, name):
    torch.manual_seed(tiny.SEED)
    model_type, fields = tiny.MODELS[name]
    glm = trained.WithMtpLayer(model_type, fields)
    tiny.randomise_weights(glm, model_type)
    glm.save(tmp_path)
    seen = watch_drafts(monkeypatch)
    drafted = generate(tmp_path, JOBS, speculative_config={"decoding_type": "MTP"}, **CROWDED)
    assert drafted.outputs == generate(tmp_path, JOBS, **PLAINEST).outputs
    assert any(delta.accepted for delta in drafted.deltas)
    for draft in seen[:3]:
        tokens = torch.tensor([draft.known])
        with torch.no_grad():
            states = glm.inherit(glm.outputs(tokens[:, :-1]))
            _, expected = glm.draft(glm.whole.model.embed_tokens(tokens[:, 1:]), states)
        torch.testing.assert_close(draft.logits[0], expected[0, -1], atol=1e-3, rtol=0)


WIDE = {"hidden_size": 160, "intermediate_size": 160, "moe_intermediate_size": 160}


@pytest.mark.parametrize(
    ("name", "form", "chosen"),
    [
        pytest.param("gemma4-experts", "nvfp4", r"language_model.*\.mlp\..*weight", marks=SLOW),
        pytest.param("kimi-k25", "w4a16", r"\.experts\.", marks=SLOW),
        pytest.param("kimi-k2", "fp8-block", r"_proj(_with_mqa)?\.weight", marks=SOAK),
        pytest.param("glm4-moe", "fp8-channel", r"_proj\.weight", marks=SOAK),
        pytest.param("minimax-m2", "fp8-block", r"(_proj|\.w\d)\.weight", marks=SOAK),
        pytest.param("mistral3", "fp8-static", r"language_model.*_proj\.weight", marks=SOAK),
    ],
    ids=lambda value: value if isinstance(value, str) and "\\" not in value else "",
)
def test_the_form_in_which_a_family_is_published_is_read(tmp_path, name, form, chosen):
    model_type, fields = tiny.MODELS[name]
    text = fields.get("text_config", tiny.SHAPE | fields)
    text = text | {key: size for key, size in WIDE.items() if key in text}
    tiny.save_random(model_type, fields | {"text_config": text} if "text_config" in fields else text, tmp_path / "wide")
    packed, unpacked = quantise(tmp_path / "wide", tmp_path, form, chosen)
    assert read(packed).quantization
    assert worst_error(packed, unpacked) < 1e-3


def test_layers_that_share_kv_hold_it_once(checkpoint, caplog):
    """Of seven layers, four write: three with two KV heads of 12, and one with two of 24."""
    layout = generate(checkpoint("gemma4-small"), []).runtime.layout
    assert [group.layers for group in layout.groups] == [(0, 1, 3), (2,)]
    assert layout.pages_per_block * layout.page_bytes <= layout.tokens_per_block * 2 * (4 * 2 * 2 * 12 + 2 * 2 * 24)
    assert not [line for line in ignored_lines(caplog) if "k_proj" in line]


@pytest.mark.parametrize(
    ("kv_heads", "layers", "most_waste"), [((8, 2), 30, 0.02), ((16, 4), 60, 0.0)], ids=["26B-A4B", "31B"]
)
def test_kv_of_two_sizes_wastes_little_of_a_page(tmp_path, kv_heads, layers, most_waste):
    keys = {"model_type": "gemma4_text", "num_hidden_layers": layers, "num_attention_heads": 16}
    keys |= {"attention_k_eq_v": True, "num_key_value_heads": kv_heads[0], "num_global_key_value_heads": kv_heads[1]}
    (tmp_path / "config.json").write_text(json.dumps(keys))
    config = EngineConfig(model=str(tmp_path))
    model = read_config_only(config)
    layout = plan_layout(model, config, 2**40)
    needed = sum(layer.content.width for layer in model.cached_layers) * layout.tokens_per_block * 4
    assert needed <= layout.pages_per_block * layout.page_bytes <= needed * (1 + most_waste)


def test_a_pipeline_is_refused_where_layers_depend_on_more_than_the_state(checkpoint, tmp_path):
    with pytest.raises(ConfigError, match="pp_size cannot divide this gemma4_text model, since its layers share"):
        read(checkpoint("gemma4-small"), pp_size=2)
    embedded = with_config(checkpoint("gemma4-dense"), tmp_path / "model", hidden_size_per_layer_input=8)
    with pytest.raises(ConfigError, match="since each of its layers reads the embeddings"):
        read(embedded, pp_size=2)


@pytest.mark.parametrize(
    ("name", "fields", "complaint"),
    [
        ("gemma4-dense", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        ("gemma4-dense", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config.*rms_norm_eps"),
        ("gemma4-dense", {"num_kv_shared_layers": 99}, "no layer writes the KV that layer 0 would read"),
        ("gemma4-dense", {"enable_moe_block": True}, "enable_moe_block needs num_experts"),
        ("gemma4-dense", {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 9}, "is less than"),
        ("glm4-moe", {"partial_rotary_factor": 0.35}, "would rotate 7 of a head's 20 columns"),
        ("glm4-moe", {"partial_rotary_factor": 2}, "partial_rotary_factor"),
        ("glm4-moe-lite", {"first_k_dense_replace": 2}, "first_k_dense_replace is 2, which mlp_layer_types"),
        ("ministral3", tiny.rope("default", llama_4_scaling_beta=0.1), "original_max_position_embeddings"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported for llama"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused(checkpoint, tmp_path, name, fields, complaint):
    with pytest.raises(ConfigError, match=complaint):
        read(with_config(checkpoint(name), tmp_path / "model", **fields))


def test_a_wrapper_keeps_its_own_config_and_may_hold_either_mistral(checkpoint, tmp_path):
    info = read(checkpoint("mistral3"))
    assert info.family == "ministral3"
    assert json.loads(info.wrapper_config)["vision_config"]["hidden_size"] == tiny.VISION["hidden_size"]
    older = json.loads((checkpoint("mistral-window") / "config.json").read_text())
    assert read(with_config(checkpoint("mistral3"), tmp_path / "model", text_config=older)).family == "mistral"


def test_kimi_k25_may_have_its_layers_named_as_transformers_saves_them(checkpoint, tmp_path):
    saved = with_config(checkpoint("kimi-k25"), tmp_path / "model")
    rename_tensors(saved, "model.layers.", "model.blocks.")
    assert generate(saved, JOBS[2:]).outputs == generate(checkpoint("kimi-k25"), JOBS[2:]).outputs


def test_minimax_names_no_dtype_and_is_bfloat16(checkpoint):
    assert "dtype" not in (checkpoint("minimax-m2") / "config.json").read_text()
    assert read(checkpoint("minimax-m2")).dtype == "bfloat16"


@pytest.mark.parametrize("prefix", ["model.language_model", "language_model.model"])
def test_dummy_weights_heed_an_ignore_list_that_has_the_wrappers_names(prefix):
    declared = parse_quantization({"quant_algo": "NVFP4", "ignore": [f"{prefix}.layers.0.self_attn*"]}, "model")
    weights = RandomWeights(declared.quantization, torch.bfloat16, torch.device("cpu"))
    schemes = [weights.matrix(f"model.layers.{layer}.self_attn.q_proj.weight", 32, 32).schemes for layer in (0, 1)]
    assert schemes[0] == (None,) != schemes[1]
