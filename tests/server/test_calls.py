"""Tool calls and thoughts without a model: what the grammar lets through, and what the parser makes of it."""

import json
import random

import jsonschema
import pytest

from actors_engine.actors.grammar.backend import GrammarError
from actors_engine.actors.output.output import Output
from actors_engine.protocol import messages as m
from actors_engine.protocol.constraints import Grammar, ReplySpec, Thought
from actors_engine.protocol.formats import FORMATS, MARKERS
from actors_engine.protocol.reply_events import TextDelta, ThoughtDelta
from actors_engine.server.api.chat.turns import Function, Turn
from actors_engine.server.api.content import add_events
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
    "kimi_k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.get_weather:11<|tool_call_argument_begin|>ARGS"
    "<|tool_call_end|><|tool_call_begin|>functions.get_time:12<|tool_call_argument_begin|>{}<|tool_call_end|>"
    "<|tool_calls_section_end|>",
    "qwen3_coder": "<tool_call>\n<function=get_weather>\n<parameter=city>\nCITY\n</parameter>\n</function>\n"
    "</tool_call>\n<tool_call>\n<function=get_time>\n</function>\n</tool_call>\n",
    "seed_oss": "<seed:tool_call>\n<function=get_weather>\n<parameter=city>CITY</parameter>\n</function>\n"
    "</seed:tool_call>\n<seed:tool_call>\n<function=get_time>\n</function>\n</seed:tool_call>",
    "glm45": "<tool_call>get_weather\n<arg_key>city</arg_key>\n<arg_value>CITY</arg_value>\n</tool_call>\n"
    "<tool_call>get_time\n</tool_call>",
    "glm47": "<tool_call>get_weather<arg_key>city</arg_key><arg_value>CITY</arg_value></tool_call>"
    "<tool_call>get_time</tool_call>",
    "minimax_m2": '<minimax:tool_call>\n<invoke name="get_weather">\n<parameter name="city">CITY</parameter>\n'
    '</invoke>\n<invoke name="get_time">\n</invoke>\n</minimax:tool_call>',
    "gemma4": '<|tool_call>call:get_weather{city:<|"|>CITY<|"|>}<tool_call|><|tool_call>call:get_time{}<tool_call|>',
    "pythonic": "[get_weather(city='CITY'), get_time()]",
    "lfm2": "<|tool_call_start|>[get_weather(city='CITY'), get_time()]<|tool_call_end|>",
}
SAID["mistral_think"] = SAID["mistral_v11"]
DELIMITED = [name for name in FORMATS if name != "harmony"]  # which has one call in a reply, and its own tests


def said(form):
    text = SAID[form].replace("!", BAR).replace("~", LOW).replace("[ARGS]", "[#]")
    return text.replace("ARGS", BOTH[0][2]).replace("[#]", "[ARGS]").replace("CITY", 'a}"b')


@pytest.fixture(scope="module")
def writer():
    return Writer("llguidance")


def grammar(form="hermes", tools=TOOLS, answer=None, thought=None, **turn):
    spec = ReplySpec(form, thought, Turn([], tools, **turn).calls())
    return Grammar("json" if answer else "text", json.dumps(answer) if answer else "", spec)


def fold(events):
    blocks = []
    add_events(blocks, events)
    return [(block.kind, block.name, block.text) for block in blocks]


def read(grammar, pieces):
    parser = FORMATS[grammar.reply.format].parser(grammar.reply, grammar.constrains_answer)
    events = [event for piece in pieces for event in parser.feed(piece)]
    return fold(events + parser.feed("", final=True))


def through_the_output_actor(spec, text, **options):
    """Returns the last delta. Each byte of the text is a token, and all arrive in one step."""
    output = Output(lambda token, _: bytes([token]))
    output.handle(m.Submit(0, m.Prompt((1,)), m.Generate(999), text=m.TextOptions(reply=spec, **options)), 0)
    *_, (_, written) = output.handle(m.Deltas((m.Delta(0, tuple(text.encode()), ending=m.Ending("length")),)), 0)
    return written.deltas[0]


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("form", DELIMITED)
def test_each_familys_own_calls_pass_and_are_read(writer, form, choice):
    held, text = grammar(form, choice=choice), said(form)
    assert writer.accepts(held, text)
    spelled = [writer.spelled[token].decode(errors="replace") for token in writer.tokens]
    assert all(spelled.count(marker) == text.count(marker) for marker in MARKERS)
    assert read(held, [text]) == read(held, text) == BOTH
    assert read(held, [FORMATS[form].write_calls([part[1:] for part in BOTH])]) == BOTH
    assert not writer.accepts(held, text.replace("city", "town"))
    assert not writer.accepts(grammar(form, choice=choice, parallel=False), text)
    assert writer.accepts(held, "Hello") == (choice == "auto")


