"""Both back ends on vocabularies that are shaped like Mistral's and Gemma's."""

import pytest

from actors_engine.actors.grammar.backend import load_backend
from actors_engine.actors.grammar.matcher import Matchers
from actors_engine.actors.spelling import Spelling
from actors_engine.protocol import grammar as g
from actors_engine.protocol.messages import Grammar
from support import tiny


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
@pytest.mark.parametrize("size", [260, 400], ids=["the tokenizer has more tokens", "the model has"])
def test_a_sentencepiece_vocabulary(backend, size):
    tokenizer = tiny.sentencepiece_tokenizer()
    tokenizer.add_special_tokens(["</s>", *(f"<image{n}>" for n in range(70))])
    vocabulary = g.Vocabulary(tokenizer.to_str(), size, (end := tokenizer.token_to_id("</s>"),))
    loaded = load_backend(g.StartWorker(1, backend, vocabulary))
    matchers = Matchers(loaded, vocabulary)
    matchers.load(g.Compiled(1, loaded.compile(Grammar("regex", "a aé"))))
    feed, text = g.Feed(0, (), g.Opening(1, (end,))), b""
    while end not in feed.tokens:
        (mask,) = matchers.advance(g.Advance((feed,), (), ())).masks
        assert len(mask.bits) == -(-size // 32) * 4
        feed = g.Feed(0, (int.from_bytes(mask.bits, "little").bit_length() - 1,), None)
        text += Spelling(tokenizer).token_bytes(feed.tokens[0], True)
    assert text.decode() == "a aé"
