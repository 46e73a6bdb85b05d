"""Kimi's tokenizer, against the tiktoken library on the same file."""

import base64
import json
import random
import subprocess
import sys
from collections import Counter
from itertools import pairwise

import pytest
import tiktoken

from actors_engine import ConfigError
from actors_engine.server.engine.tokenizer import load_tokenizer

# As Moonshot publishes it.
LETTERS = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
WORD = r"[^\r\n\p{{L}}\p{{N}}]?{0}{2}{1}{3}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        WORD.format(*LETTERS, "*", "+"),
        WORD.format(*LETTERS, "+", "*"),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
PIECES = [*"aAbB  \n\r\t/.'1270中文かé\u0301Ж🙂", "'LL", "'s", "camelCase", "aaaa", "々"]
NAMED = {0: ("[BOS]", True), 1: ("[EOS]", True), 2: ("<|im_end|>", True), 11: ("<think>", False), 255: ("[PAD]", True)}


def random_text(rng, length):
    return "".join(rng.choices(PIECES, k=length))


def train_ranks(merges=300):
    """On a text that is not split into words, so that the merges show where a pattern splits."""
    tokens = [bytes([byte]) for byte in range(256)]
    text = [bytes([byte]) for byte in random_text(random.Random(0), 1500).encode()]
    while len(tokens) < 256 + merges:
        ((pair, _),) = Counter(pairwise(text)).most_common(1)
        joined = []
        for piece in text:
            joined.append(joined.pop() + piece if (*joined[-1:], piece) == pair else piece)
        text = joined
        tokens = list(dict.fromkeys([*tokens, b"".join(pair)]))
    return {token: rank for rank, token in enumerate(tokens)}


@pytest.fixture(scope="module")
def ranks():
    return train_ranks()


@pytest.fixture
def folder(ranks, tmp_path):
    (tmp_path / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(t), r) for t, r in ranks.items()))
    added = {len(ranks) + at: {"content": text, "special": special} for at, (text, special) in NAMED.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added}
    config |= {"bos_token": "[BOS]", "eos_token": "[EOS]", "auto_map": {"AutoTokenizer": ["absent.Code", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}<|im_end|>")
    return tmp_path


def test_its_ids_are_tiktokens(ranks, folder):
    special = {text: len(ranks) + at for at, (text, _) in NAMED.items()}
    special[f"<|reserved_token_{len(ranks) + 3}|>"] = len(ranks) + 3
    theirs = tiktoken.Encoding("tiny", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    ours = load_tokenizer(folder, None)
    rng = random.Random(1)
    for _ in range(300):
        text = random_text(rng, 30) + rng.choice(list(special)) + random_text(rng, 30)
        tokens = ours.encode(text, add_special_tokens=True)
        assert tokens == theirs.encode(text, allowed_special="all")
        assert ours.decode(tokens) == text
    assert ours.end_token == special["[EOS]"]
    assert ours.decode([special["<think>"], special["<|im_end|>"]], skip_special_tokens=True) == "<think>"
    assert ours.render_chat([{"role": "user", "content": "Hi"}]) == "Hi<|im_end|>"


def test_line_ends_and_a_bom_make_no_difference(folder):
    before = load_tokenizer(folder, None).as_json()
    file = folder / "tiktoken.model"
    file.write_text(file.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert load_tokenizer(folder, None).as_json() == before


@pytest.mark.slow
def test_it_imports_neither_torch_nor_tiktoken(folder):
    script = "import sys; from actors_engine.server.engine.tokenizer import load_tokenizer as load; "
    script += "load(sys.argv[1], None).encode('a', True); assert not {'torch', 'tiktoken'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script, folder], check=True)


@pytest.mark.parametrize(
    ("file", "old", "new", "complaint"),
    [
        ("tiktoken.model", "AA== 0", "version https://git-lfs.github.com/spec/v1", "line 1 is not a token in base64"),
        ("tiktoken.model", "AQ== 1\n", "", "its ranks have a gap"),
        ("tiktoken.model", "AQ== 1", "AAEC 1", "some bytes have no token"),
        ("tiktoken.model", "AQ== 1", "AAEC" * 400 + " 1", "the token in line 2 has 1,200 bytes"),
        ("tokenizer_config.json", "TikTokenTokenizer", "Other", "tokenizer_class is 'Other'"),
        ("tokenizer_config.json", '"556"', '"5"', "it adds the token 5"),
        ("tokenizer_config.json", "<think>", "[PAD]", "or one twice"),
        ("tokenizer_config.json", "<think>", "a", "its token 'a' is in tiktoken.model already"),
    ],
    ids=lambda value: value[:20],
)
def test_damage_is_named(folder, file, old, new, complaint):
    (folder / file).write_text((folder / file).read_text().replace(old, new, 1))
    with pytest.raises(ConfigError, match=complaint):
        load_tokenizer(folder, None)
