"""JSON schemas: drawn at random, and as Pydantic and the OpenAI client write them."""

import datetime
import enum
import pathlib
import uuid
from typing import Annotated, Literal

from openai.lib._parsing import type_to_response_format_param
from pydantic import UUID4, BaseModel, Field


class Person(BaseModel):
    name: str = Field(max_length=20)
    age: int = Field(ge=0, le=120)
    adult: bool


class Colour(enum.Enum):
    RED = "red"
    GREEN = 'gr"een'


class Tree(BaseModel):
    """It holds itself."""

    colour: Colour = Field(description="beside a reference")
    left: "Tree | None" = None


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(gt=0, lt=10)


class Dog(BaseModel):
    kind: Literal["dog"]
    weight: float = Field(ge=0.5, le=99.5)


class Home(BaseModel):
    pets: Annotated[list[Cat | Dog], Field(min_length=1, max_length=3)]
    owner: Person | None
    code: str = Field(pattern=r"^[A-Z]{2}[0-9]{3}$", alias="post code")


class Event(BaseModel):
    id: uuid.UUID
    day: datetime.date
    place: tuple[int, bool]
    level: Literal[1, 2, "top"] = 1


class Fish(BaseModel):
    kind: Literal["fish"] = "fish"


class Licence(BaseModel):
    pet: Cat | Dog | Fish = Field(discriminator="kind")
    id: UUID4
    photo: pathlib.Path


def as_libraries_write_them():
    models = [Person, Tree, Cat, Dog, Home, Event, Licence]
    strict = [type_to_response_format_param(model)["json_schema"]["schema"] for model in models]
    return [model.model_json_schema() for model in models] + strict


NAMES = ["a", "name", "é", "two words", 'q"', "type", "not", "$x"]


def draw(rng):
    definitions = {"leaf": _draw(rng, 0, False)}
    return _object(rng, 2, True) | {"$defs": definitions} if rng.random() < 0.6 else _draw(rng, 2, False)


def _object(rng, depth, refer):
    names = rng.sample(NAMES, rng.randint(1, 3))
    properties = {name: _draw(rng, depth - 1, refer) for name in names}
    extra = rng.choice([{}, {"additionalProperties": False}, {"additionalProperties": {"type": "boolean"}}])
    return {"type": "object", "properties": properties, "required": names[: rng.randint(0, 3)]} | extra


def _draw(rng, depth, refer):
    low = rng.randint(-50, 50)
    leaves = [
        {"type": rng.choice(["string", "integer", "number", "boolean", "null", ["integer", "null"]])},
        {"type": "integer", rng.choice(["minimum", "exclusiveMinimum"]): low, "maximum": low + rng.randint(1, 300)},
        {
            "type": "number",
            "minimum": low / 4,
            rng.choice(["maximum", "exclusiveMaximum"]): low / 4 + rng.randint(1, 9),
        },
        {"type": "integer", "multipleOf": rng.randint(2, 9)},
        {"type": "string", "minLength": rng.randint(0, 3), "maxLength": rng.randint(3, 9)},
        {"type": "string", "pattern": rng.choice(["^[a-f]{2,4}$", "^x[0-9]?(y|z)$", "^[^a]b$"])},
        {"type": "string", "format": rng.choice(["date", "uuid", "ipv4"])},
        {"enum": rng.sample(["a", "é\n", 1, 2.5, None, True, [1], {"k": 0}], 3)},
        {"const": rng.choice(["\\", low, None])},
        *[{"$ref": "#/$defs/leaf"}] * refer,
    ]
    kind = rng.choice(["leaf", "object", "array", "tuple", "map", "anyOf"]) if depth > 0 else "leaf"
    inner = [_draw(rng, depth - 1, refer) for _ in range(2)] if kind not in ("leaf", "object") else []
    match kind:
        case "object":
            return _object(rng, depth, refer)
        case "array":
            return {"type": "array", "items": inner[0], "minItems": rng.randint(0, 2), "maxItems": rng.randint(2, 4)}
        case "tuple":
            return {"type": "array", "prefixItems": inner, "items": False}
        case "map":
            return {"type": "object", "additionalProperties": inner[0], "maxProperties": 2}
        case "anyOf":
            return {"anyOf": inner}
    return rng.choice(leaves)


VALUES = [
    *(None, True, 0, 1, 2, 1.5, "", "a", "ab"),
    *([], [1], ["a"], [1, 1], [1, "a"], [1, "a", None]),
    *({}, {"a": 1}, {"b": "a"}, {"a": 1, "b": 1}, {"a": "a", "long": None}),
]


def values_that_pass(validator):
    """Their places in VALUES."""
    return {index for index, value in enumerate(VALUES) if validator.is_valid(value)}


def draw_with_any_keywords(rng, draft):
    """A jumble of every draft's keywords, spelled as this draft would read them. Many of them forbid nothing."""
    return _jumble(rng, draft, 2, True) | {"definitions": {"d": _jumble(rng, draft, 1, False)}}


def _jumble(rng, draft, depth, refer):
    def inner():
        return _jumble(rng, draft, depth - 1, refer) if rng.random() < 0.8 else {}

    def count():
        return rng.randint(0, 2)

    is_draft_4 = "draft-04" in draft
    plain = [
        *[lambda: {"type": rng.choice(["integer", "number", "string", "array", "object", ["string", "null"]])}] * 6,
        lambda: {"enum": rng.sample(VALUES, 2)},
        lambda: {"const": rng.choice(VALUES)},
        lambda: {"maximum": count(), "exclusiveMaximum": rng.random() < 0.5 if is_draft_4 else count()},
        lambda: {"minimum": count(), "exclusiveMinimum": rng.random() < 0.5 if is_draft_4 else count()},
        lambda: {rng.choice(["min", "max"]) + rng.choice(["Length", "Items", "Properties", "Contains"]): count()},
        lambda: {"multipleOf": rng.randint(1, 2)},
        lambda: {"pattern": rng.choice([".*", "^a$"])},
        lambda: {"uniqueItems": rng.random() < 0.5},
        lambda: {"required": rng.sample("ab", count())},
        lambda: {rng.choice(["dependencies", "dependentRequired"]): {"a": rng.sample("ab", count())}},
        *[lambda: {"$ref": "#/definitions/d"}] * refer,
    ]
    holders = ["not", "if", "then", "else", "items", "contains", "propertyNames", "additionalProperties"]
    nested = [
        *[lambda: {rng.choice(holders): inner()}] * 6,
        lambda: {"if": inner(), rng.choice(["then", "else"]): inner()},
        lambda: {"contains": inner(), "minContains": count()},
        lambda: {rng.choice(["unevaluatedItems", "unevaluatedProperties", "additionalProperties"]): rng.random() < 0.5},
        lambda: {"prefixItems" if "2020" in draft else "items": [inner()], "additionalItems": inner()},
        *[lambda: {rng.choice(["allOf", "anyOf", "oneOf"]): [inner(), inner()]}] * 2,
        *[lambda: {rng.choice(["properties", "patternProperties", "dependentSchemas"]): {"a": inner()}}] * 2,
    ]
    makers = rng.choices(plain + nested if depth > 0 else plain, k=rng.randint(1, 2 + depth))
    return {keyword: value for make in makers for keyword, value in make().items()}
