"""Finding GGUF files, their tokenizers, and what is refused."""

import json
import random
import shutil
import struct

import gguf
import numpy as np
import pytest

from actors_engine import ConfigError
from actors_engine.protocol.config.engine import EngineConfig, parse_options
from actors_engine.protocol.gguf_header import StringArray, parse_header, read_header
from actors_engine.server.checkpoint.gguf_pre_tokenizers import PRE_TOKENIZERS
from actors_engine.server.checkpoint.gguf_tokenizer import end_tokens
from actors_engine.server.checkpoint.reading import read_checkpoint
from actors_engine.server.engine.tokenizer import load_tokenizer
from support.edited import ignored_lines
from support.gguf_models import FOLDER, edited, sample_file
from support.hub import local_hub
from support.local import generate

LLAMA_CPP_IDS = json.loads((FOLDER / "llama_cpp_ids.json").read_text())
TEXTS = LLAMA_CPP_IDS["texts"]
CHAT = [{"role": "user", "content": "Hi"}]
SHARDS = sorted(FOLDER.glob("mistral-*.gguf"))


def read(name, **options):
    config = parse_options(EngineConfig, {"model": str(name)}, options)
    info, _ = read_checkpoint(config, lambda source: load_tokenizer(source, None))
    return info


def start(name, **options):
    return generate(name, [], kernels="reference", num_threads=1, **options).runtime


def tokenizer_with(name, keys):
    header = read_header(str(sample_file(name)))
    return load_tokenizer(header._replace(keys=header.keys | keys), None)


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_gives_llama_cpps_ids(name):
    tokenizer = tokenizer_with("qwen3", {"tokenizer.ggml.pre": name})
    expected = dict(zip(TEXTS, LLAMA_CPP_IDS[name], strict=True))
    if name == "kimi-k2":  # llama.cpp parts a combining accent from its word. Kimi's own tokenizer does not, nor do we.
        expected = {text: ids for text, ids in expected.items() if "\u0301" not in text}
    assert {text: tokenizer.encode(text, add_special_tokens=True) for text in expected} == expected


@pytest.mark.parametrize("name", ["mistral", "gemma3"])
def test_sentencepiece_gives_llama_cpps_ids(name):
    tokenizer = load_tokenizer(sample_file(name), None)
    assert [tokenizer.encode(text, add_special_tokens=True) for text in TEXTS] == LLAMA_CPP_IDS[name]


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_tokens_spell_their_text_and_only_control_tokens_are_skipped(name):
    tokenizer = load_tokenizer(sample_file(name), None)
    for text in TEXTS:
        tokens = tokenizer.encode(text, add_special_tokens=False)
        assert b"".join(tokenizer.token_bytes(token, False) for token in tokens) == text.encode()
    assert tokenizer.decode(tokens, skip_special_tokens=True) == "a b<think>c</think>\n"


def test_the_templates_and_the_end_tokens_come_from_the_file():
    tokenizer = tokenizer_with("mistral", {"tokenizer.chat_template.tool_use": "with tools"})
    assert tokenizer.render_chat(CHAT) == "<s>user: Hi<|im_end|>assistant:"
    assert tokenizer.render_chat(CHAT, tools=[{"name": "look"}]) == "with tools"
    assert tokenizer.decode(read(sample_file("mistral")).end_tokens) == "</s><|im_end|>"


@pytest.mark.parametrize(("third", "ends"), [(b"<|return|>", {0, 2, 3}), (b"other", {0, 1, 2})])
def test_the_end_of_a_thought_does_not_end_a_reply_of_gpt_oss(third, ends):
    texts = b"<|endoftext|>", b"<|end|>", third, b"<|call|>"
    header = read_header(str(sample_file("gpt-oss")))  # whose own end token is the third
    header.keys["tokenizer.ggml.tokens"] = StringArray(b"".join(struct.pack("<Q", len(text)) + text for text in texts))
    header.keys["tokenizer.ggml.token_type"] = [3] * len(texts)
    assert set(end_tokens(header)) == ends


