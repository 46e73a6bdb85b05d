"""A tool's arguments may come in any order, each once."""

import itertools
import json
import random
import sys

import jsonschema
import pytest
from llguidance import LLMatcher

from actors_engine.actors.grammar import any_order, budget
from actors_engine.protocol.constraints import Grammar, ReplySpec
from actors_engine.protocol.formats import FORMATS
from actors_engine.server.api.chat.turns import Function, Turn
from support import schemas
from support.grammar_writer import Writer

INTEGER = {"type": "integer"}
STRING = {"type": "string"}
READ = {"properties": {"path": {"type": "string"}, "offset": INTEGER, "limit": INTEGER}, "required": ["path"]}
POINT = {"type": "object", "properties": {"x": INTEGER, "y": INTEGER}, "required": ["x"]}
HEAD = "[TOOL_CALLS]f[ARGS]"


@pytest.fixture(scope="module")
def writer():
    return Writer("llguidance")


def tool(schema, strict=True, form="mistral_v11", beside=()):
    functions = [Function("f", "", schema, strict)]
    functions += [Function(f"g{number}", "", other, strict) for number, other in enumerate(beside)]
    turn = Turn([], functions, choice="required", parallel=False)
    return Grammar("text", "", ReplySpec(form, calls=turn.calls()))


def with_v(schema, **beside):
    return {"properties": {"v": schema}, "required": ["v"], **beside}


def tagged(kind):
    return {"type": "object", "properties": {"kind": {"const": kind}, kind: INTEGER}, "required": ["kind", kind]}


