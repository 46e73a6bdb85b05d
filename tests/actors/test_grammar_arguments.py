"""A tool's arguments may come in any order, each once."""

import itertools
import json
import random

import jsonschema
import pytest

from actors_engine.protocol.constraints import CALL_FORMATS, Grammar
from actors_engine.server.api.turns import Function, Turn
from support import schemas
from support.grammar_writer import Writer

INTEGER = {"type": "integer"}
READ = {"properties": {"path": {"type": "string"}, "offset": INTEGER, "limit": INTEGER}, "required": ["path"]}
POINT = {"type": "object", "properties": {"x": INTEGER, "y": INTEGER}, "required": ["x"]}
HEAD = "[TOOL_CALLS]f[ARGS]"


@pytest.fixture(scope="module")
def writer():
    return Writer("llguidance")


def tool(schema, strict=True, form="mistral_v11"):
    turn = Turn([], [Function("f", "", schema, strict)], choice="required", parallel=False)
    return Grammar("text", "", turn.calls(form))


def with_v(schema, **beside):
    return {"properties": {"v": schema}, "required": ["v"], **beside}


def tagged(kind):
    return {"type": "object", "properties": {"kind": {"const": kind}, kind: INTEGER}, "required": ["kind", kind]}


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("form", CALL_FORMATS)
def test_a_later_argument_does_not_shut_out_an_earlier_one(writer, form, strict):
    call = CALL_FORMATS[form].write([("f", '{"path": "a", "limit": 9, "offset": 80}')])
    assert writer.accepts(tool(READ, strict, form), call)


def test_exactly_the_orders_that_have_the_required_one_and_no_repeat_pass(writer):
    members = ['"path": "a"', '"offset": 1', '"limit": 2']
    for size in range(5):
        for chosen in itertools.product(members, repeat=size):
            is_valid = members[0] in chosen and len(set(chosen)) == size
            assert writer.accepts(tool(READ, strict=False), f"{HEAD}{{{', '.join(chosen)}}}") == is_valid, chosen


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (with_v(POINT), '{"v": {"y": 1, "x": 2}}', '{"v": {"y": 1}}'),
        (with_v(POINT | {"type": ["object", "null"]}), '{"v": {"y": 1, "x": 2}}', '{"v": []}'),
        (
            with_v({"type": "array", "items": POINT, "minItems": 1, "maxItems": 2}),
            '{"v": [{"y": 1, "x": 2}, {"x": 3}]}',
            '{"v": [{"x": 1}, {"x": 2}, {"x": 3}]}',
        ),
        (
            with_v({"type": "array", "prefixItems": [INTEGER, POINT], "items": False}),
            '{"v": [0, {"y": 1, "x": 2}]}',
            '{"v": [0, {"x": 2}, 0]}',
        ),
        (with_v({"additionalProperties": POINT}), '{"v": {"k": {"y": 1, "x": 2}}}', '{"v": {"k": {}}}'),
        (with_v({"anyOf": [POINT, {"type": "null"}]}), '{"v": {"y": 1, "x": 2}}', '{"v": 1}'),
        (with_v({"oneOf": [tagged("a"), tagged("b")]}), '{"v": {"b": 1, "kind": "b"}}', '{"v": {"b": 1, "kind": "a"}}'),
        ({"$ref": "#/$defs/point", "$defs": {"point": POINT}}, '{"y": 1, "x": 2}', '{"y": 1, "x": 2, "y": 1}'),
        (
            {
                "$schema": "http://json-schema.org/draft-07/schema#",
                "$ref": "#/definitions/p",
                "definitions": {"p": READ},
            },
            '{"limit": 1, "path": "a"}',
            "1",
        ),
        (
            {"properties": {"n": INTEGER, "next": {"$ref": "#"}}, "required": ["n"]},
            '{"next": {"next": {"n": 3}, "n": 2}, "n": 1}',
            '{"next": {"next": {"n": 3}}, "n": 1}',
        ),
        ({"allOf": [POINT, READ]}, '{"path": "a", "y": 1, "x": 2}', '{"y": 1, "x": 2}'),
        (
            READ | {"anyOf": [{"required": [n]} for n in ("offset", "limit")]},
            '{"limit": 1, "path": ""}',
            '{"path": ""}',
        ),
        (POINT | {"additionalProperties": {"type": "null"}}, '{"z": null, "y": 1, "x": 2}', '{"x": 1, "x": null}'),
        (POINT | {"additionalProperties": True}, '{"z": [], "x": 2}', r'{"x": 1, "\u0078": "a"}'),
        (POINT | {"required": [], "minProperties": 1}, '{"y": 1, "x": 2}', "{}"),
        (READ | {"maxProperties": 2}, '{"limit": 1, "path": ""}', '{"limit": 1, "offset": 2, "path": ""}'),
        (
            {"properties": POINT["properties"] | {"z": INTEGER | {"minimum": 2, "maximum": 1}}},
            '{"y": 1, "x": 2}',
            '{"z": 1}',
        ),
        (
            {"properties": dict.fromkeys(["é", 'q"', "\\", "\t", "\x7f", ""], INTEGER)},
            '{"": 1, "\x7f": 2, "\\t": 3, "\\\\": 4, "q\\"": 5, "é": 6}',
            '{"": 1, "": 2}',
        ),
        (  # One branch is left to llguidance's own rules, and the other is not.
            {"anyOf": [with_v({"type": "array", "items": inner}) for inner in (POINT, INTEGER)]},
            '{"v" : [ {"y": 1, "x": 2} ]}',
            '{"v" : [ 1, {"x": 2} ]}',
        ),
        (POINT, f'{{"y":{" " * 20}1, "x": 2}}', f'{{"y":{" " * 21}1, "x": 2}}'),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_any_order_reaches_every_object_and_loosens_nothing_else(writer, schema, good, bad):
    own = tool(schema, strict=False)  # so that no second opinion stands in for the grammar
    assert writer.accepts(own, HEAD + good)
    assert not writer.accepts(own, HEAD + bad)


