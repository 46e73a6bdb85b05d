import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from actors_engine import ConfigError, RequestError
from actors_engine.server.tokenizer import load_tokenizer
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
