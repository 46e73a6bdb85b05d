"""Tool calls and thoughts without a model: what the grammar lets through, and what the reader makes of it."""

import json
import random

import jsonschema
import pytest

from actors_engine.actors.grammar.backend import GrammarError
from actors_engine.actors.output.parts import PartReader
from actors_engine.actors.output.text import TextCutter
from actors_engine.protocol.constraints import CALL_FORMATS, MARKERS, Grammar, Thought
from actors_engine.protocol.messages import TextOptions
from actors_engine.server.api.chat.turns import Function, Turn
from support.grammar_writer import Writer

CITY = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 30}}, "required": ["city"]}
TOOLS = [Function("get_weather", "", CITY, True), Function("get_time")]
BOTH = [("call", "get_weather", '{"city": "a}\\"b"}'), ("call", "get_time", "{}")]
BAR, LOW = "\uff5c", "\u2581"
# As each family's chat template writes them.
SAID = {
    "hermes": '<tool_call>\n{"name": "get_weather", "arguments": ARGS}\n</tool_call>\n'
    '<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>',
    "llama3": '<|python_tag|>{"name": "get_weather", "parameters": ARGS}; {"name": "get_time", "parameters": {}}',
    "mistral": '[TOOL_CALLS] [{"name": "get_weather", "arguments": ARGS}, {"name": "get_time", "arguments": {}}]',
    "mistral_v11": "[TOOL_CALLS]get_weather[ARGS]ARGS[TOOL_CALLS]get_time[ARGS]{}",
    "deepseek_v3": "<!tool~calls~begin!><!tool~call~begin!>function<!tool~sep!>get_weather\n```json\nARGS\n```"
    "<!tool~call~end!>\n<!tool~call~begin!>function<!tool~sep!>get_time\n```json\n{}\n```<!tool~call~end!>"
    "<!tool~calls~end!>",
    "deepseek_v31": "<!tool~calls~begin!><!tool~call~begin!>get_weather<!tool~sep!>ARGS<!tool~call~end!>"
    "<!tool~call~begin!>get_time<!tool~sep!>{}<!tool~call~end!><!tool~calls~end!>",
}


def said(form):
    text = SAID[form].replace("!", BAR).replace("~", LOW).replace("[ARGS]", "[#]")
    return text.replace("ARGS", BOTH[0][2]).replace("[#]", "[ARGS]")


@pytest.fixture(scope="module")
def writer():
    return Writer("llguidance")


def grammar(form="hermes", tools=TOOLS, answer=None, thought=None, **turn):
    calls = Turn([], tools, **turn).calls(form)
    return Grammar("json" if answer else "text", json.dumps(answer) if answer else "", calls, thought)


def read(grammar, pieces):
    reader, news = PartReader(grammar.thought, grammar.calls, grammar.kind != "text"), []
    for piece in pieces:
        news += reader.feed(piece)
    news += reader.feed("", final=True)
    assert [part.text for part in reader.parts] == ["".join(t for p, t in news if p is own) for own in reader.parts]
    return [(part.kind, part.name, part.text) for part in reader.parts]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("form", CALL_FORMATS)
def test_each_familys_own_calls_pass_and_are_read(writer, form, choice):
    own, text = grammar(form, choice=choice), said(form)
    assert writer.accepts(own, text)
    spelled = [writer.spelled[token].decode(errors="replace") for token in writer.tokens]
    assert all(spelled.count(marker) == text.count(marker) for marker in MARKERS)
    assert read(own, [text]) == read(own, text) == BOTH
    assert read(own, [CALL_FORMATS[form].write([part[1:] for part in BOTH])]) == BOTH
    assert not writer.accepts(own, text.replace("city", "town"))
    assert not writer.accepts(grammar(form, choice=choice, parallel=False), text)
    assert writer.accepts(own, "Hello") == (choice == "auto")


@pytest.mark.parametrize("form", CALL_FORMATS)
def test_with_a_schema_too_the_model_gives_either(writer, form):
    own = grammar(form, answer={"type": "object", "properties": {"name": {"type": "string"}}})
    for text, parts in ((said(form), BOTH), ('{"name": "get_it"}', [("text", "", '{"name": "get_it"}')])):
        assert writer.accepts(own, text)
        assert read(own, text) == parts
    assert not writer.accepts(own, "Hello")


def test_xgrammar_can_hold_the_answer():
    own, writer = grammar(answer=CITY, thought=Thought(True, 3)), Writer("xgrammar")
    assert writer.accepts(own, 'ab</think>\n\n{"city": "x"}')
    assert writer.accepts(own, "</think>\n\n" + said("hermes"))
    assert not writer.accepts(own, "</think>\n\nHello")


def test_text_may_come_before_calls(writer):
    text = "1 < 2, <tool> " + said("hermes")
    assert writer.accepts(grammar(), text)
    assert read(grammar(), text) == [("text", "", "1 < 2, <tool> "), *BOTH]
    assert read(grammar(), "cut at <tool_") == [("text", "", "cut at <tool_")]
    assert not writer.accepts(grammar(), '<tool_call>\n{"name": "made_up", "arguments": {}}\n</tool_call>')


