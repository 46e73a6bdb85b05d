"""A schema is read in its own draft, and keywords that forbid nothing are no reason to refuse it."""

import json
import random

import jsonschema
import pytest

from actors_engine.actors.grammar.backend import GrammarError
from actors_engine.actors.grammar.dialects import Validator, translate
from actors_engine.actors.grammar.schema import read_schema
from actors_engine.protocol.constraints import Grammar, ReplySpec
from actors_engine.server.api.chat.turns import Function, Turn
from support import schemas
from support.grammar_writer import Writer

DRAFT_3, DRAFT_4, DRAFT_6, DRAFT_7 = ({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (3, 4, 6, 7))
DRAFT_2019, DRAFT_2020 = ({"$schema": f"https://json-schema.org/draft/{n}/schema"} for n in ("2019-09", "2020-12"))
INTEGER, STRING, NULL = ({"type": name} for name in ("integer", "string", "null"))
DIGIT = INTEGER | {"minimum": 0, "maximum": 9}
LIST = {"type": "array", "items": INTEGER}
MAP = {"type": "object", "additionalProperties": INTEGER}
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, "required": ["a"]}
TO_DIGIT = {"$ref": "#/definitions/digit", "definitions": {"digit": DIGIT}}


@pytest.fixture(scope="module", params=["llguidance", "xgrammar"])
def writer(request):
    return Writer(request.param)


def answer(schema):
    return Grammar("json", json.dumps(schema))


def list_of(items, **beside):
    return {"type": "array", "items": items, **beside}


def short(value):
    return ascii(value)[-40:]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (DRAFT_4 | DIGIT | {"exclusiveMaximum": False}, "9", "10"),
        (DRAFT_4 | DIGIT | {"exclusiveMaximum": True}, "8", "9"),
        (DRAFT_4 | DIGIT | {"exclusiveMinimum": True}, "1", "0"),
        (DIGIT | {"exclusiveMinimum": False, "exclusiveMaximum": True}, "0", "9"),
        (DRAFT_6 | INTEGER | {"exclusiveMaximum": 9}, "8", "9"),
        (DRAFT_7 | list_of([INTEGER, NULL], additionalItems=False), "[1,null]", "[1,null,1]"),
        (DRAFT_2019 | list_of([INTEGER], additionalItems=NULL), "[1,null]", "[1,1]"),
        (list_of([DIGIT, {"$ref": "#/items/0"}]), '[1,2,"a"]', "[1,10]"),
        (LIST | {"additionalItems": False}, "[1,2]", "[null]"),
        (DRAFT_2020 | list_of(NULL, prefixItems=[INTEGER]), "[1,null]", "[null]"),
        (DRAFT_7 | list_of(NULL, prefixItems=[INTEGER]), "[null]", "[1]"),
        (DRAFT_7 | TO_DIGIT | {"maximum": 3}, "9", "10"),
        (DRAFT_4 | TO_DIGIT | STRING, "9", '"a"'),
        (DRAFT_4 | DIGIT | {"const": 1}, "2", "10"),
        (DRAFT_6 | INTEGER | {"const": 1}, "1", "2"),
        (DRAFT_4 | LIST | {"contains": NULL}, "[1]", "[null]"),
        (DRAFT_6 | DIGIT | {"if": {}, "then": False}, "1", "10"),
        (DRAFT_7 | PAIR | {"dependentRequired": {"a": ["b"]}}, '{"a":1}', "{}"),
        (DRAFT_2019 | PAIR | {"dependencies": {"a": ["b"]}}, '{"a":1}', "{}"),
        (DRAFT_4 | list_of({"$ref": "#d"}, definitions={"x": DIGIT | {"id": "#d"}}), "[1]", "[10]"),
        (DRAFT_7 | list_of({"$ref": "#d"}, definitions={"x": DIGIT | {"$id": "#d"}}), "[1]", "[10]"),
        (list_of({"$ref": "#d"}) | {"$defs": {"x": DIGIT | {"$anchor": "d"}}}, "[1]", "[10]"),
        (list_of({"$ref": "urn:a#/definitions/d"}, id="urn:a", definitions={"d": DIGIT}), "[1]", "[10]"),
        (list_of(TO_DIGIT | {"$id": "inner"}, definitions={"digit": NULL}), "[1]", "[null]"),
        (list_of({"$id": "inner", "$ref": "#/definitions/d"}, definitions={"d": DIGIT}), "[1]", "[10]"),
        (list_of({"$ref": "#/parts/a~1b%20c"}, parts={"a/b c": DIGIT | {"exclusiveMaximum": True}}), "[8]", "[9]"),
        (
            DRAFT_7
            | list_of(TO_DIGIT | {"$id": "inner", "definitions": {"digit": NULL}}, definitions={"digit": DIGIT}),
            "[1]",
            "[null]",
        ),
        (DRAFT_2020 | list_of(DRAFT_4 | DIGIT | {"const": 1}), "[2]", "[10]"),
        ({"$schema": "https://json-schema.org/draft-07/schema"} | TO_DIGIT | STRING, "1", "10"),
        ({"$schema": "http://json-schema.org/schema#"} | DIGIT, "1", "10"),
        (DRAFT_3 | DIGIT, "1", "10"),
    ],
    ids=short,
)
def test_a_schema_is_read_in_its_own_draft(writer, schema, good, bad):
    assert writer.accepts(answer(schema), good)
    assert not writer.accepts(answer(schema), bad)


