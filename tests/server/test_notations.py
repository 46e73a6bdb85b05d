"""Awkward arguments in each family's notation: what the grammar lets through, and what the parser makes of it."""

import functools
import json
import random

import jsonschema
import pytest

from actors_engine.actors.grammar.backend import GrammarError
from actors_engine.protocol.constraints import Grammar, ReplySpec
from actors_engine.protocol.formats import FORMATS
from actors_engine.protocol.reply_events import ArgumentsDelta, CallEnd, CallStart, join_events
from actors_engine.server.api.bodies import TemplateBody
from actors_engine.server.api.chat.turns import Call, ChatMessage, Function, Turn
from support import schemas
from support.chat_templates import TEMPLATES, service_with
from support.grammar_writer import Writer

WITH_A_NOTATION = [name for name, known in FORMATS.items() if known.notation]
ONE_OF_EACH_KIND = ["qwen3_coder", "seed_oss", "gemma4", "pythonic"]
PIECES = [
    *("7", "-1.5", "007", "true", "None", "null", "{}", "[1]", "é", "東京", "😀", "\n", " ", "\\", "\\n", "\x01"),
    *('"', "'", ",", ":", "=", ")", "]", "}", "<", "</", "<|", "<tool_call>", "</tool_call>", "</think>", "<|end|>"),
    *("</parameter>", "</arg_value>", '<|"|>', "</function>", "<|tool_call_end|>"),
]
NAMES = ["a", "ab", "a-b", "größe", "type", "x.y"]
STRING = {"type": "string"}
INTEGER = {"type": "integer"}
TOO_LONG = {"type": "string", "minLength": 50_000}


@pytest.fixture(scope="module")
def writer():
    return Writer("llguidance")


def grammar_for(form, schema_by_tool, strict=True, parallel=True):
    tools = [Function(name, "", schema, strict) for name, schema in schema_by_tool.items()]
    return Grammar("text", "", ReplySpec(form, calls=Turn([], tools, choice="required", parallel=parallel).calls()))


def events_of(grammar, pieces):
    parser = FORMATS[grammar.reply.format].parser(grammar.reply, constrained=False)
    return list(join_events([event for piece in pieces for event in parser.feed(piece)] + parser.feed("", final=True)))


