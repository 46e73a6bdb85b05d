"""Lark rules for a JSON value whose objects take their properties in any order, each once.

llguidance's own `%json` holds properties to the schema's order. So objects, and the arrays and unions around them, are
written here, and all else is left to `%json`. An object's rules carry a parameter with a bit for each property, which
is set once that property is written.
"""

import itertools
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from llguidance import LLMatcher

from .budget import COST_OF_A_CHECK, COST_OF_A_COPY, COST_OF_A_PART, Budget
from .keywords import TYPE_OF_KEYWORD, TYPES, Schema, named_types, resolve, standalone
from .locations import Location, Locations, listed_names, required_names, schema_inside

MAX_PROPERTIES = 64  # of one object; the bits of llguidance's parameter
# Unlisted properties before the required ones. A model that has forgotten one would else add them for ever.
MAX_EARLY_OTHERS = 8
MAX_ALTERNATIVES = 1000  # for one value, once its unions are multiplied out
# These two keep the writer within Python's stack.
MAX_DEPTH = 180  # objects and arrays, one inside another
MAX_COMBINING_DEPTH = 50  # references and unions, one inside another, for one value

# Each name has one spelling, so that a listed one cannot come again as another.
ANY_NAME = r'NAME: /"([^"\\\x00-\x1F\x7F]|\\["\\bfnrt]|\\u00(0[0-7bef]|1[0-9a-f]))*"/'
EMPTY_ARRAY = '"[" "]"'
COMBINING = ("$ref", "allOf", "anyOf", "oneOf", "$defs")
UNSATISFIABLE = "Unsatisfiable schema"  # in llguidance's error

Parts = list[Schema]  # that a value must all pass. Their combining keywords are already accounted for.


class Punctuation(NamedTuple):
    """How an object is written. Each field is a piece of a Lark rule, or makes one."""

    opening: str
    name: Callable[[str], str]
    any_name: str
    colon: str
    comma: str
    closing: str


def _key(name: str) -> str:
    """A Lark literal for the name in quotes."""
    return json.dumps(json.dumps(name, ensure_ascii=False), ensure_ascii=False).replace("\x7f", r"\u007f")


JSON_PUNCTUATION = Punctuation('"{"', _key, "NAME", '":"', '","', '"}"')


class TooIntricateError(Exception):
    """A value's unions are nested too deeply, or multiply out to more than is worth writing."""


