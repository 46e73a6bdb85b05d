"""What is downloaded from the hub, and what is refused first."""

import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
import trio

from actors_engine import ConfigError
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.server.checkpoint.hub import find_folder
from actors_engine.server.checkpoint.reading import read_checkpoint
from actors_engine.server.engine.tokenizer import load_tokenizer
from support import tiny
from support.edited import with_config
from support.hub import local_hub
from support.local import generate, local_runtime

CHAT = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {}}}]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with local_hub(monkeypatch, tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def model(checkpoint, tmp_path):
    return shutil.copytree(checkpoint(), tmp_path / "model")


def read(name, **options):
    return read_checkpoint(parse_options(EngineConfig, {"model": name}, options))


def add_a_template_for_tools(model):
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/tool_use.jinja").write_text("tool {{ tools[0].function.name }}")


def test_the_template_for_tools_is_downloaded_and_used_with_tools(hub, model):
    add_a_template_for_tools(model)
    tokenizer = generate(hub.publish(model), []).runtime.tokenizer
    assert tokenizer.render_chat(CHAT, tools=TOOLS) == "tool look"
    assert tokenizer.render_chat(CHAT) == "<user>Hi<|end|><assistant>"


def test_a_tokenizer_from_elsewhere_brings_its_template_for_tools(hub, model):
    add_a_template_for_tools(model)
    assert load_tokenizer(hub.publish(model), None).render_chat(CHAT, tools=TOOLS) == "tool look"


def test_a_repository_without_an_optional_file_causes_no_warning(hub, model, caplog):
    assert not (find_folder(hub.publish(model), None, ["modules.json"], []) / "modules.json").exists()
    assert caplog.messages == []


def test_offline_a_cache_without_the_template_for_tools_is_used_with_a_warning(hub, model, caplog):
    add_a_template_for_tools(model)
    name = hub.publish(model)
    huggingface_hub.snapshot_download(name, ignore_patterns="*/*")
    hub.go_offline()
    assert read(name)[0].weight_files
    assert "going on without some files" in caplog.text and "tool_use.jinja" in caplog.text


def test_offline_what_transformers_has_fetched_is_enough(hub, model, caplog):
    for other in ("params.json", "tekken.json", "tokenizer.model.v3"):
        (model / other).write_text("{}")
    name = hub.publish(model)
    transformers.AutoModelForCausalLM.from_pretrained(name)
    transformers.AutoTokenizer.from_pretrained(name)
    assert "params.json" not in hub.downloads
    hub.go_offline()
    assert generate(name, []).runtime.tokenizer.has_chat_template
    assert "going on without" not in caplog.text


@pytest.mark.parametrize("file", ["hf_quant_config.json", "adapter_config.json"])
def test_offline_a_cache_without_another_tools_file_is_used_with_a_warning(hub, model, caplog, file):
    (model / file).write_text("{}")
    name = hub.publish(model)
    huggingface_hub.snapshot_download(name, ignore_patterns=file)
    hub.go_offline()
    assert read(name)[0].weight_files
    assert "going on without some files" in caplog.text and file in caplog.text


def test_offline_a_cache_that_lacks_what_matters_is_refused(hub, model):
    name = hub.publish(model)
    huggingface_hub.snapshot_download(name, ignore_patterns="generation_config.json")
    hub.go_offline()
    with pytest.raises(ConfigError, match=r"missing \(generation_config\.json\)"):
        read(name)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({}, "has no tokenizer.json"), ({"tokenizer": "/no/such/folder"}, "there is no folder /no/such/folder")],
)
def test_without_a_tokenizer_no_weights_are_downloaded(hub, model, checkpoint, options, complaint):
    (model / "tokenizer.json").unlink()
    drafter = {"decoding_type": "DraftTarget", "speculative_model": hub.publish(checkpoint("qwen3"))}
    with pytest.raises(ConfigError, match=complaint):
        generate(hub.publish(model), [], speculative_config=drafter, **options)
    assert not hub.downloaded_weights


@pytest.mark.parametrize("as_an_object", [False, True])
async def test_a_tokenizer_from_elsewhere_makes_up_for_that(hub, model, checkpoint, as_an_object):
    (model / "tokenizer.json").unlink()
    runtime = local_runtime(hub.publish(model), tokenizer=None if as_an_object else checkpoint())
    runtime._tokenizer_object = tiny.byte_tokenizer() if as_an_object else None
    with trio.fail_after(120):
        async with runtime.open():
            assert hub.downloaded_weights


def test_a_drafter_that_does_not_fit_is_refused_before_any_weights(hub, checkpoint):
    for name, drafter, complaint in [
        ("llama", {"decoding_type": "Eagle3", "speculative_model": hub.publish(checkpoint("qwen3"))}, "not an Eagle3"),
        ("deepseek", {"decoding_type": "MTP"}, "has no MTP layer in its weights"),
    ]:
        with pytest.raises(ConfigError, match=complaint):
            generate(hub.publish(checkpoint(name)), [], speculative_config=drafter)
    assert not hub.downloaded_weights


def test_a_model_that_transformers_code_cannot_run_here_is_refused_before_its_weights(hub, model, tmp_path):
    sparse = with_config(model, tmp_path / "sparse", model_type="deepseek_v32", architectures=None)
    with pytest.raises(ConfigError, match="the architecture 'deepseek_v32', which is not supported"):
        generate(hub.publish(sparse), [])
    assert not hub.downloaded_weights


def test_a_pickled_eagle_is_downloaded_and_found_again_offline(hub, model, tmp_path):
    (eagle := tmp_path / "eagle").mkdir()
    (eagle / "config.json").write_text(json.dumps(tiny.SHAPE | {"model_type": "llama", "num_hidden_layers": 1}))
    torch.save({}, eagle / "pytorch_model.bin")
    drafter = {"decoding_type": "Eagle3", "speculative_model": hub.publish(eagle), "eagle3_layers_to_capture": [0]}
    online = read(str(model), speculative_config=drafter)
    assert hub.downloaded_weights == ["pytorch_model.bin"]
    hub.go_offline()
    assert read(str(model), speculative_config=drafter) == online


def test_an_adapter_on_the_hub_is_refused_without_a_download_and_offline_too(hub, model):
    (model / "adapter_config.json").write_text("{}")
    (model / "adapter_model.safetensors").write_text("weights")
    for _ in range(2):
        with pytest.raises(ConfigError, match="has a PEFT adapter"):
            read(hub.publish(model))
        hub.go_offline()
    assert not hub.downloaded_weights


def test_an_adapters_config_alone_is_no_adapter_online_or_offline(hub, model, caplog):
    (model / "adapter_config.json").write_text("{}")
    online = read(hub.publish(model))
    hub.go_offline()
    assert read(hub.publish(model)) == online
    assert caplog.text.count("ignored: adapter_config.json in its folder") == 2