def calls_in(grammar, text):
    """The same whether the text comes at once or by the character."""
    events = events_of(grammar, [text])
    assert events == events_of(grammar, text)
    assert [type(event) for event in events] == [CallStart, ArgumentsDelta, CallEnd] * (len(events) // 3)
    return [(start.name, json.loads(delta.text)) for start, delta in zip(events[::3], events[1::3], strict=True)]


@functools.cache
def service_of(form):
    return service_with(TEMPLATES[form])


def as_the_template_writes(form, calls):
    earlier = [Call(str(number), name, json.dumps(arguments)) for number, (name, arguments) in enumerate(calls)]
    prompt = service_of(form).chat.render(Turn([ChatMessage("assistant", calls=earlier)]), TemplateBody())
    if form == "harmony":
        return prompt.partition("<|start|>assistant")[2].partition("<|call|>")[0]
    return prompt.removeprefix("(assistant)").removesuffix("(assistant)")


def end_of_a_bare_string(form):
    return '<|"|>' if form == "gemma4" else getattr(FORMATS[form].notation, "after_value", None)


def draw_value(rng, form, depth):
    """Returns a value and a schema for it."""
    kind = rng.choice(["string", "string", "scalar", "array", "object"][: 5 if depth < 3 else 3])
    if kind == "object":
        return draw_object(rng, form, depth)
    if kind == "array":
        item, schema = draw_value(rng, form, depth + 1)
        return [item] * rng.randrange(3), {"type": "array", "items": schema}
    if kind == "scalar":
        value, name = rng.choice([(-12, "integer"), (0.25, "number"), (True, "boolean"), (None, "null")])
        return value, rng.choice([{"type": name}, {"anyOf": [{"type": name}, STRING]}, {"enum": [value, "x"]}, {}])
    text = "".join(rng.choices(PIECES, k=rng.randrange(4)))
    if (end := end_of_a_bare_string(form)) and (depth == 1 or form == "gemma4"):
        text = text.replace(end, "")
    return text, rng.choice([STRING, STRING, {"enum": [text, 3]}])


def draw_object(rng, form, depth=0):
    drawn = {name: draw_value(rng, form, depth + 1) for name in rng.sample(NAMES, rng.randrange(4))}
    properties = {name: schema for name, (_, schema) in sorted(drawn.items())}
    schema = {"type": "object", "properties": properties, "required": list(drawn)[:1]}
    return {name: value for name, (value, _) in drawn.items()}, schema


@pytest.mark.parametrize("form", TEMPLATES)
def test_a_call_as_the_template_writes_it_passes_and_parses_back_whole_or_cut_short(writer, form):
    rng = random.Random(form)
    for _ in range(8):
        # One name begins the other.
        drawn = {name: draw_object(rng, form) for name in rng.sample(["get", "get_it"], 2)}
        grammar = grammar_for(form, {name: schema for name, (_, schema) in drawn.items()})
        calls = [(name, arguments) for name, (arguments, _) in drawn.items()][: 1 if form == "harmony" else 2]
        text = as_the_template_writes(form, calls)
        assert writer.accepts(grammar, text), text
        assert json.dumps(calls_in(grammar, text)) == json.dumps(calls)  # as text, since True == 1
        assert not writer.accepts(grammar, text.replace("get", "set"))

        whole = events_of(grammar, [text])
        for length in rng.sample(range(len(text)), 10):
            cut = events_of(grammar, [text[:length]])
            if cut and isinstance(cut[-1], ArgumentsDelta):
                assert whole[len(cut) - 1].text.startswith(cut.pop().text)
            assert cut == whole[: len(cut)]


@pytest.mark.parametrize("form", ONE_OF_EACH_KIND)
def test_whatever_the_grammar_lets_through_is_valid(writer, form):
    rng = random.Random(form)
    end = (end_of_a_bare_string(form) or "").encode()
    closers = {*(bytes([byte]) for byte in b"\"'}]),:=>"), b'<|"|>'}

    def closing_soon(text, allowed):
        begun = max((length for length in range(len(end)) if text.endswith(end[:length])), default=0)
        ending = [token for token in allowed if writer.spelled[token] and end[begun:].startswith(writer.spelled[token])]
        if ending and (begun or rng.random() < 0.3):
            return ending[0]
        closing = [token for token in allowed if writer.spelled[token] in closers]
        return rng.choice(closing if closing and rng.random() < 0.6 else allowed)

    drawn = [schema for schema in (schemas.draw(rng) for _ in range(10)) if "properties" in schema]
    for schema in [*rng.sample(schemas.as_libraries_write_them(), 3), *drawn]:
        grammar = grammar_for(form, {"f": schema}, strict=False, parallel=False)
        tokens, may_end = writer.write(grammar, closing_soon)
        assert may_end
        [(_, arguments)] = calls_in(grammar, writer.text(tokens).decode())
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("form", ONE_OF_EACH_KIND)
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["é\n", "123"], ["a", "abcd"]),
        ({"type": "string", "minLength": 2, "maxLength": 50_000}, ["<p", "<p>\n" * 9], ["<"]),
        ({"type": ["string", "null"], "maxLength": 20}, ["", "x" * 20, None], ["x" * 21]),
        ({"type": "string", "pattern": r"^a/\d$|z"}, ["a/1", "xzy"], ["a/12", "ba/1", "a/\u0663"]),
        ({"type": "string", "format": "date-time"}, ["2024-02-29T23:59:01Z"], ["2024-02-30T23:59:01Z", "soon"]),
        ({"type": "string", "format": "ipv6"}, ["::1", "1:2:3:4:5:6:7:8"], ["1::2::3"]),
        ({"type": "string", "enum": ["1", "long", 2], "maxLength": 1}, ["1"], ["long", 2]),
        ({"type": ["integer", "null"], "minimum": 5}, [5, None], [4, 5.5, "five", True]),
        ({"type": "array", "items": INTEGER, "maxItems": 2}, [[], [1, 2]], [[1, 2, 3], ["1"]]),
        ({"$ref": "#"}, [{}, {"v": {"v": {}}}], [{"w": 1}, {"v": 1}]),
        ({"type": "object"}, [{"any": [{"thing": None}, "1"]}], [[1]]),
    ],
    ids=range(11),
)
def test_a_schema_is_enforced(writer, form, schema, good, bad):
    grammar = grammar_for(form, {"f": {"type": "object", "properties": {"v": schema}}})
    for value in [*good, *bad]:
        text = FORMATS[form].write_calls([("f", json.dumps({"v": value}))])
        is_good = any(value is each for each in good)
        assert writer.accepts(grammar, text) == is_good, text
        assert not is_good or calls_in(grammar, text) == [("f", {"v": value})]


