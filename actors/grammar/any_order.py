"""Lark rules for a JSON value whose objects take their properties in any order, each once.

llguidance's own `%json` holds properties to the schema's order. So objects, and the arrays and unions around them, are
written here, and all else is left to `%json`. An object's rules carry a parameter with a bit for each property, which
is set once that property is written.
"""

import itertools
import json
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from .keywords import TYPE_OF_KEYWORD, TYPES, Schema, as_list, named_types, resolve, standalone, walk

MOST_PROPERTIES = 64  # of one object; the bits of llguidance's parameter
# Unlisted properties before the required ones. A model that has forgotten one would else add them for ever.
MOST_EARLY_OTHERS = 8
MOST_ALTERNATIVES = 1000  # for one value, once its unions are multiplied out

# Each name has one spelling, so that a listed one cannot come again as another.
ANY_NAME = r'NAME: /"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f]))*"/'
EMPTY_OBJECT = '"{" "}"'
EMPTY_ARRAY = '"[" "]"'
COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "$defs")

Parts = list[Schema]  # that a value must all pass. Their combining keywords are already accounted for.


class TooIntricateError(Exception):
    """The schema's unions multiply out to more than is worth writing."""


def has_an_order(schema: Schema) -> bool:
    """Whether `%json` would hold any property of it to a place."""
    return any(map(_orders_properties, walk(schema)))


def write_rules(schema: Schema, write_json: Callable[[Schema], str]) -> str:
    """From the rule `start`. llguidance must have shown the branches of each `oneOf` to be apart."""
    writer = Writer(schema, write_json)
    value = writer.value([schema])
    return "\n".join([f"start: {value}", *writer.lines, ANY_NAME])


class Writer:
    """Its methods return a rule's name or body, or None if no value passes."""

    def __init__(self, root: Schema, write_json: Callable[[Schema], str]) -> None:
        self.lines: list[str] = []
        self._root = root
        self._write_json = write_json
        self._numbers = itertools.count()
        self._by_parts: dict[tuple[int, ...], str | None] = {}
        self._by_body: dict[str, str] = {}

    def value(self, schemas: list[Any]) -> str | None:
        """A value that passes all of these."""
        alternatives = self._all_of(schemas)
        if not alternatives:
            return None
        schemas = [schema for schema in schemas if schema is not True]
        if not schemas or not any(map(_orders_properties, walk(self._root, *schemas))):
            return self._left_to_json(schemas)
        return self._either([self._alternative(parts) for parts in alternatives])

    def _all_of(self, schemas: list[Any]) -> list[Parts]:
        alternatives = _product([self._alternatives(schema) for schema in schemas])
        return [parts for parts in alternatives if _types(parts)]

    def _alternatives(self, schema: Any) -> list[Parts]:
        """A value passes the schema if it passes all the parts of any of these."""
        if isinstance(schema, bool):
            return [[]] if schema else []
        factors = [[[schema]]] if schema.keys() - COMBINING else []
        factors += map(self._alternatives, schema.get("allOf", ()))
        if "$ref" in schema:
            factors.append(self._alternatives(resolve(self._root, schema["$ref"])))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                factors.append([parts for branch in schema[keyword] for parts in self._alternatives(branch)])
        return _product(factors)

    def _alternative(self, parts: Parts) -> str | None:
        key = tuple(map(id, parts))
        if key not in self._by_parts:
            name = self._by_parts[key] = self._new_name()  # first, as the parts may hold themselves
            if body := self._by_type(parts):
                self.lines.append(f"{name}: {body}")
            else:
                self._by_parts[key] = None
        return self._by_parts[key]

    def _by_type(self, parts: Parts) -> str | None:
        plain = [{keyword: part[keyword] for keyword in part if keyword not in COMBINING} for part in parts]
        if any(part.keys() & {"const", "enum"} for part in parts):
            return self._left_to_json(plain)
        types = _types(parts)
        bodies = []
        if "object" in types:
            bodies.append(self._object(parts) or self._left_to_json([*plain, {"type": "object"}]))
        if "array" in types:
            bodies.append(self._array(parts))
        if scalars := sorted(types - {"object", "array"}):
            bodies.append(self._left_to_json([*map(_about_scalars, plain), {"type": scalars}]))
        return self._either(bodies)

    # Objects.

    def _object(self, parts: Parts) -> str | None:
        """None also if it is beyond these rules."""
        required = list(dict.fromkeys(name for part in parts for name in part.get("required", ())))
        optional = [name for part in parts for name in part.get("properties", {})]
        listed = list(dict.fromkeys([*required, *optional]))  # so the required ones have the lowest bits
        if len(listed) > MOST_PROPERTIES or any(part.get("patternProperties") for part in parts):
            return None
        values = {name: value for name in listed if (value := self.value([_property(part, name) for part in parts]))}
        other_value = self.value([part.get("additionalProperties", True) for part in parts])
        fewest, most = _counts(parts, "minProperties", "maxProperties")
        if not values.keys() >= set(required) or most < max(len(required), fewest, 1):
            return None
        if fewest > len(values) or (other_value and most < math.inf):  # only listed properties have bits to count
            return None
        other = other_value and f'{self._other_key(listed)} ":" {other_value}'
        members = [f'{_key(name)} ":" {value}' for name, value in values.items()]
        return self._in_any_order(members, other, len(required), fewest, most)

    def _in_any_order(self, members: list[str], other: str | None, required: int, fewest: int, most: float) -> str:
        """An object of these members, of which the first so many are required, and of any number of the other."""
        if not members and not other:
            return EMPTY_OBJECT
        count = len(members)
        member = self._new_name()
        rest = self._new_name()
        has_required = f"is_ones([0:{required}])" if required else "true"
        has_enough = f"bit_count_gt([0:{count}], {fewest - 1})" if fewest else "true"
        may_end = f"and({has_required}, {has_enough})"
        has_room = "true" if other else f"bit_count_le(_, {min(most, count) - 1})"

        choices = []
        for bit, body in enumerate(members):
            condition = f"bit_clear({bit})"
            if bit >= required and most < count:  # leave room for the required ones
                condition = f"and({condition}, bit_count_lt([{required}:{count}], {most - required}))"
            choices.append(f"{body} {rest}::set_bit({bit}) %if {condition}")
        if other:
            choices.append(f"{other} {rest}::_ %if {may_end}")
        if other and count < MOST_PROPERTIES:
            counter = f"[{count}:{MOST_PROPERTIES}]"  # the spare bits
            limit = min(MOST_EARLY_OTHERS, 2 ** (MOST_PROPERTIES - count) - 1)
            choices.append(f"{other} {rest}::incr({counter}) %if and(not({may_end}), lt({counter}, {limit}))")

        self.lines.append(f"{member}::_: {' | '.join(choices)}")
        self.lines.append(f'{rest}::_: "," {member}::_ %if {has_room} | "}}" %if {may_end}')
        filled = f'"{{" {member}::0x0'
        return filled if required or fewest else f"{filled} | {EMPTY_OBJECT}"

    def _other_key(self, listed: list[str]) -> str:
        if not listed:
            return "NAME"
        name = self._new_name().upper()
        self.lines.append(f"{name}: NAME & ~({' | '.join(map(_key, listed))})")
        return name

    # Arrays.

    def _array(self, parts: Parts) -> str | None:
        fewest, most = _counts(parts, "minItems", "maxItems")
        leading = max([1, *(len(part.get("prefixItems", ())) for part in parts)])
        # One for each leading item, and one for all that follow them.
        items = [self.value([_item(part, index) for part in parts]) for index in range(leading + 1)]
        most = min(most, items.index(None) if None in items else math.inf)
        if most < fewest:
            return None
        if not most:
            return EMPTY_ARRAY
        rest = '"]"'
        if most > leading:
            limit = "" if most == math.inf else most - leading
            rest = self._rule(f'("," {items[leading]}){{{max(fewest - leading, 0)},{limit}}} "]"')
        for index in reversed(range(1, int(min(leading, most)))):
            going_on = f'"," {items[index]} {rest}'
            rest = self._rule(going_on if index < fewest else f'{going_on} | "]"')
        filled = f'"[" {items[0]} {rest}'
        return filled if fewest else f"{filled} | {EMPTY_ARRAY}"

    # Rules.

    def _left_to_json(self, schemas: list[Schema]) -> str | None:
        schema = schemas[0] if len(schemas) == 1 else {"allOf": schemas} if schemas else {}
        body = self._write_json(standalone(self._root, schema))
        return None if _is_unsatisfiable(body) else self._rule(body)

    def _either(self, bodies: list[str | None]) -> str | None:
        possible = list(dict.fromkeys(filter(None, bodies)))
        return self._rule(" | ".join(possible)) if possible else None

    def _rule(self, body: str) -> str:
        if body.isidentifier():
            return body
        if body not in self._by_body:
            self._by_body[body] = self._new_name()
            self.lines.append(f"{self._by_body[body]}: {body}")
        return self._by_body[body]

    def _new_name(self) -> str:
        return f"rule_{next(self._numbers)}"