def needing(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def to(number):
    return {"$ref": f"#/$defs/d{number}"}


def with_definitions(definitions):
    """The first definition is the schema of `v`."""
    by_name = {f"d{number}": definition for number, definition in enumerate(definitions)}
    return {"properties": {"offset": INTEGER, "limit": INTEGER, "point": POINT, "v": to(0)}, "$defs": by_name}


def judge(writer, grammar):
    """Whether it accepts a text of arguments. It compiles once for many texts."""
    fresh = writer.backend.load(writer.backend.compile(grammar))
    tokens = {data: token for token, data in enumerate(writer.spelled)}

    def accepts(arguments):
        matcher = fresh.copy()
        for piece in (b"[TOOL_CALLS]", b"f", b"[ARGS]", *map(str.encode, arguments)):
            token = tokens[piece]
            if not matcher.allowed()[token // 8] >> token % 8 & 1:
                return False
            matcher.consume(token)
        return matcher.is_complete()

    return accepts


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("form", FORMATS)
def test_a_later_argument_does_not_shut_out_an_earlier_one(writer, form, strict):
    call = FORMATS[form].write_calls([("f", '{"path": "a", "limit": 9, "offset": 80}')])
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
    grammar = tool(schema, strict=False)  # so that no second opinion stands in for the grammar
    assert writer.accepts(grammar, HEAD + good)
    assert not writer.accepts(grammar, HEAD + bad)


@pytest.mark.parametrize("count", [64, 65])
def test_beyond_64_properties_an_object_keeps_the_schemas_order(writer, count):
    names = [f"p{number}" for number in range(count)]
    grammar = tool({"properties": dict.fromkeys(names, INTEGER), "required": names})
    assert writer.accepts(grammar, HEAD + json.dumps(dict.fromkeys(names, 1)))
    assert writer.accepts(grammar, HEAD + json.dumps(dict.fromkeys(reversed(names), 1))) == (count == 64)


@pytest.mark.parametrize("count", [8, 9])
def test_unlisted_properties_cannot_put_off_a_required_one_for_ever(writer, count):
    grammar = tool(POINT | {"additionalProperties": True})
    others = {f"other{number}": 1 for number in range(count)}
    assert writer.accepts(grammar, HEAD + json.dumps({"x": 1} | others))
    assert writer.accepts(grammar, HEAD + json.dumps(others | {"x": 1})) == (count == 8)


ID_OR_NAME = [needing(id=INTEGER), needing(name=STRING)]


@pytest.mark.parametrize(
    ("schema", "around"),
    [
        ({"properties": {"limit": INTEGER}, "anyOf": ID_OR_NAME}, "{%s}"),
        (needing(v={"anyOf": ID_OR_NAME}) | {"allOf": [{}]}, '{"v": {%s}}'),
        ({"oneOf": [needing(k={"const": "i"}, id=INTEGER), needing(k={"const": "n"}, name=STRING)]}, '{"k": "n", %s}'),
        ({"anyOf": [needing(v=branch) for branch in ID_OR_NAME], "required": ["v"]}, '{"v": {%s}}'),
        ({"anyOf": [needing(v={"items": branch}) for branch in ID_OR_NAME], "required": ["v"]}, '{"v": [{%s}]}'),
        ({"anyOf": [needing(v=ID_OR_NAME[0]), needing(w=INTEGER)], "required": ["v"]}, '{"w": 1, "v": {%s}}'),
        ({"anyOf": [ID_OR_NAME[0], {"type": "object"}]}, "{%s}"),
    ],
    ids=["anyOf", "nested", "oneOf", "in the branches", "in their items", "unlisted in one", "beside a free object"],
)
def test_a_name_that_any_branch_lists_comes_once(writer, schema, around):
    accepts = judge(writer, tool(schema))
    assert accepts(around % '"id": 1, "name": "x"')
    assert accepts(around % '"name": "x", "z": 1, "id": "valid for the other branch"')
    assert not accepts(around % '"id": 1, "name": "x", "id": "oops"')
    assert not accepts(around % '"id": 1, "id": 2, "name": "x"')


def test_beyond_64_names_a_branch_has_none_of_the_others_unless_it_asks_for_them(writer):
    branches = [tagged(f"t{number}") for number in range(70)]
    branches[2] |= {"additionalProperties": INTEGER}
    accepts = judge(writer, tool({"oneOf": branches}))
    assert accepts('{"t0": 1, "z": 1, "kind": "t0"}')
    assert not accepts('{"kind": "t0", "t0": 1, "t1": 1, "t1": 2}')
    assert accepts('{"kind": "t2", "t2": 1, "t1": 1}')


@pytest.mark.parametrize(
    ("required", "counts"),
    [
        ([], {"minProperties": 1}),
        (["a"], {"minProperties": 2}),
        (["a"], {"minProperties": 3}),
        (["a"], {"maxProperties": 1}),
        (["a"], {"maxProperties": 2}),
        ([], {"minProperties": 2, "maxProperties": 3}),
    ],
    ids=str,
)
def test_listed_and_unlisted_properties_count_alike(writer, required, counts):
    schema = needing(a=INTEGER, b=INTEGER) | {"required": required, "additionalProperties": INTEGER} | counts
    accepts = judge(writer, tool(schema, strict=False))
    is_valid = jsonschema.Draft202012Validator(schema).is_valid
    for size in range(5):
        for names in itertools.permutations("abyz", size):
            arguments = dict.fromkeys(names, 1)
            assert accepts(json.dumps(arguments)) == is_valid(arguments), names


def test_in_a_long_chain_of_definitions_only_the_deep_end_keeps_the_schemas_order(writer):
    links = [{"type": "object", "properties": {"a": INTEGER, "next": to(number + 1)}} for number in range(200)]
    accepts = judge(writer, tool(with_definitions([*links, INTEGER]), strict=False))

    def reversed_at(level):
        return '{"v":' + '{"next":' * (level - 2) + '{"next":{},"a":1' + "}" * level

    assert accepts('{"limit": 9, "offset": 80}')
    assert accepts(reversed_at(180))
    assert not accepts(reversed_at(181))


@pytest.mark.parametrize(
    "definitions",
    [
        [*({"anyOf": [{"type": "null"}, to(number + 1)]} for number in range(400)), POINT],
        [{"anyOf": [POINT, *({"const": number} for number in range(1000))]}],
    ],
    ids=["deep", "wide"],
)
def test_an_intricate_union_keeps_the_schemas_order_only_for_itself(writer, definitions):
    accepts = judge(writer, tool(with_definitions(definitions)))
    assert accepts('{"v": {"x": 1, "y": 2}, "point": {"y": 2, "x": 1}}')
    assert not accepts('{"v": {"y": 2, "x": 1}}')


def test_leaves_that_some_value_passes_are_not_checked_one_by_one(writer, monkeypatch):
    checked = []

    class Spy:
        @staticmethod
        def validate_grammar(source):
            checked.append(source)
            return LLMatcher.validate_grammar(source)

    monkeypatch.setattr(any_order, "LLMatcher", Spy)
    enums = {f"p{number}": {"enum": [number, "b"]} for number in range(10)}
    assert writer.accepts(tool({"properties": enums}), HEAD + '{"p9": 9, "p0": 0}')
    assert not checked
    impossible = {"z": INTEGER | {"minimum": 2, "maximum": 1}}
    assert writer.accepts(tool({"properties": enums | impossible}), HEAD + '{"p9": 9, "p0": 0}')
    assert len(checked) == 11


def ring_with_patterns(count):
    """Each definition has an object that is left to llguidance, and that reaches all the others."""
    maps = [{"type": "object", "patternProperties": {"^x": to((number + 1) % count)}} for number in range(count)]
    return with_definitions(
        {"type": "object", "properties": {"map": maps[number], "next": to((number + 1) % count)}}
        for number in range(count)
    )


def test_four_times_the_definitions_take_at_most_four_times_the_work(writer):
    def calls_to_compile(grammar):
        calls = itertools.count()
        sys.setprofile(lambda *_: next(calls))
        try:
            writer.backend.compile(grammar)
        finally:
            sys.setprofile(None)
        return next(calls)

    assert calls_to_compile(tool(ring_with_patterns(100))) < 4 * calls_to_compile(tool(ring_with_patterns(25)))


def test_a_tool_over_its_budget_gives_up_the_inner_objects_first(writer, monkeypatch):
    def any_order_reaches(grammar):
        accepts = judge(writer, grammar)
        assert accepts('{"offset": 80, "limit": 9, "point": {"x": 1, "y": 2}}')
        return accepts('{"limit": 9, "offset": 80}'), accepts('{"point": {"y": 2, "x": 1}}')

    ring = ring_with_patterns(20)
    assert any_order_reaches(tool(ring)) == (True, True)
    assert any_order_reaches(tool(ring, beside=[{}] * 9)) == (True, False)  # with a tenth of the request's budget
    monkeypatch.setattr(budget, "FOR_A_REQUEST", 0)
    monkeypatch.setattr(budget, "FOR_A_CHARACTER_OF_SCHEMA", 0)
    assert any_order_reaches(tool(ring)) == (False, False)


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
        grammar = tool(schema, strict=False)
        tokens, may_end = writer.write(grammar, closing_soon)
        text = writer.text(tokens).decode().removeprefix(HEAD)
        assert may_end
        jsonschema.validate(json.loads(text), schema)
        # Python would respell some numbers, as with an exponent; the model's digits must stay.
        backwards = json.loads(text, object_pairs_hook=reverse, parse_float="<<{}>>".format)
        text = json.dumps(backwards, ensure_ascii=False).replace('"<<', "").replace('>>"', "")
        text = text.replace("\x7f", r"\u007f")  # llguidance takes this character only as an escape
        assert writer.accepts(grammar, HEAD + text), schema
        reversed_ones += len(backwards) > 1
    assert reversed_ones > 15