@pytest.mark.parametrize("form", ONE_OF_EACH_KIND)
@pytest.mark.parametrize("count", [3, 70])
def test_a_required_argument_must_come_and_no_argument_comes_twice(writer, form, count):
    schema = {"properties": {f"p{number}": INTEGER for number in range(count)}, "required": ["p1"]}
    grammar = grammar_for(form, {"f": schema})
    text = FORMATS[form].write_calls([("f", '{"p0": 0, "p1": 1, "p2": 2}')])
    assert writer.accepts(grammar, text)
    assert not writer.accepts(grammar, text.replace("p2", "p0"))
    assert not writer.accepts(grammar, text.replace("p2", "other"))
    assert not writer.accepts(grammar, FORMATS[form].write_calls([("f", '{"p0": 0}')]))


@pytest.mark.parametrize(
    "odd", [{"type": "string", "pattern": "(^a|b)"}, {"type": "string", "format": "made-up"}, TOO_LONG]
)
def test_what_cannot_be_enforced_is_refused_only_for_a_strict_tool(writer, odd):
    schema = {"f": {"properties": {"s": odd, "n": INTEGER}}}
    text = FORMATS["glm47"].write_calls([("f", '{"s": "z", "n": 1}')])
    assert writer.accepts(grammar_for("glm47", schema, strict=False), text)
    assert not writer.accepts(grammar_for("glm47", schema, strict=False), text.replace("1", "one"))
    with pytest.raises(GrammarError, match="strict tool f"):
        writer.accepts(grammar_for("glm47", schema), text)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "7", "7"),
        ({"$ref": "#/$defs/a~1b"}, "7", "7"),
        ({"allOf": [{"type": ["string", "integer"]}, STRING]}, "7", "7"),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": ["string", "integer"]}, "7.5", "7.5"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "true", "true"),
        ({"enum": ["7", 8]}, "7", "7"),
        ({}, "NaN", "NaN"),
        ({}, '"quoted"', '"quoted"'),
        ({}, " 7", " 7"),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({"type": 5, "anyOf": "x", "$ref": "#/properties/v"}, "7", 7),
    ],
)
def test_bare_text_gets_the_type_that_its_schema_allows(schema, text, value):
    grammar = grammar_for("qwen3_coder", {"f": {"properties": {"v": schema}, "$defs": {"a/b": STRING}}})
    call = FORMATS["qwen3_coder"].write_calls([("f", json.dumps({"v": text}))])
    assert calls_in(grammar, call) == [("f", {"v": value})]


@pytest.mark.parametrize("form", WITH_A_NOTATION)
def test_a_string_is_streamed_before_it_ends(form):
    text = FORMATS[form].write_calls([("f", '{"v": "a long text"}')]).partition(" text")[0]
    assert events_of(grammar_for(form, {"f": {"properties": {"v": STRING}}}), text)[-1].text == '{"v": "a long'
