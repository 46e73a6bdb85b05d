import json
from unittest import mock

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Backend

from actors_engine import ConfigError, RequestError
from actors_engine.server.engine.tokenizer import Tokenizer, load_tokenizer
from support import SMOLLM, tiny

CHAT = [{"role": "user", "content": "Is 17 prime? ¿Sí? 😀"}, {"role": "assistant", "content": "Yes."}] * 2


@pytest.fixture(scope="module")
def smollm():
    return load_tokenizer(SMOLLM, None)


@pytest.fixture(scope="module")
def sentencepiece():
    return load_tokenizer(tiny.sentencepiece_tokenizer(), None)


@given(text=st.text("a é€😀\n\t<>Ġ"))
def test_the_tokens_bytes_spell_the_text(smollm, sentencepiece, text):
    for tokenizer in (smollm, sentencepiece):
        assert b"".join(tokenizer.token_bytes(token, False) for token in tokenizer.encode(text, False)) == text.encode()


def test_chats_are_rendered_and_encoded_as_by_transformers(smollm):
    expected = transformers.AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(CHAT, add_generation_prompt=True)
    assert smollm.encode(smollm.render_chat(CHAT), False) == expected["input_ids"]


def test_a_template_of_ones_own(checkpoint, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages | length }}\n!", "utf-8-sig", newline="\r\n")
    assert load_tokenizer(checkpoint(), str(tmp_path / "chat.jinja")).render_chat(CHAT) == "4\n!"
    with pytest.raises(RequestError, match="refused these messages: no way"):
        load_tokenizer(checkpoint(), "{{ raise_exception('no way') }}").render_chat(CHAT)
    with pytest.raises(ConfigError, match="neither a file nor a Jinja template"):
        load_tokenizer(checkpoint(), "absent.jinja")
    with pytest.raises(ConfigError, match="broken in line 1"):
        load_tokenizer(checkpoint(), "{% for m in messages %}")


def save_tokenizer(folder, add_bos_token, post_processor=None):
    wrapped = tiny.byte_tokenizer()
    wrapped.bos_token = "<|stop|>"
    wrapped.backend_tokenizer.post_processor = post_processor or processors.ByteLevel()
    wrapped.save_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"add_bos_token": add_bos_token}))
    return load_tokenizer(folder, None)


def test_a_bos_that_only_tokenizer_config_asks_for_comes_first_and_once(tmp_path):
    bos = tiny.OTHER_END
    tokenizer = save_tokenizer(tmp_path / "config", add_bos_token=True)
    (a,) = tokenizer.encode("a", False)
    assert tokenizer.encode("a", True) == tokenizer.encode("<|stop|>a", True) == [bos, a]
    assert Tokenizer.from_parts(*tokenizer.parts()).encode("a", True) == [bos, a]  # as a router has it
    adding = processors.TemplateProcessing("<|stop|> $A", special_tokens=[("<|stop|>", bos)])
    assert save_tokenizer(tmp_path / "both", True, adding).encode("a", True) == [bos, a]
    assert save_tokenizer(tmp_path / "neither", False).encode("a", True) == [a]


PIECES = ["a", "ab", " ", "\n", "1", "12", "é", "😀", "<s>", "'s", "-", "word "]


def trained_tokenizer(normalizer, pre_tokenizer):
    backend = Backend(models.BPE())
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    texts = [first * count + second * count for first in PIECES for second in PIECES for count in (1, 3, 8)]
    trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=["<s>"], max_token_length=8, show_progress=False)
    backend.train_from_iterator(texts, trainer)
    backend.post_processor = processors.TemplateProcessing("<s> $A <s>", special_tokens=[("<s>", 0)])
    return load_tokenizer(backend, None)


@pytest.fixture(scope="module")
def kinds_of_tokenizer(smollm):
    """Beside SmolLM2's, one that never splits, as Llama 2's, and one that splits digits in threes, as Llama 3's."""
    unsplit = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    in_threes = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+|\s*\n+|\s+(?!\S)|\s+"), "isolated")
    return smollm, trained_tokenizer(unsplit, None), trained_tokenizer(normalizers.NFC(), in_threes)


@given(runs=st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from([1, 2, 7, 100, 900])), min_size=5, max_size=30))
def test_a_text_that_is_tokenised_in_windows_gets_the_tokens_of_the_whole(kinds_of_tokenizer, runs):
    text = "".join(piece * count for piece, count in runs)
    with mock.patch.multiple("actors_engine.server.engine.long_texts", WINDOW=1024, OVERLAP=512, COMPARED=32):
        for tokenizer in kinds_of_tokenizer:
            assert tokenizer.encode(text, True) == tokenizer.wrapped.backend_tokenizer.encode(text).ids