@pytest.mark.parametrize("count", [64, 65])
def test_beyond_64_properties_an_object_keeps_the_schemas_order(writer, count):
    names = [f"p{number}" for number in range(count)]
    own = tool({"properties": dict.fromkeys(names, INTEGER), "required": names})
    assert writer.accepts(own, HEAD + json.dumps(dict.fromkeys(names, 1)))
    assert writer.accepts(own, HEAD + json.dumps(dict.fromkeys(reversed(names), 1))) == (count == 64)


@pytest.mark.parametrize("count", [8, 9])
def test_unlisted_properties_cannot_put_off_a_required_one_for_ever(writer, count):
    own = tool(POINT | {"additionalProperties": True})
    others = {f"other{number}": 1 for number in range(count)}
    assert writer.accepts(own, HEAD + json.dumps({"x": 1} | others))
    assert writer.accepts(own, HEAD + json.dumps(others | {"x": 1})) == (count == 8)


def test_a_response_keeps_the_schemas_order(writer):
    answer = Grammar("json", json.dumps(POINT))
    assert writer.accepts(answer, '{"x": 1, "y": 2}')
    assert not writer.accepts(answer, '{"y": 2, "x": 1}')


def test_a_copy_remembers_what_was_written_and_goes_its_own_way(writer):
    def write(matcher, text):
        for byte in text.encode():
            matcher.consume(writer.spelled.index(bytes([byte])))

    def initials(matcher):
        bits = int.from_bytes(matcher.allowed(), "little")
        return {data[:1] for token, data in enumerate(writer.spelled) if bits >> token & 1}

    matcher = writer.backend.load(writer.backend.compile(tool(READ))).copy()
    write(matcher, HEAD + '{"limit": 9, "')
    draft = matcher.copy()
    write(draft, 'offset": 80, "')
    assert initials(draft) == {b"p"}
    assert initials(matcher) == {b"p", b"o"}


def test_for_many_schemas_what_is_written_is_valid_and_passes_in_reverse(writer):
    rng = random.Random(0)

    def closing_soon(_, allowed):
        closers = [token for token in allowed if writer.spelled[token] in (b'"', b"}", b"]", b",")]
        return rng.choice(closers if closers and rng.random() < 0.7 else allowed)

    def reverse(members):
        names = [name for name, _ in members]
        assert all(names.count(name) == 1 for name in set(schemas.NAMES) & set(names))
        return dict(reversed(members))

    libraries = schemas.as_libraries_write_them()
    drawn = [schema for schema in (schemas.draw(rng) for _ in range(40)) if "properties" in schema]
    reversed_ones = 0
    for schema in [*libraries, *drawn]:
        own = tool(schema, strict=False)
        tokens, may_end = writer.write(own, closing_soon)
        text = writer.text(tokens).decode().removeprefix(HEAD)
        assert may_end
        jsonschema.validate(json.loads(text), schema)
        # Python would respell some numbers, as with an exponent; the model's digits must stay.
        backwards = json.loads(text, object_pairs_hook=reverse, parse_float="<<{}>>".format)
        text = json.dumps(backwards, ensure_ascii=False).replace('"<<', "").replace('>>"', "")
        assert writer.accepts(own, HEAD + text), schema
        reversed_ones += len(backwards) > 1
    assert reversed_ones > 15