@lru_cache(1024)
def _is_unsatisfiable(body: str) -> bool:
    """Such a `%json` is an error, even where it would only rule out a branch or an optional property."""
    return "Unsatisfiable schema" in LLMatcher.validate_grammar(f"start: {body}")


def _orders_properties(part: Schema) -> bool:
    return bool(part.get("properties") or part.get("required"))


def _product(factors: list[list[Parts]]) -> list[Parts]:
    if math.prod(map(len, factors)) > MOST_ALTERNATIVES:
        raise TooIntricateError
    choices = itertools.product(*factors)
    return [list({id(part): part for parts in choice for part in parts}.values()) for choice in choices]


def _types(parts: Parts) -> frozenset[str]:
    return TYPES.intersection(*map(named_types, parts))


def _counts(parts: Parts, lower: str, upper: str) -> tuple[int, float]:
    fewest = max((part.get(lower, 0) for part in parts), default=0)
    most = min((part.get(upper, math.inf) for part in parts), default=math.inf)
    return fewest, most


def _about_scalars(part: Schema) -> Schema:
    return {keyword: part[keyword] for keyword in part if TYPE_OF_KEYWORD.get(keyword) in ("integer", "string")}


def _property(part: Schema, name: str) -> Any:
    return part.get("properties", {}).get(name, part.get("additionalProperties", True))


def _item(part: Schema, index: int) -> Any:
    leading = as_list(part.get("prefixItems"))
    return leading[index] if index < len(leading) else part.get("items", True)


def _key(name: str) -> str:
    """A Lark literal for the name in quotes."""
    return json.dumps(json.dumps(name, ensure_ascii=False), ensure_ascii=False).replace("\x7f", r"\u007f")
