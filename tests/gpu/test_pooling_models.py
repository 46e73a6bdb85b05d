"""Encoders, and decoders that are pooled: against transformers, and against the plainest run."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from actors_engine import ConfigError, GenerationError
from actors_engine.protocol.marks import Mark
from support.local import PLAINEST
from support.pooling import TEXTS, forward, pool_once, save_model, save_modules, write_json

CLASSIFIER = "AutoModelForSequenceClassification"
SMALL_STEPS = {"max_num_tokens": 37, "max_batch_size": 3}


def assert_close(ours, expected):
    torch.testing.assert_close(ours, torch.stack(expected), atol=5e-5, rtol=5e-5)


@pytest.mark.parametrize(
    ("family", "kind", "fields"),
    [
        ("bert", "AutoModel", {}),
        ("bert", "AutoModelForPreTraining", {"hidden_act": "gelu_new", "layer_norm_eps": 0.01}),
        ("roberta", "AutoModelForMaskedLM", {"type_vocab_size": 1}),
        ("xlm-roberta", "AutoModel", {"hidden_act": "relu"}),
    ],
)
def test_an_encoder_alone_gives_the_mean_of_its_states(tmp_path, caplog, family, kind, fields):
    model = save_model(tmp_path, family, kind, **fields)
    ours, _ = pool_once(tmp_path, "embed", TEXTS)
    assert_close(ours, [forward(model.base_model, text).mean(0) for text in TEXTS])
    assert "ignored" not in caplog.text


def test_texts_are_packed_without_padding_and_keep_their_bits(tmp_path):
    save_model(tmp_path)
    alone, _ = pool_once(tmp_path, "embed", TEXTS, **PLAINEST)
    packed, runtime = pool_once(tmp_path, "embed", TEXTS[::-1] * 2)
    assert torch.equal(packed, alone.flip(0).repeat(2, 1))
    assert runtime.runner.rows == 2 * sum(len(text.encode()) + 2 for text in TEXTS)
    assert max(len(step.grants) for step in runtime.runner.steps) >= 4
    assert runtime.layout.pages == 0


def test_old_names_of_tensors(tmp_path):
    model = save_model(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    old = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in tensors.items()
    }
    save_file(old, tmp_path / "model.safetensors")
    assert_close(pool_once(tmp_path, "embed", "x")[0], [forward(model, "x").mean(0)])


def test_the_modules_of_sentence_transformers(tmp_path):
    model = save_model(tmp_path)
    dense = torch.nn.Linear(84, 30).requires_grad_(False), torch.nn.Linear(30, 7, bias=False).requires_grad_(False)
    save_modules(tmp_path, {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, dense, normalize=True)
    write_json(tmp_path / "sentence_bert_config.json", {"max_seq_length": 40, "do_lower_case": True})
    write_json(tmp_path / "config_sentence_transformers.json", {"prompts": {"q": "Q: "}, "default_prompt_name": "q"})
    ours, _ = pool_once(tmp_path, "embed", TEXTS, params={"truncate_prompt_tokens": -1})
    firsts = [forward(model, f"q: {text.lower()}", truncation=True, max_length=40)[0] for text in TEXTS]
    vectors = [dense[1](dense[0](first).tanh()).tanh() for first in firsts]
    assert_close(ours, [vector / vector.norm() for vector in vectors])


@pytest.mark.parametrize(
    ("family", "fields", "activation"),
    [
        ("bert", {"num_labels": 3}, lambda logits: logits.softmax(0)),
        ("xlm-roberta", {"num_labels": 2, "problem_type": "multi_label_classification"}, torch.sigmoid),
        ("qwen3", {"num_labels": 4, "head_dim": 16, "pad_token_id": 257}, lambda logits: logits.softmax(0)),
    ],
)
def test_classifiers(tmp_path, caplog, family, fields, activation):
    model = save_model(tmp_path, family, CLASSIFIER, **fields)
    assert_close(pool_once(tmp_path, "classify", TEXTS)[0], [activation(forward(model, text)) for text in TEXTS])
    assert "ignored" not in caplog.text


@pytest.mark.parametrize(("family", "fields"), [("bert", {}), ("roberta", {"type_vocab_size": 1}), ("llama", {})])
def test_rerankers_read_a_pair_and_cut_its_longer_text_first(tmp_path, family, fields):
    model = save_model(tmp_path, family, CLASSIFIER, num_labels=1, **fields)
    firsts = [*TEXTS, TEXTS[3], TEXTS[3]]
    seconds = [*TEXTS[::-1], TEXTS[4], TEXTS[3]]
    ours, _ = pool_once(tmp_path, "score", firsts, seconds, params={"truncate_prompt_tokens": 50})
    pairs = zip(firsts, seconds, strict=True)
    assert_close(ours, [forward(model, *pair, truncation=True, max_length=50).sigmoid() for pair in pairs])


def test_a_decoder_is_pooled_at_its_last_token_and_reuses_prefixes(tmp_path, caplog):
    model = save_model(tmp_path, "llama", "AutoModelForCausalLM")
    texts = [*TEXTS, TEXTS[-1] + "?"]
    alone, _ = pool_once(tmp_path, "embed", texts, runner="pooling", **PLAINEST)
    assert_close(alone, [forward(model.base_model, text)[-1] for text in texts])
    chunked, runtime = pool_once(tmp_path, "embed", texts, runner="pooling", **SMALL_STEPS)
    assert torch.equal(chunked, alone) and runtime.system.marks[Mark.HIT]
    assert "ignored" not in caplog.text


def test_a_decoder_that_pools_every_token_is_chunked_but_has_no_hits(tmp_path):
    model = save_model(tmp_path, "mistral", sliding_window=20, head_dim=16)
    save_modules(tmp_path, {"pooling_mode": "weightedmean"})
    texts = [*TEXTS, TEXTS[-1] + "?"]
    alone, _ = pool_once(tmp_path, "embed", texts, **PLAINEST)
    states = [forward(model, text) for text in texts]
    weights = [torch.arange(1.0, len(each) + 1) for each in states]
    assert_close(alone, [weight @ each / weight.sum() for weight, each in zip(weights, states, strict=True)])
    chunked, runtime = pool_once(tmp_path, "embed", texts, **SMALL_STEPS)
    assert torch.equal(chunked, alone) and not runtime.system.marks[Mark.HIT]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "gemma3-multimodal", "deepseek"])
def test_recurrent_wrapped_and_sparse_decoders(checkpoint, name):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint(name), dtype=torch.float32, experts_implementation="eager"
    )
    prompts = [list(text.encode()) for text in [*TEXTS, TEXTS[-1] + "?"]]
    options = {"runner": "pooling", "dtype": "float32"}
    alone, _ = pool_once(checkpoint(name), "embed", prompts, **options, **PLAINEST)
    with torch.no_grad():
        expected = [model.base_model(input_ids=torch.tensor([prompt]))[0][0, -1] for prompt in prompts]
    torch.testing.assert_close(alone, torch.stack(expected), atol=1e-3, rtol=0)
    assert torch.equal(pool_once(checkpoint(name), "embed", prompts, **options, **SMALL_STEPS)[0], alone)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "tolerance"),
    [
        ("bert", {"tp_size": 2}, 1e-4),
        ("qwen2", {"tp_size": 2, "pp_size": 2, "max_num_tokens": 50}, 1e-4),
        ("bert", {"dtype": "bfloat16"}, 0.05),
        ("bert", {"quantization": "int8"}, 0.1),
        ("bert", {"kernels": "reference"}, 1e-4),
    ],
)
def test_with_other_options(tmp_path, family, options, tolerance):
    model = save_model(tmp_path, family, intermediate_size=108)
    expected = torch.stack([forward(model, text).mean(0) for text in TEXTS])
    torch.testing.assert_close(pool_once(tmp_path, "embed", TEXTS, **options)[0], expected, atol=tolerance, rtol=0)


def test_a_vector_that_is_not_finite_is_an_error(tmp_path):
    model = save_model(tmp_path)
    model.embeddings.word_embeddings.weight.data[7] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(GenerationError, match="NaN"):
        pool_once(tmp_path, "embed", [[5, 6], [6, 7]])


def edit_config(**keys):
    return lambda folder: write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | keys)


def module(kind, path=""):
    return {"type": f"sentence_transformers.models.{kind}", "path": path}


def with_prompt_left_out(folder):
    save_modules(folder, {"pooling_mode": "mean", "include_prompt": False})
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "query: "}})


def listing(*modules):
    return lambda folder: write_json(folder / "modules.json", [module("Transformer"), *modules])


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (edit_config(position_embedding_type="relative_key"), {}, "position_embedding_type 'relative_key'"),
        (edit_config(architectures=["BertForTokenClassification"]), {}, "BertForTokenClassification"),
        (edit_config(num_hidden_layers=1), {}, "more than the 1 layers"),
        (edit_config(model_type="mpnet"), {"runner": "pooling"}, "'mpnet', which is not supported for pooling"),
        (edit_config(), {"runner": "generate"}, "cannot generate"),
        (edit_config(), {"pp_size": 2}, "an embedding model, and cannot use pipeline_parallel_size"),
        (edit_config(), {"speculative_config": {"decoding_type": "NGram"}}, "cannot use speculative_config"),
        (lambda folder: save_modules(folder, {"pooling_mode": ["cls", "max"]}), {}, "several pooling modes"),
        (lambda folder: save_modules(folder, {"pooling_mode": "median"}), {}, "median"),
        (with_prompt_left_out, {}, "include_prompt"),
        (listing(module("SpladePooling", "1")), {}, "SpladePooling"),
        (listing(module("Pooling", "../elsewhere")), {}, r"modules\.json.*path"),
    ],
)
def test_refusals_name_their_cause(tmp_path, change, options, cause):
    save_model(tmp_path)
    change(tmp_path)
    with pytest.raises(ConfigError, match=cause):
        pool_once(tmp_path, "embed", "x", **options)


def test_files_with_a_bom_are_read_and_unknown_keys_are_named(tmp_path, caplog):
    save_model(tmp_path)
    save_modules(tmp_path, {"pooling_mode": "max", "sharpness": 3})
    (tmp_path / "sentence_bert_config.json").write_text('{\r\n"max_seq_length": 20}', encoding="utf-8-sig")
    assert pool_once(tmp_path, "embed", "x")[1].layout.max_seq_len == 20
    assert "sharpness in 1_Pooling/config.json" in caplog.text
    assert pool_once(tmp_path, "embed", "x", max_seq_len=100)[1].layout.max_seq_len == 100


def test_an_encoder_with_dummy_weights_tells_texts_apart(tmp_path):
    save_model(tmp_path)
    (first, second), _ = pool_once(tmp_path, "embed", TEXTS[:2], load_format="dummy")
    assert first.any() and not torch.equal(first, second)