@pytest.mark.parametrize("form", DELIMITED)
def test_with_a_schema_too_the_model_gives_either(writer, form):
    held = grammar(form, answer={"type": "object", "properties": {"name": {"type": "string"}}})
    for text, parts in ((said(form), BOTH), ('{"name": "get_it"}', [("text", "", '{"name": "get_it"}')])):
        assert writer.accepts(held, text)
        assert read(held, text) == parts
    assert not writer.accepts(held, "Hello")


def test_xgrammar_can_hold_the_answer():
    held, writer = grammar(answer=CITY, thought=Thought(True, 3)), Writer("xgrammar")
    assert writer.accepts(held, 'ab</think>\n\n{"city": "x"}')
    assert writer.accepts(held, "</think>\n\n" + said("hermes"))
    assert not writer.accepts(held, "</think>\n\nHello")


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
    held = grammar(list(FORMATS)[seed % len(FORMATS)], choice="required", thought=thought)

    def choose(_, allowed):
        long = [token for token in allowed if len(writer.spelled[token]) > 1]
        return rng.choice(long if long and rng.random() < 0.5 else allowed)

    text = writer.text(writer.write(held, choose)[0]).decode(errors="replace")
    cuts = sorted(rng.choices(range(len(text)), k=9))
    parts = read(held, [text])
    assert parts == read(held, text) == read(held, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)])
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
    def held(strict):
        return grammar("mistral_v11", [Function("f", "", {"properties": {"x": property}, "required": ["x"]}, strict)])

    assert writer.accepts(held(False), f'[TOOL_CALLS]f[ARGS]{{"x": {good}}}')
    assert not writer.accepts(held(False), f'[TOOL_CALLS]f[ARGS]{{"x": {bad}}}' if bad else "[TOOL_CALLS]f[ARGS]1")
    with pytest.raises(GrammarError, match="strict tool f") as refusal:
        writer.accepts(held(True), "")
    assert refusal.value.param == "tools"


@pytest.mark.parametrize("odd", [{"type": "string", "pattern": "(?=a)"}, {"$ref": "#/missing"}, {"type": 5}])
def test_one_odd_property_leaves_the_others_enforced(writer, odd):
    schema = {"properties": {"n": {"type": "integer"}, "x": odd}, "required": ["n"]}
    held = grammar("mistral_v11", [Function("f", "", schema)])
    assert writer.accepts(held, '[TOOL_CALLS]f[ARGS]{"n": 1, "x": "a"}')
    assert not any(writer.accepts(held, f"[TOOL_CALLS]f[ARGS]{bad}") for bad in ("{}", '{"n": "a"}'))


def test_a_tool_may_have_hundreds_of_optional_properties(writer):
    schema = {"properties": {f"p{n}": {"type": "integer"} for n in range(600)}}
    assert writer.accepts(
        grammar("mistral_v11", [Function("f", "", schema)]), '[TOOL_CALLS]f[ARGS]{"p7": 1, "p599": 2}'
    )


@pytest.mark.parametrize("form", DELIMITED)
def test_a_stop_string_counts_in_the_text_but_not_in_calls(form):
    def cut(text):
        delta = through_the_output_actor(grammar(form).reply, text, stop=("\n", '"', "<", "["))
        return fold(delta.events), delta.ending.cause

    assert cut(said(form)) == (BOTH, None)
    assert cut("1 < 2" + said(form)) == ([("text", "", "1 ")], "<")


def test_the_output_actor_splits_off_a_thought_and_counts_its_tokens():
    spec = ReplySpec("hermes", Thought(begun=False, budget=None))
    thought = "<think>\nhm</think>"
    delta = through_the_output_actor(spec, thought + "\n\nYes. No.", stop=(".",))
    assert (delta.events, delta.thought_tokens) == ((ThoughtDelta("hm"), TextDelta("Yes")), len(thought))
    delta = through_the_output_actor(spec, "Yes</think>")
    assert (delta.events, delta.thought_tokens) == ((TextDelta("Yes</think>"),), 0)


@pytest.mark.parametrize("begun", [True, False])
def test_a_grammar_binds_only_what_follows_the_thought(writer, begun):
    held, opening = grammar(tools=[], answer=CITY, thought=Thought(begun, None)), "" if begun else "<think>"
    text = opening + '\nno JSON</think>\n\n{"city": "x"}'
    assert writer.accepts(held, text)
    assert read(held, text) == [("thought", "", "no JSON"), ("text", "", '{"city": "x"}')]
    assert not writer.accepts(held, opening + "no JSON</think>\n\nno JSON")
    assert not writer.accepts(held, opening + "unfinished")
    assert writer.accepts(held, '{"city": "x"}') == (not begun)


def test_a_budget_ends_the_thought(writer):
    held = grammar(tools=[], thought=Thought(False, 3))
    assert writer.accepts(held, "<think>xyz</think>and more than three")
    assert writer.accepts(held, "no thought at all")
    assert not writer.accepts(held, "<think>wxyz</think>")