class RuleWriter:
    """Its methods return a rule's name or body, or None if no value passes.

    A `depth` is how many levels of objects and arrays may still be written. A leaf is a schema that is left to `%json`.
    One that no value passes is an error of the whole grammar, unless the writer `checks_leaves`.
    """

    def __init__(self, root: Schema, write_json: Callable[[Schema], str], budget: Budget, checks_leaves: bool) -> None:
        self._root = root
        self._write_json = write_json
        self._budget = budget
        self._checks_leaves = checks_leaves
        self._locations = Locations(root, budget)
        self._lines: list[str] = []
        self._numbers = itertools.count()
        self._by_parts: dict[tuple[Location, tuple[int, ...]], str | None] = {}
        self._by_body: dict[str, str] = {}
        self._other_keys: dict[tuple[Location, Punctuation], str] = {}
        self._possible_by_leaf: dict[str, bool] = {}
        self._definitions_in_leaves: set[str] = set()

    def rules(self, depth: int) -> str:
        """From the rule `start`. llguidance must have shown the branches of each `oneOf` to be apart."""
        value = self._value([self._root], self._locations.top, depth)
        return "\n".join([f"start: {value}", *self._lines, ANY_NAME])

    def _value(self, schemas: list[Any], location: Location, depth: int) -> str | None:
        """A value that passes all of these."""
        schemas = [schema for schema in schemas if schema is not True]
        if False in schemas:
            return None
        try:
            alternatives = self._all_of(schemas)
        except TooIntricateError:
            return self._left_to_json(schemas)
        if alternatives and not (location.has_an_order and depth):
            return self._left_to_json(schemas)
        return self._any_of(alternatives, location, depth)

    def _any_of(self, alternatives: list[Parts], location: Location, depth: int) -> str | None:
        names = []
        for parts in alternatives:
            key = (location, tuple(map(id, parts)))
            if key not in self._by_parts:
                name = self._by_parts[key] = self._new_name()  # first, as the parts may hold themselves
                if body := self._by_type(parts, location, depth):
                    self._add_line(f"{name}: {body}")
                else:
                    self._by_parts[key] = None
            names.append(self._by_parts[key])
        return self._either(names)

    def _value_inside(self, parts: Parts, location: Location, step: str | int | None, depth: int) -> str | None:
        self._budget.spend(COST_OF_A_PART * len(parts))
        schemas = [schema_inside(part, step) for part in parts]
        return self._value(schemas, self._locations.inside(location, step), depth - 1)

    def _all_of(self, schemas: list[Any]) -> list[Parts]:
        alternatives = self._product([self._alternatives(schema, MAX_COMBINING_DEPTH) for schema in schemas])
        return [parts for parts in alternatives if types_of(parts)]

    def _alternatives(self, schema: Any, depth_left: int) -> list[Parts]:
        """A value passes the schema if it passes all the parts of any of these."""
        self._budget.spend(COST_OF_A_PART)
        if isinstance(schema, bool):
            return [[]] if schema else []
        if depth_left < 0:
            raise TooIntricateError
        factors = [[[schema]]] if schema.keys() - COMBINING else []
        factors += [self._alternatives(inner, depth_left - 1) for inner in schema.get("allOf", ())]
        if "$ref" in schema:
            factors.append(self._alternatives(resolve(self._root, schema["$ref"]), depth_left - 1))
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                branches = [self._alternatives(branch, depth_left - 1) for branch in schema[keyword]]
                factors.append([parts for branch in branches for parts in branch])
        return self._product(factors)

    def _product(self, factors: list[list[Parts]]) -> list[Parts]:
        if math.prod(map(len, factors)) > MAX_ALTERNATIVES:
            raise TooIntricateError
        if len(factors) == 1:
            return factors[0]
        alternatives = []
        for choice in itertools.product(*factors):
            self._budget.spend(len(choice) + COST_OF_A_PART * sum(map(len, choice)))
            alternatives.append(list({id(part): part for parts in choice for part in parts}.values()))
        return alternatives

    def _by_type(self, parts: Parts, location: Location, depth: int) -> str | None:
        plain = [{keyword: part[keyword] for keyword in part if keyword not in COMBINING} for part in parts]
        if any(part.keys() & {"const", "enum"} for part in parts):
            return self._left_to_json(plain)
        types = types_of(parts)
        bodies = []
        if "object" in types:
            bodies.append(self._object(parts, location, depth) or self._left_to_json([*plain, {"type": "object"}]))
        if "array" in types:
            bodies.append(self._array(parts, location, depth))
        if scalars := sorted(types - {"object", "array"}):
            bodies.append(self._left_to_json([*map(about_scalars, plain), {"type": scalars}]))
        return self._either(bodies)

    # Objects.

    def _punctuation(self, depth: int) -> Punctuation:
        return JSON_PUNCTUATION

    def _object(self, parts: Parts, location: Location, depth: int) -> str | None:
        """None also if it is beyond these rules."""
        required = required_names(parts)
        names = listed_names(parts)  # so the required ones have the lowest bits
        fewest, most = _counts(parts, "minProperties", "maxProperties")
        fewest_optional = max(fewest - len(required), 0)
        most_optional = most - len(required)
        bits_for_names = MAX_PROPERTIES - _bits_to_count(fewest_optional, most_optional)
        if len(names) > bits_for_names or any(part.get("patternProperties") for part in parts):
            return None
        if most < max(len(required), fewest, 1):
            return None

        other_value = self._value_inside(parts, location, None, depth)
        # The names that only other branches list come once too, or else not at all.
        if other_value and len(location.names) <= bits_for_names:
            names = list(dict.fromkeys([*names, *location.names]))
        elif other_value and _asks_for_others(parts):
            return None

        punctuation = self._punctuation(depth)
        members = []
        for name in names:
            if value := self._value_inside(parts, location, name, depth):
                members.append(f"{punctuation.name(name)} {punctuation.colon} {value}")
            elif name in required:
                return None
        if not other_value and fewest > len(members):
            return None
        other = other_value and f"{self._other_key(location, punctuation)} {punctuation.colon} {other_value}"
        return self._in_any_order(punctuation, members, other, len(required), fewest_optional, most_optional)

    def _in_any_order(
        self, punctuation: Punctuation, members: list[str], other: str | None, required: int, fewest: int, most: float
    ) -> str:
        """An object of these members, of which the first so many are required, and of any number of the other.

        `fewest` and `most` count all but the required ones. The parameter has, from its lowest bit: a bit for each
        member, that count if it is bounded, and a count of the others that came before the required ones.
        """
        empty = f"{punctuation.opening} {punctuation.closing}"
        if not members and not other:
            return empty
        member = self._new_name()
        rest = self._new_name()
        has_required = f"is_ones([0:{required}])" if required else "true"
        may_end = has_required
        may_add_optional = "true"
        may_go_on = "true" if other else f"not(is_ones([0:{len(members)}]))"
        after_optional = rest

        used_bits = len(members) + _bits_to_count(fewest, most)
        if used_bits > len(members):
            count = f"[{len(members)}:{used_bits}]"
            after_optional = self._new_name()
            # With only one choice, llguidance would inline the rule and lose its step.
            counting = f"{rest}::incr({count}) %if not(is_ones({count})) | {rest}::_ %if is_ones({count})"
            self._add_line(f"{after_optional}::_: {counting}")
            may_end = f"and({has_required}, ge({count}, {fewest}))"
            if most < math.inf:
                may_add_optional = f"lt({count}, {most})"
                may_go_on = f"and({may_go_on}, or(not({has_required}), {may_add_optional}))"

        choices = []
        for bit, body in enumerate(members):
            if bit < required:
                choices.append(f"{body} {rest}::set_bit({bit}) %if bit_clear({bit})")
            else:
                condition = _both(f"bit_clear({bit})", may_add_optional)
                choices.append(f"{body} {after_optional}::set_bit({bit}) %if {condition}")
        if other:
            choices.append(f"{other} {after_optional}::_ %if {_both(has_required, may_add_optional)}")
        if other and required and used_bits < MAX_PROPERTIES:
            early = f"[{used_bits}:{MAX_PROPERTIES}]"
            limit = min(MAX_EARLY_OTHERS, 2 ** (MAX_PROPERTIES - used_bits) - 1)
            condition = _both(f"and(not({has_required}), lt({early}, {limit}))", may_add_optional)
            choices.append(f"{other} {after_optional}::incr({early}) %if {condition}")

        self._add_line(f"{member}::_: {' | '.join(choices)}")
        self._add_line(
            f"{rest}::_: {punctuation.comma} {member}::_ %if {may_go_on} | {punctuation.closing} %if {may_end}"
        )
        filled = f"{punctuation.opening} {member}::0x0"
        return filled if required or fewest else f"{filled} | {empty}"

    def _other_key(self, location: Location, punctuation: Punctuation) -> str:
        if not location.names:
            return punctuation.any_name
        key = location, punctuation
        if key not in self._other_keys:
            self._other_keys[key] = self._new_name().upper()
            listed = " | ".join(map(punctuation.name, location.names))
            self._add_line(f"{self._other_keys[key]}: {punctuation.any_name} & ~({listed})")
        return self._other_keys[key]

    # Arrays.

    def _array(self, parts: Parts, location: Location, depth: int) -> str | None:
        fewest, most = _counts(parts, "minItems", "maxItems")
        leading = max(location.leading_items, 1)
        # One for each leading item, and one for all that follow them.
        items = [self._value_inside(parts, location, index, depth) for index in range(leading + 1)]
        most = min(most, items.index(None) if None in items else math.inf)
        if most < fewest:
            return None
        if not most:
            return EMPTY_ARRAY
        comma = self._punctuation(depth).comma
        rest = '"]"'
        if most > leading:
            limit = "" if most == math.inf else most - leading
            rest = self._rule(f'({comma} {items[leading]}){{{max(fewest - leading, 0)},{limit}}} "]"')
        for index in reversed(range(1, int(min(leading, most)))):
            going_on = f"{comma} {items[index]} {rest}"
            rest = self._rule(going_on if index < fewest else f'{going_on} | "]"')
        filled = f'"[" {items[0]} {rest}'
        return filled if fewest else f"{filled} | {EMPTY_ARRAY}"

    # Rules.

    def _left_to_json(self, schemas: list[Schema]) -> str | None:
        schema = schemas[0] if len(schemas) == 1 else {"allOf": schemas} if schemas else {}
        leaf = standalone(self._root, schema)
        body = self._write_json(leaf)
        self._budget.spend(len(body))
        if body not in self._possible_by_leaf:
            definitions = leaf.get("$defs", {}).keys()
            if definitions & self._definitions_in_leaves:
                self._budget.spend(COST_OF_A_COPY * len(body))
            self._definitions_in_leaves.update(definitions)
            self._possible_by_leaf[body] = not (self._checks_leaves and self._is_unsatisfiable(body))
        return self._rule(body) if self._possible_by_leaf[body] else None

    def _is_unsatisfiable(self, body: str) -> bool:
        self._budget.spend(COST_OF_A_CHECK + len(body))
        return UNSATISFIABLE in LLMatcher.validate_grammar(f"start: {body}")

    def _either(self, bodies: list[str | None]) -> str | None:
        possible = list(dict.fromkeys(filter(None, bodies)))
        return self._rule(" | ".join(possible)) if possible else None

    def _rule(self, body: str) -> str:
        if body.isidentifier():
            return body
        if body not in self._by_body:
            self._by_body[body] = self._new_name()
            self._lines.append(f"{self._by_body[body]}: {body}")
        return self._by_body[body]

    def _add_line(self, line: str) -> None:
        self._budget.spend(len(line))
        self._lines.append(line)

    def _new_name(self) -> str:
        return f"rule_{next(self._numbers)}"


def types_of(parts: Parts) -> frozenset[str]:
    return TYPES.intersection(*map(named_types, parts))


def _counts(parts: Parts, lower: str, upper: str) -> tuple[int, float]:
    fewest = max((part.get(lower, 0) for part in parts), default=0)
    most = min((part.get(upper, math.inf) for part in parts), default=math.inf)
    return fewest, most


def _bits_to_count(fewest: int, most: float) -> int:
    return fewest.bit_length() if most == math.inf else max(int(most).bit_length(), 1)


def _asks_for_others(parts: Parts) -> bool:
    """Rather than just not forbidding them."""
    return not listed_names(parts) or any(part.keys() & {"additionalProperties", "minProperties"} for part in parts)


def _both(condition: str, other: str) -> str:
    return condition if other == "true" else f"and({condition}, {other})"


def about_scalars(part: Schema) -> Schema:
    return {keyword: part[keyword] for keyword in part if TYPE_OF_KEYWORD.get(keyword) in ("integer", "string")}
