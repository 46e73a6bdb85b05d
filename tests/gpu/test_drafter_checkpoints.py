"""Drafters as they are published: EAGLE-3's variants, names and files, and vocabularies with other padding."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from actors_engine import ConfigError, SamplingParams
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.server.checkpoint.reading import read_checkpoint
from support import tiny
from support.drafts import watch_drafts
from support.edited import ignored_lines, with_config
from support.local import PLAINEST, generate
from support.quantised import rewritten, tensors_of
from support.trained import CAPTURED, SIZE, Eagle3, words

JOBS = [(words(2), SamplingParams(max_tokens=6, ignore_eos=True, logprobs=1))]


def random_eagle(folder, **variant):
    torch.manual_seed(tiny.SEED)
    eagle = Eagle3(**variant)
    tiny.randomise_weights(eagle, "llama")
    eagle.save(folder)
    return eagle


def eagle_options(folder, **more):
    return {"decoding_type": "Eagle3", "speculative_model": str(folder), "eagle3_layers_to_capture": CAPTURED} | more


def check_drafts(family, monkeypatch, eagle, options, **more):
    seen = watch_drafts(monkeypatch)
    run = generate(family.folder, JOBS, speculative_config=options, num_threads=1, **more)
    assert len(seen[0].drafts) == 3
    for _, known, drafts, logits in seen:
        torch.testing.assert_close(logits, family.draft_logits(eagle, known, drafts), atol=2e-4, rtol=0)
    return run


@pytest.mark.parametrize(
    "variant",
    [
        {"fc_norm": True, "norm_output": True},
        {"norm_before_fc": True},
        {"norm_before_fc": True, "fc_norm": True, "norm_before_residual": True},
        {"embeds": True},
        {"embeds": True, "hidden_size": 28, "target_hidden_size": SIZE, "fc_norm": True},
        {"embeds": True, "vocab_size": tiny.VOCAB - 11},
        {"vocab_size": tiny.VOCAB + 21, "all_tokens": True},
    ],
    ids=lambda variant: "+".join(variant),
)
def test_an_eagle_variant_agrees_with_a_plain_implementation(family, tmp_path, monkeypatch, caplog, variant):
    eagle = random_eagle(tmp_path / "eagle", **variant)
    check_drafts(family, monkeypatch, eagle, eagle_options(tmp_path / "eagle"))
    assert not ignored_lines(caplog)


def test_an_eagle_as_modelopt_exports_it(family, tmp_path, monkeypatch, caplog):
    """Its layer is `layers.0`, it has no head, and its settings are nested or null."""
    eagle = random_eagle(tmp_path / "own", norm_before_fc=True, captured=[1], all_tokens=True)
    eagle.lm_head = family.target.whole.lm_head
    tensors = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors_of(tmp_path / "own").items()}
    del tensors["lm_head.weight"], tensors["d2t"]
    config = json.loads((tmp_path / "own/config.json").read_text()) | {"mlp_bias": None, "rope_theta": None}
    config["eagle_config"] = {
        "norm_before_fc": config.pop("norm_before_fc"),
        "eagle_aux_hidden_state_layer_ids": [2],
        "use_aux_hidden_state": True,
        "use_mtp_layernorm": False,
        "parallel_draft_step": 2,
    }
    exported = rewritten(tmp_path / "own", tmp_path / "exported", tensors, config)
    check_drafts(family, monkeypatch, eagle, eagle_options(exported, eagle3_layers_to_capture=None))
    assert ignored_lines(caplog) == [f"{exported} has settings that are ignored: parallel_draft_step in config.json"]


def test_a_copy_of_the_targets_embeddings_is_held_once(family, tmp_path, monkeypatch):
    eagle = random_eagle(tmp_path / "own")
    copy = {"embed_tokens.weight": family.target.whole.model.embed_tokens.weight.detach()}
    folder = rewritten(tmp_path / "own", tmp_path / "eagle", tensors_of(tmp_path / "own") | copy)
    executor = check_drafts(family, monkeypatch, eagle, eagle_options(folder)).runtime.runner.executor
    assert executor.drafter._model.embedding is executor.model.embedding


def pickled(folder, content):
    (folder / "model.safetensors").unlink()
    torch.save(content, folder / "pytorch_model.bin")


def test_an_eagle_may_be_pickled(family, tmp_path, monkeypatch):
    eagle = random_eagle(tmp_path / "eagle")
    pickled(tmp_path / "eagle", eagle.state_dict() | {"t2d": torch.ones(tiny.VOCAB, dtype=torch.bool)})
    run = check_drafts(family, monkeypatch, eagle, eagle_options(tmp_path / "eagle"))
    assert run.runtime.input_processor.model.drafter.weight_files == (str(tmp_path / "eagle/pytorch_model.bin"),)


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_pickle_runs_no_code(family, tmp_path):
    random_eagle(tmp_path / "eagle")
    pickled(tmp_path / "eagle", {"fc.weight": Touching(tmp_path / "has run")})
    with pytest.raises(ConfigError, match=r"pytorch_model\.bin holds something other than tensors"):
        generate(family.folder, [], speculative_config=eagle_options(tmp_path / "eagle"))
    assert not (tmp_path / "has run").exists()


def drafter_spec(tmp_path, fields, **options):
    """Beside a model of twelve layers."""
    for name, settings in {"target": {"num_hidden_layers": 12}, "eagle": {"num_hidden_layers": 1} | fields}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(tiny.SHAPE | {"model_type": "llama"} | settings))
    drafter = {"decoding_type": "Eagle3", "speculative_model": str(tmp_path / "eagle"), **options}
    config = {"model": str(tmp_path / "target"), "load_format": "dummy", "speculative_config": drafter}
    return read_checkpoint(parse_options(EngineConfig, config))[0].drafter


@pytest.mark.parametrize(
    ("ids", "option", "layers"),
    [
        ([], None, (1, 5, 8)),
        ([1, 4, 9], None, (1, 4, 9)),
        ([2, 5, 10], None, (1, 4, 9)),
        ([0, 3, 11], None, (0, 3, 11)),
        ([8, 10, 12], None, (7, 9, 11)),
        ([1, 4, 9], [2, 3, 4], (2, 3, 4)),
    ],
)
def test_layer_ids_may_name_outputs_or_inputs(tmp_path, ids, option, layers):
    spec = drafter_spec(tmp_path, {"eagle_aux_hidden_state_layer_ids": ids}, eagle3_layers_to_capture=option)
    assert spec.captured_layers == layers


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"eagle_config": {"use_aux_hidden_state": False}}, "has use_aux_hidden_state: false"),
        ({"speculators_config": {"algorithm": "eagle3"}}, "has speculators_config"),
        ({"target_hidden_size": 96}, "is for a hidden size of 96, but the model has 84"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 5, 12]}, r"cannot read the layers \[1, 5, 12\]"),
        ({"fc_norm": "each"}, "fc_norm"),
        ({"vocab_size": 2000}, "another vocabulary, of 2000 tokens, not 331"),
    ],
)
def test_an_eagle_that_does_not_fit_is_refused_by_its_config(tmp_path, fields, complaint):
    with pytest.raises(ConfigError, match=complaint):
        drafter_spec(tmp_path, fields)


@pytest.mark.parametrize(("name", "size"), [("llama3-tied", tiny.VOCAB - 40), ("llama", tiny.VOCAB + 53)])
def test_a_draft_model_may_have_other_padding(checkpoint, tmp_path, monkeypatch, name, size):
    tensors = tensors_of(checkpoint(name))
    for key in tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        tensors[key] = tensors[key].repeat(2, 1)[:size]
    config = json.loads((checkpoint(name) / "config.json").read_text()) | {"vocab_size": size}
    small = rewritten(checkpoint(name), tmp_path / "small", tensors, config)
    jobs = [([5, tiny.VOCAB - 1, 9], JOBS[0][1])]  # the smaller drafter has no such token
    plain = generate(checkpoint(), jobs, dtype="float32", **PLAINEST)
    seen = watch_drafts(monkeypatch)
    options = {"decoding_type": "DraftTarget", "speculative_model": str(small)}
    assert generate(checkpoint(), jobs, dtype="float32", speculative_config=options).outputs == plain.outputs

    reference = transformers.AutoModelForCausalLM.from_pretrained(small, dtype=torch.float32).requires_grad_(False)
    _, known, drafts, logits = seen[0]
    expected = reference(torch.tensor([[*known, *drafts[:-1]]]).clamp(max=size - 1)).logits[0, -len(drafts) :]
    torch.testing.assert_close(logits[:, :size], expected[:, : tiny.VOCAB], atol=1e-3, rtol=0)
    assert (logits[:, size:] < -1e29).all()


def test_what_a_drafter_has_in_vain_is_named(family, tmp_path, caplog):
    random_eagle(tmp_path / "own", fc_norm=True)
    folder = with_config(tmp_path / "own", tmp_path / "eagle", fc_norm=False)
    save_file({}, folder / "adapter_model.safetensors")
    generate(family.folder, [], speculative_config=eagle_options(folder))
    assert ignored_lines(caplog) == [
        f"{folder} has settings that are ignored: adapter_model.safetensors in its folder",
        f"{folder} has tensors that are ignored: fc_norm.*.weight",
    ]