@pytest.mark.parametrize("writer", ["llguidance"], indirect=True)
@pytest.mark.parametrize("draft", [{}, DRAFT_2019, DRAFT_2020], ids=short)
def test_later_drafts_enforce_the_keywords_beside_a_ref(writer, draft):
    grammar = answer(draft | TO_DIGIT | {"maximum": 3})
    assert writer.accepts(grammar, "3")
    assert not writer.accepts(grammar, "4")


def test_the_second_opinion_reads_an_older_draft_too(writer):
    grammar = answer(DRAFT_4 | list_of([STRING | {"format": "date"}]))
    assert writer.accepts(grammar, '["2024-02-29"]')
    with pytest.raises(GrammarError, match="breaks the schema's format"):
        writer.accepts(grammar, '["2023-02-29"]')


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (MAP | {"propertyNames": STRING}, '{"k":1}', '{"k":null}'),
        (MAP | {"propertyNames": {"$ref": "#/$defs/k"}, "$defs": {"k": STRING | {"title": "K"}}}, '{"k":1}', "[]"),
        (PAIR | {"propertyNames": {"maxLength": 1}}, '{"a":1}', '{"a":1,"long":1}'),
        (STRING | {"format": "starts_with", "pattern": "^ab.*"}, '"abc"', '"b"'),
        (STRING | {"format": "colour", "enum": ["red"]}, '"red"', '"blue"'),
        (STRING | {"format": "textarea"}, '"a"', "1"),
        (INTEGER | {"format": "int32"}, "1", "null"),
        (DIGIT | {"not": False}, "1", "10"),
        (DIGIT | {"not": NULL}, "1", "10"),
        (DIGIT | {"not": {"not": {}}}, "1", "10"),
        ({"anyOf": [{"not": {}}, DIGIT]}, "1", "10"),
        (DIGIT | {"if": {"const": 1}}, "1", "10"),
        (DIGIT | {"if": {"const": 1}, "then": True, "else": INTEGER}, "1", "10"),
        (DIGIT | {"if": STRING, "then": False}, "1", "10"),
        (DIGIT | {"then": False, "else": False}, "1", "10"),
        (LIST | {"contains": NULL, "minContains": 0}, "[1]", "[null]"),
        (LIST | {"minContains": 2, "maxContains": 3}, "[1]", "[null]"),
        (LIST | {"contains": {}, "minItems": 1}, "[1]", "[]"),
        (LIST | {"uniqueItems": True, "maxItems": 1}, "[1]", "[1,2]"),
        (LIST | {"unevaluatedItems": False}, "[1]", "[null]"),
        (PAIR | {"dependentRequired": {}, "dependentSchemas": {"a": {}}}, '{"a":1}', "{}"),
        (DRAFT_7 | PAIR | {"dependencies": {"a": [], "b": ["a"]}}, '{"a":1,"b":2}', '{"b":2}'),
        (PAIR | {"unevaluatedProperties": True}, '{"a":1}', "{}"),
        (PAIR | {"unevaluatedProperties": False}, '{"a":1}', '{"a":1,"c":1}'),
        (PAIR | {"maxProperties": 2}, '{"a":1,"b":2}', "{}"),
        (DIGIT | {"uniqueItems": True, "propertyNames": False, "items": {"not": {}}}, "1", "10"),
        ({"anyOf": [DIGIT, NULL], "uniqueItems": True, "minLength": 3}, "1", "10"),
        (STRING | {"pattern": "^a+$", "minLength": 0}, '"a"', '"b"'),
        (STRING | {"enum": ["ab", "cd"], "minLength": 1}, '"ab"', '"a"'),
        (TO_DIGIT | INTEGER, "1", "10"),
        (DIGIT | {"allOf": [{}, {"title": "a"}]}, "1", "10"),
        (DIGIT | {"$defs": {"unused": {"uniqueItems": True, "$ref": "other.json"}}}, "1", "10"),
        (STRING | {"deprecated": True, "contentSchema": {"not": {}}, "discriminator": "kind"}, '"a"', "1"),
    ],
    ids=short,
)
def test_what_forbids_nothing_is_served_and_the_rest_still_binds(writer, schema, good, bad):
    assert writer.accepts(answer(schema), good)
    assert not writer.accepts(answer(schema), bad)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (MAP | {"propertyNames": STRING | {"minLength": 1}}, "keyword propertyNames"),
        (PAIR | {"propertyNames": {"const": "a"}}, "keyword propertyNames"),
        (STRING | {"format": "jwt"}, "format.*jwt"),
        (STRING | {"format": "json-pointer", "pattern": "^/"}, "format"),
        (DIGIT | {"not": {}}, "keyword not"),
        ({"type": "number", "not": INTEGER}, "keyword not"),
        (DIGIT | {"if": {"const": 1}, "else": False}, "keyword if"),
        (LIST | {"contains": {"const": 1}, "minContains": 0, "maxContains": 1}, "keyword contains"),
        (LIST | {"contains": {}}, "keyword contains"),
        ({"type": ["array", "null"], "uniqueItems": True}, "keyword uniqueItems"),
        (PAIR | {"dependencies": {"a": ["b"]}}, "keyword dependencies"),
        ({"allOf": [PAIR], "unevaluatedProperties": False}, "keyword unevaluatedProperties"),
        (DRAFT_3 | INTEGER | {"divisibleBy": 2}, "draft 3's divisibleBy"),
        ({"$id": "https://example.com/a", "$ref": "b"}, "nothing is ever fetched"),
    ],
    ids=short,
)
def test_what_does_forbid_something_is_still_refused(writer, schema, cause):
    with pytest.raises(GrammarError, match=cause):
        writer.accepts(answer(schema), "")


