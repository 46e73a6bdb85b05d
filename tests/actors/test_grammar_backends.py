"""Which texts each back end lets through, on a vocabulary that is shaped like Mistral's and Gemma's."""

import json

import pytest

from actors_engine import GuidedDecodingParams
from actors_engine.actors.grammar.backend import GrammarError
from actors_engine.actors.grammar.loading import load_backend
from actors_engine.actors.grammar.matcher import Matchers
from actors_engine.actors.output.token_bytes import TokenDecoder
from actors_engine.protocol.messages import grammar as g
from actors_engine.server.engine.guided import read_grammar
from support import tiny


@pytest.fixture(scope="module", params=[(b, size) for b in ("llguidance", "xgrammar") for size in (263, 384)], ids=str)
def accepts(request):
    """With the first size the tokenizer has more tokens than the model, and with the second fewer."""
    (name, size), tokenizer = request.param, tiny.sentencepiece_tokenizer()
    tokenizer.add_tokens(["<call>", "</call>"])
    tokenizer.add_special_tokens(["</s>", "<file>", *(f"<image{n}>" for n in range(70))])
    vocabulary = g.Vocabulary(tokenizer.to_str(), size, (end := tokenizer.token_to_id("</s>"),))
    backend = load_backend(g.StartWorker(1, name, vocabulary))
    spelled = {token: data for token in range(size) if (data := TokenDecoder(tokenizer).token_bytes(token, True))}

    def check(text, longest=True, **constraint):
        """Whether the text can be written to its end, with the longest or the shortest tokens that are allowed."""
        matchers, rest = Matchers(backend, vocabulary), text.encode()
        matchers.load(g.Compiled(1, backend.compile(read_grammar(GuidedDecodingParams(**constraint)))))
        feed = g.Feed(0, (), g.Opening(1, (end,)))
        while True:
            (mask,) = matchers.advance(g.Advance((feed,), (), ())).masks
            if mask.ending:
                return not rest and mask.ending.reason == "stop"
            bits = int.from_bytes(mask.bits[0], "little")
            assert bits < 1 << size
            fitting = [token for token, data in spelled.items() if bits >> token & 1 and rest.startswith(data)]
            if not fitting:
                return not rest and bool(bits >> end & 1)
            token = (max if longest else min)(fitting, key=lambda token: len(spelled[token]))
            feed, rest = g.Feed(0, (token,), None), rest[len(spelled[token]) :]

    return check


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (r'root ::= "d\u00e9cembre \U0001F600\x41"', "décembre 😀A", "d\ue9cembre"),
        (r"root ::= [^\u0000-\u001F/]+", "a é", "a\tb"),
        (r"root ::= [^a&&b] [x\]-] .", "c-\n", "a-\n"),
        ('root ::= word "s" rest\nword ::= [a-z]+\nrest ::= "." | "(" rest ")"', "cats((.))", "cat."),
        ('root ::= (e "=" ws n "\\n")+\ne ::= n ("+" e)?\nn ::= [0-9]+ ws\nws ::= [ \\t\\n]*', "1+1= 2\n", "1=2"),
        (
            'root ::= start Item\n  item # a comment\nstart ::= | "x"{2}\nItem ::= "A"{1,}\nitem ::= "a"{0,2} "b"{0}',
            "AAa",
            "xA",
        ),
    ],
)
def test_ebnf_means_what_it_does_in_llama_cpp(accepts, grammar, good, bad):
    assert accepts(good, grammar=grammar)
    assert not accepts(bad, grammar=grammar)


def test_a_regex(accepts):
    assert accepts("a aé.x", regex=r"a aé[.].")
    assert not accepts("a aé.\n", regex=r"a aé[.].")


def test_a_literal_may_spell_an_added_token(accepts):
    assert accepts("cp <file> <call>", choice=["cp <file> <call>"])


@pytest.mark.parametrize("longest", [True, False])
def test_a_tag_binds_however_its_trigger_is_tokenised(accepts, longest):
    tag = {"triggers": ["<call>"], "structures": [{"begin": "<call>\n", "schema": {"const": 1}, "end": "\n</call>"}]}
    assert accepts("so <call>\n1\n</call> done", longest, structural_tag=tag)
    assert not accepts("so <call>\njunk", longest, structural_tag=tag)


@pytest.mark.parametrize(("triggers", "message"), [(["<file>"], "is a special token"), (["<", "@"], "trigger '@'")])
def test_a_tag_that_could_never_fire_is_refused(accepts, triggers, message):
    tag = {"triggers": triggers, "structures": [{"begin": "<file>", "schema": {}, "end": ";"}]}
    with pytest.raises(GrammarError, match=message):
        accepts("", structural_tag=tag)


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "string", "pattern": r"^C:\\[a-z]+$"}, r'"C:\users"'),
        ({"type": "string", "pattern": '^[^"]+$'}, json.dumps('a"b')),
        ({"enum": [1234567890123456789]}, "1234567890123456768"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1e-7}, "0"),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 1e-7}, ""),
        ({"type": "string", "format": "date"}, '"2023-02-29"'),
        ({"type": "string", "format": "ipv4"}, '"090.8.97.3"'),
        ({"type": "object", "minProperties": 2}, '{"a":1,"a":1}'),
    ],
)
def test_what_a_back_end_lets_through_wrongly_cannot_stop(accepts, schema, text):
    assert not accepts(text, json=schema)


@pytest.mark.parametrize("accepts", [("llguidance", 400)], indirect=True)
def test_the_second_opinion_counts_in_decimals(accepts):
    assert accepts("0.3", json={"type": "number", "multipleOf": 0.1})