@pytest.mark.parametrize("seed", range(60))
def test_whatever_is_written_is_read_as_valid_calls_however_it_is_cut(writer, seed):
    rng = random.Random(seed)
    thought = rng.choice([None, Thought(True, rng.randint(0, 9)), Thought(False, 4)])
    own = grammar(rng.choice(list(CALL_FORMATS)), choice="required", thought=thought)

    def choose(_, allowed):
        long = [token for token in allowed if len(writer.spelled[token]) > 1]
        return rng.choice(long if long and rng.random() < 0.5 else allowed)

    text = writer.text(writer.write(own, choose)[0]).decode(errors="replace")
    cuts = sorted(rng.choices(range(len(text)), k=9))
    parts = read(own, [text])
    assert parts == read(own, text) == read(own, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])
    assert parts[-1][0] == "call"
    for kind, name, arguments in parts[parts[0][0] == "thought" :]:
        assert kind == "call"
        jsonschema.validate(json.loads(arguments), CITY if name == "get_weather" else {"const": {}})


@pytest.mark.parametrize(
    ("property", "good", "bad"),
    [
        ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, "[1, 1]", '["a"]'),
        ({"type": "object", "propertyNames": {"maxLength": 1}}, '{"ab": 1}', "1"),
        ({"type": "string", "format": "made-up"}, '"a"', "1"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "1", '"a"'),
        ({"type": "string", "pattern": "(?=a)"}, '"b"', None),
        ({"$ref": "https://example.com/schema"}, "1", None),
        ({"type": 5, "properties": [], "anyOf": "x"}, "1", None),
    ],
)
def test_a_schema_is_refused_only_if_it_is_strict(writer, property, good, bad):
    def own(strict):
        return grammar("mistral_v11", [Function("f", "", {"properties": {"x": property}, "required": ["x"]}, strict)])

    assert writer.accepts(own(False), f'[TOOL_CALLS]f[ARGS]{{"x": {good}}}')
    assert not writer.accepts(own(False), f'[TOOL_CALLS]f[ARGS]{{"x": {bad}}}' if bad else "[TOOL_CALLS]f[ARGS]1")
    with pytest.raises(GrammarError, match="strict tool f"):
        writer.accepts(own(True), "")


@pytest.mark.parametrize("odd", [{"type": "string", "pattern": "(?=a)"}, {"$ref": "#/missing"}, {"type": 5}])
def test_one_odd_property_leaves_the_others_enforced(writer, odd):
    schema = {"properties": {"n": {"type": "integer"}, "x": odd}, "required": ["n"]}
    own = grammar("mistral_v11", [Function("f", "", schema)])
    assert writer.accepts(own, '[TOOL_CALLS]f[ARGS]{"n": 1, "x": "a"}')
    assert not any(writer.accepts(own, f"[TOOL_CALLS]f[ARGS]{bad}") for bad in ("{}", '{"n": "a"}'))


def test_a_tool_may_have_hundreds_of_optional_properties(writer):
    schema = {"properties": {f"p{n}": {"type": "integer"} for n in range(600)}}
    assert writer.accepts(
        grammar("mistral_v11", [Function("f", "", schema)]), '[TOOL_CALLS]f[ARGS]{"p7": 1, "p599": 2}'
    )


@pytest.mark.parametrize("form", CALL_FORMATS)
def test_a_stop_string_counts_in_the_text_but_not_in_calls(form):
    def cut(text):
        reader = PartReader(None, grammar(form).calls)
        cutter = TextCutter(TextOptions(("\n", '"', "<", "[")), reader.undecided)
        pieces = (cutter.push(bytes([byte])) for byte in text.encode() if cutter.stopped_by is None)
        return "".join(pieces), cutter.stopped_by

    assert cut(said(form)) == (said(form), None)
    assert cut("1 < 2" + said(form)) == ("1 ", "<")


@pytest.mark.parametrize("begun", [True, False])
def test_a_grammar_binds_only_what_follows_the_thought(writer, begun):
    own, opening = grammar(tools=[], answer=CITY, thought=Thought(begun, None)), "" if begun else "<think>"
    text = opening + '\nno JSON</think>\n\n{"city": "x"}'
    assert writer.accepts(own, text)
    assert read(own, text) == [("thought", "", "no JSON"), ("text", "", '{"city": "x"}')]
    assert not writer.accepts(own, opening + "no JSON</think>\n\nno JSON")
    assert not writer.accepts(own, opening + "unfinished")
    assert writer.accepts(own, '{"city": "x"}') == (not begun)


def test_a_budget_ends_the_thought(writer):
    own = grammar(tools=[], thought=Thought(False, 3))
    assert writer.accepts(own, "<think>xyz</think>and more than three")
    assert writer.accepts(own, "no thought at all")
    assert not writer.accepts(own, "<think>wxyz</think>")