@pytest.mark.parametrize("writer", ["llguidance"], indirect=True)
def test_a_strict_tool_is_read_likewise(writer):
    properties = {"n": DIGIT | {"exclusiveMaximum": False}, "map": MAP | {"propertyNames": STRING}}
    turn = Turn([], [Function("f", "", DRAFT_4 | {"properties": properties}, strict=True)])
    grammar = Grammar("text", "", ReplySpec("mistral_v11", calls=turn.calls()))
    assert writer.accepts(grammar, '[TOOL_CALLS]f[ARGS]{"n": 9, "map": {"k": 1}}')
    assert not writer.accepts(grammar, '[TOOL_CALLS]f[ARGS]{"n": 10}')


# Which of each draft's drawn schemas are refused, by the keyword that forbids something and would not be enforced.
REFUSED_IN_DRAFT_4 = {
    "uniqueItems": [0, 28, 37, 51, 58, 102],
    "not": [7, 11, 18, 41, 43, 52, 62, 88, 93, 103, 140],
    "dependencies": [76, 123, 135],
}
REFUSED_IN_DRAFT_6 = {
    "uniqueItems": [0, 29, 30, 31, 38, 54, 81, 102, 104, 125],
    "contains": [3, 19, 20, 24, 41, 44, 45, 66, 73, 87, 100, 127],
    "not": [7, 11, 57, 80, 105, 115, 116, 117, 129, 133, 136, 145],
    "dependencies": [36],
    "propertyNames": [122, 141, 149],
}
REFUSED_IN_DRAFT_7 = REFUSED_IN_DRAFT_6 | {
    "uniqueItems": [0, 29, 31, 38, 54, 81, 102, 104, 125],
    "if": [25, 30, 60, 89, 91],
}
REFUSED_IN_DRAFT_2019 = {
    "uniqueItems": [0, 29, 31, 38, 54, 81, 93, 102, 104, 125],
    "contains": [3, 20, 41, 44, 66, 73, 87, 116, 127],
    "not": [7, 11, 19, 57, 80, 105, 115, 117, 129, 133, 136, 145],
    "if": [25, 30, 60, 89, 91],
    "dependentSchemas": [34, 46],
    "dependentRequired": [55],
    "propertyNames": [122, 149],
}
REFUSED_IN_DRAFT_2020 = REFUSED_IN_DRAFT_2019 | {"uniqueItems": [0, 29, 38, 54, 81, 93, 102, 104, 125]}


@pytest.mark.parametrize(
    ("draft", "refused"),
    [
        (DRAFT_4, REFUSED_IN_DRAFT_4),
        (DRAFT_6, REFUSED_IN_DRAFT_6),
        (DRAFT_7, REFUSED_IN_DRAFT_7),
        (DRAFT_2019, REFUSED_IN_DRAFT_2019),
        (DRAFT_2020, REFUSED_IN_DRAFT_2020),
    ],
    ids=["4", "6", "7", "2019", "2020"],
)
def test_reading_agrees_with_the_drafts_own_validator(draft, refused):
    """The translation allows the same values. What a back end then gets may allow fewer, but never others."""
    rng = random.Random(0)
    keywords = {number: keyword for keyword, numbers in refused.items() for number in numbers}
    for number in range(150):
        schema = draft | schemas.draw_with_any_keywords(rng, draft["$schema"])
        valid = schemas.values_that_pass(jsonschema.validators.validator_for(schema)(schema))
        assert schemas.values_that_pass(Validator(translate(schema))) == valid, schema
        if number in keywords:
            with pytest.raises(GrammarError, match=f"keyword {keywords[number]} cannot be enforced"):
                read_schema(schema)
        else:
            assert schemas.values_that_pass(Validator(read_schema(schema))) <= valid, schema