def test_a_sentencepiece_token_that_would_take_long_to_split_is_refused():
    tokens = StringArray(struct.pack("<Q", 5000) + b"a" * 5000)
    with pytest.raises(ConfigError, match="a token of 5,000 characters"):
        tokenizer_with("mistral", {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": [1]})


def test_another_tokenizer_stands_in_for_an_unknown_one(tmp_path, checkpoint):
    file = edited("qwen3", tmp_path / "model.gguf", {"tokenizer.ggml.pre": "novel"})
    with pytest.raises(ConfigError, match=r"unknown pre-tokenizer 'novel'.*--tokenizer"):
        start(file)
    assert start(file, tokenizer=checkpoint()).tokenizer.render_chat(CHAT) == "<user>Hi<|end|><assistant>"


def test_a_file_is_found_under_any_name_and_alone_in_a_folder(tmp_path):
    folder = tmp_path / "my models"
    folder.mkdir()
    file = shutil.copy(sample_file("qwen3"), folder / "Tiny one.Q8_0.GGUF")
    shutil.copy(file, folder / "mmproj-F16.gguf")
    (tmp_path / "link").symlink_to(file)
    assert {read(name).weight_files for name in (file, folder, f"{folder}:q8_0")} == {(str(file),)}
    assert read(tmp_path / "link").family == "qwen3"

    shutil.copy(file, folder / "tiny-Q4_0.gguf")
    with pytest.raises(ConfigError, match=r"several GGUF models.*one of Q4_0, Q8_0$"):
        read(folder)
    with pytest.raises(ConfigError, match="there is no file"):
        read(folder / "absent.gguf")


def test_safetensors_are_preferred_to_a_gguf_file_beside_them(tmp_path, checkpoint):
    folder = shutil.copytree(checkpoint(), tmp_path / "both")
    shutil.copy(sample_file("qwen3"), folder)
    assert read(folder).family == "llama"


def test_any_shard_stands_for_all_and_a_missing_one_is_named(tmp_path):
    assert read(SHARDS[1]).weight_files == tuple(map(str, SHARDS))
    for shard in SHARDS[::2]:
        shutil.copy(shard, tmp_path)
    with pytest.raises(ConfigError, match=f"lacks {SHARDS[1].name}"):
        read(tmp_path)
    with pytest.raises(ConfigError, match="is shard 1 of 3, but its name says otherwise"):
        read(shutil.copy(SHARDS[0], tmp_path / "renamed.gguf"))


def with_type(data, number):
    """The type of the last tensor stands before its offset, which ends the header."""
    header = parse_header("", data)
    last = list(header.tensors.values())[-1]
    position = data.index(last.name.encode()) + len(last.name) + 4 + 8 * len(last.shape)
    return data[:position] + struct.pack("<I", number) + data[position + 4 :]


def with_number(data, key, number, skip=4, code="<I"):
    """The number stands `skip` bytes after the key, whose type is the first four."""
    position = data.index(key.encode()) + len(key) + skip
    return data[:position] + struct.pack(code, number) + data[position + struct.calcsize(code) :]


DAMAGES = {
    "is empty": lambda data: b"",
    "cut off or damaged within its header": lambda data: data[:3000],
    "is cut off: it has": lambda data: data[:-40],
    "not a GGUF file": lambda data: b"<html>" + data,
    "Git LFS": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "old GGML format": lambda data: b"tjgg" + data[4:],
    "version 9": lambda data: data[:4] + struct.pack("<I", 9) + data[8:],
    "big-endian": lambda data: data[:4] + struct.pack(">I", 3) + data[8:],
    "has the length": lambda data: data[:8] + b"\xff" * 8 + data[16:],
    "has the length 1,000,000 ": lambda data: data[:16] + struct.pack("<Q", 10**6) + data[24:],
    "has the length 10,000,000 ": lambda data: with_number(data, "tokenizer.ggml.token_type", 10**7, 8, "<Q"),
    "unknown type 99": lambda data: with_type(data, 99),
    "is all zeros": lambda data: data[:-20000] + bytes(20000),
    "not a number": lambda data: data[:-20000] + b"\xff" * 20000,
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_damaged_file_is_refused(tmp_path, message):
    (tmp_path / "model.gguf").write_bytes(DAMAGES[message](sample_file("qwen3").read_bytes()))
    with pytest.raises(ConfigError, match=message):
        start(tmp_path / "model.gguf")


def test_noise_in_a_header_raises_only_our_errors():
    data = sample_file("qwen3").read_bytes()
    end = min(tensor.offset for tensor in parse_header("", data).tensors.values())
    chance = random.Random(0)
    refused = 0
    for _ in range(300):
        position = chance.randrange(end)
        try:
            parse_header("", data[:position] + chance.randbytes(4) + data[position + 4 :])
        except ConfigError:
            refused += 1
    assert refused > 100


VECTOR = np.ones(32, "f")
NOISE = np.full((64, 34), 255, np.uint8), gguf.GGMLQuantizationType.Q8_0
REFUSED = {
    "architecture 'mamba' is not supported": ({"general.architecture": "mamba"}, {}),
    "LoRA adapter": ({"general.type": "adapter"}, {}),
    "quantization_version 1": ({"general.quantization_version": 1}, {}),
    "qwen3.block_count is missing": ({"qwen3.block_count": None}, {}),
    r"qwen3.attention.head_count_kv is \[2, 1\]": ({"qwen3.attention.head_count_kv": [2, 1]}, {}),
    "qwen3.block_count is 5000, but": ({"qwen3.block_count": 5000}, {}),
    "qwen3.rope.dimension_count is 8": ({"qwen3.rope.dimension_count": 8}, {}),
    "qwen3.rope.scaling.type is 'longrope'": ({"qwen3.rope.scaling.type": "longrope"}, {}),
    "qwen3.attention.causal is False": ({"qwen3.attention.causal": False}, {}),
    "qwen3.final_logit_softcapping is 30": ({"qwen3.final_logit_softcapping": 30.0}, {}),
    "tokenizer 'bert'": ({"tokenizer.ggml.model": "bert"}, {}),
    "too old to name its pre-tokenizer": ({"tokenizer.ggml.pre": None}, {}),
    "tokenizer.ggml.merges has the wrong type": ({"tokenizer.ggml.merges": 3}, {}),
    "merges do not fit its tokens": ({"tokenizer.ggml.merges": ["<|im_end|> <|im_end|>"]}, {}),
    "blk.0.attn_sinks.weight has no place": ({}, {"blk.0.attn_sinks.weight": VECTOR}),
    "blk.0.ffn_down.bias in model.gguf has no place": ({}, {"blk.0.ffn_down.bias": VECTOR}),
    "lacks the tensor blk.1.ffn_up.weight": ({}, {"blk.1.ffn_up.weight": None}),
    r"blk.0.ffn_gate.weight does not fit": ({"qwen3.feed_forward_length": 32}, {}),
    "has the type I32": ({}, {"output_norm.weight": VECTOR.astype(np.int32)}),
    "blk.0.ffn_up.weight has a scale that is not a number": ({}, {"blk.0.ffn_up.weight": NOISE}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_be_computed_wrongly_is_refused_by_name(tmp_path, message):
    with pytest.raises(ConfigError, match=message):
        start(edited("qwen3", tmp_path / "model.gguf", *REFUSED[message]))


def test_a_damaged_count_of_heads_is_refused_before_memory_is_taken_for_them(tmp_path):
    sizes = {"attention.head_count": 2**30, "attention.key_length": 2**30}
    absent = {"attention.value_length": None, "rope.dimension_count": None}
    keys = {f"llama.{key}": value for key, value in (sizes | absent).items()}
    with pytest.raises(ConfigError, match=r"blk\.0\.attn_q\.weight does not fit"):
        start(edited("llama3", tmp_path / "model.gguf", keys))


def test_sizes_that_contradict_each_other_are_blamed_on_the_header(tmp_path):
    with pytest.raises(ConfigError, match="its header: in qk_nope_head_dim"):
        read(edited("deepseek", tmp_path / "model.gguf", {"deepseek2.rope.dimension_count": 4096}))


def test_other_keys_are_reported_as_ignored(tmp_path, caplog):
    keys = {"qwen3.novelty": 1, "general.sampling.temp": 0.5, "tokenizer.ggml.suppress_tokens": [3], "general.url": "x"}
    read(edited("qwen3", tmp_path / "model.gguf", keys))
    (line,) = ignored_lines(caplog)
    assert line.endswith(": qwen3.novelty, general.sampling.temp, tokenizer.ggml.suppress_tokens in its header")


def test_a_draft_model_with_other_tokens_is_refused():
    drafting = {"decoding_type": "DraftTarget", "speculative_model": str(sample_file("gemma3")), "max_draft_len": 2}
    with pytest.raises(ConfigError, match="another vocabulary"):
        read(sample_file("qwen3"), speculative_config=drafting)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with local_hub(monkeypatch, tmp_path / "cache") as hub:
        yield hub


@pytest.fixture
def repository(tmp_path):
    folder = tmp_path / "Tiny-GGUF"
    (folder / "Q8_0").mkdir(parents=True)
    shutil.copy(sample_file("qwen3"), folder / "Tiny-Q4_K_M.gguf")
    shutil.copy(sample_file("qwen2"), folder / "Tiny-UD-Q4_K_XL.gguf")
    shutil.copy(sample_file("qwen2"), folder / "mmproj-F16.gguf")
    for shard in SHARDS:
        shutil.copy(shard, folder / "Q8_0" / shard.name.replace("mistral", "tiny.q8_0"))
    return folder


def cached(tmp_path):
    return sorted(path.name for path in (tmp_path / "cache").rglob("*.gguf"))


def test_a_tag_downloads_only_its_file_which_then_works_offline(hub, repository, tmp_path):
    name = f"{hub.publish(repository)}:Q4_K_M"
    assert start(name).tokenizer.render_chat(CHAT) == "<s>user: Hi<|im_end|>assistant:"
    assert cached(tmp_path) == ["Tiny-Q4_K_M.gguf"]
    hub.go_offline()
    assert read(name).family == "qwen3"


def test_a_tag_finds_shards_in_a_folder_and_a_files_name_is_a_tag_too(hub, repository):
    name = hub.publish(repository)
    assert len(read(f"{name}:Q8_0").weight_files) == len(SHARDS)
    assert read(f"{name}:q4_k_xl").weight_files == read(f"{name}:Tiny-UD-Q4_K_XL.gguf").weight_files


@pytest.mark.parametrize("tag", ["", ":Q4_K", ":F16"])
def test_without_one_of_its_tags_the_repository_lists_them(hub, repository, tag):
    (repository / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(ConfigError, match=r"one of Q4_K_M, Q8_0, UD-Q4_K_XL$"):
        read(hub.publish(repository) + tag)


@pytest.mark.parametrize("key", ["general.architecture", "tokenizer.ggml.pre"])
def test_an_unsupported_file_is_refused_before_it_is_downloaded(hub, repository, tmp_path, key):
    edited("qwen3", repository / "Tiny-Q4_K_M.gguf", {key: "novel"})
    with pytest.raises(ConfigError, match="'novel'"):
        read(f"{hub.publish(repository)}:Q4_K_M")
    assert cached(tmp_path) == []


def test_a_shard_that_the_repository_lacks_is_named_before_any_is_downloaded(hub, repository, tmp_path):
    max((repository / "Q8_0").iterdir()).unlink()
    with pytest.raises(ConfigError, match=r"lacks Q8_0/tiny\.q8_0-00003-of-00003\.gguf"):
        read(f"{hub.publish(repository)}:Q8_0")
    assert cached(tmp_path) == []
