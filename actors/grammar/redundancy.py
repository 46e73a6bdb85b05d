"""Which keywords of a translated schema forbid nothing. Such a keyword is no reason to refuse the schema.

Every answer errs one way: a keyword that cannot be shown to be redundant is kept.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jsonschema

from .dialects import Validator
from .keywords import OF_A_NUMBER, TYPE_OF_KEYWORD, TYPES, Schema, as_list, named_types, resolve

Types = frozenset[str]

STANDARD_FORMATS = (
    *("date-time", "date", "time", "duration", "email", "idn-email", "hostname", "idn-hostname", "ipv4", "ipv6"),
    *("uri", "uri-reference", "iri", "iri-reference", "uuid", "uri-template"),
    *("json-pointer", "relative-json-pointer", "regex"),
)
# Pydantic's and OpenAPI's names for strings that may hold anything, and those that choose a form's widget.
FREE_FORMATS = (
    *("path", "file-path", "directory-path", "binary", "password"),
    *("text", "textarea", "multiline", "markdown", "html"),
)
MATCHING_ALL = ("", ".*", "^.*", ".*$", r"[\s\S]*", r"^[\s\S]*$")
SCALAR_BOUNDS = (*OF_A_NUMBER, "minLength", "maxLength", "pattern")
MAX_OPEN_REFERENCES = 32  # one behind another; Python's stack would not hold a long chain
UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}


class RedundantKeywords:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._types_by_reference: dict[str, Types] = {}
        self._allows_all_by_reference: dict[tuple[str, Types], bool] = {}
        self._open_references = 0

    def drop(self, part: Schema, keywords: Iterable[str]) -> None:
        """Remove those of these keywords that forbid nothing."""
        for keyword in keywords:
            if keyword not in part:
                continue
            others = {other: value for other, value in part.items() if other != keyword}  # it cannot vouch for itself
            if self._forbids_nothing(part, keyword, self.types(others)):
                del part[keyword]

    def allows_all(self, part: Any, types: Types = TYPES) -> bool:
        """Whether every value of these types passes."""
        if not isinstance(part, dict):
            return part is True
        return all(self._forbids_nothing(part, keyword, types) for keyword in part)

    def types(self, part: Any) -> Types:
        """A value that passes has one of these types."""
        if not isinstance(part, dict):
            return frozenset() if part is False else TYPES
        if "not" in part and self.allows_all(part["not"]):
            return frozenset()
        types = named_types(part)
        if values := _listed_values(part):
            types &= frozenset().union(*map(_types_of_value, values))
        if "$ref" in part:
            types &= self._types_behind(part["$ref"])
        for inner in as_list(part.get("allOf")):
            types &= self.types(inner)
        for keyword in ("anyOf", "oneOf"):
            if branches := as_list(part.get(keyword)):
                types &= frozenset().union(*map(self.types, branches))
        return types

    def _types_behind(self, reference: str) -> Types:
        if reference not in self._types_by_reference:
            if self._open_references == MAX_OPEN_REFERENCES:
                return TYPES
            self._types_by_reference[reference] = TYPES  # for a cycle to find
            with self._opened(reference) as target:
                self._types_by_reference[reference] = self.types(target)
        return self._types_by_reference[reference]

    def _allows_all_behind(self, reference: str, types: Types) -> bool:
        key = (reference, types)
        if key not in self._allows_all_by_reference:
            if self._open_references == MAX_OPEN_REFERENCES:
                return False
            self._allows_all_by_reference[key] = False  # for a cycle to find
            with self._opened(reference) as target:
                self._allows_all_by_reference[key] = self.allows_all(target, types)
        return self._allows_all_by_reference[key]

    @contextmanager
    def _opened(self, reference: str) -> Iterator[Any]:
        self._open_references += 1
        try:
            yield resolve(self._root, reference)
        finally:
            self._open_references -= 1

    def _forbids_nothing(self, part: Schema, keyword: str, types: Types) -> bool:
        """Of the values that have one of these types and pass the schema's other keywords."""
        if keyword in TYPE_OF_KEYWORD and TYPE_OF_KEYWORD[keyword] not in types:
            return True
        try:
            return self._is_redundant(part, keyword, types) or _listed_values_pass(part, keyword)
        except (TypeError, AttributeError, ArithmeticError, re.error, jsonschema.exceptions.UnknownType):
            return False  # it is malformed

    def _is_redundant(self, part: Schema, keyword: str, types: Types) -> bool:
        value = part[keyword]
        match keyword:
            case "$defs" | "discriminator":
                return True
            case "type":
                return set(as_list(value)) <= TYPES and types <= named_types(part)
            case "$ref":
                return self._allows_all_behind(value, types)
            case "allOf":
                return all(self.allows_all(inner, types) for inner in value)
            case "anyOf":
                return any(self.allows_all(inner, types) for inner in value)
            case "not":
                return not self.types(value) & types
            case "if" | "then" | "else":
                return self._condition_is_redundant(part, types)
            case "multipleOf":
                return value == 1 and "number" not in types
            case "minLength" | "minItems":
                return bool(value == 0)
            case "pattern":
                return value in MATCHING_ALL
            case "format":
                return _format_is_a_label(part)
            case "items" | "additionalProperties":
                return self.allows_all(value)
            case "prefixItems":
                return all(map(self.allows_all, [*value, part.get("items", True)]))
            case "uniqueItems":
                return value is False or part.get("maxItems") in (0, 1)
            case "contains" | "minContains" | "maxContains":
                return self._contains_is_redundant(part)
            case "unevaluatedItems" | "unevaluatedProperties":
                return UNEVALUATED[keyword] in part or self.allows_all(value)
            case "properties" | "patternProperties":
                others = [part.get("additionalProperties", True)] if value else []
                return all(map(self.allows_all, [*value.values(), *others]))
            case "required":
                return bool(value == [])
            case "minProperties":
                return bool(value <= len(set(part.get("required", ()))))
            case "maxProperties":
                return _is_closed(part) and bool(value >= len(part.get("properties", {})))
            case "propertyNames":
                return self.allows_all(value, frozenset({"string"})) or self._listed_names_pass(part)
            case "dependencies" | "dependentRequired" | "dependentSchemas":
                return all(self._dependency_is_redundant(part, name, needed) for name, needed in value.items())
        return False

    def _condition_is_redundant(self, part: Schema, types: Types) -> bool:
        if "if" not in part:
            return True
        passing = types & self.types(part["if"])
        then_is_redundant = not passing or self.allows_all(part.get("then", True), passing)
        else_is_redundant = self.allows_all(part["if"], types) or self.allows_all(part.get("else", True), types)
        return then_is_redundant and else_is_redundant

    def _contains_is_redundant(self, part: Schema) -> bool:
        if "contains" not in part:
            return True
        surely_there = part.get("minItems", 0) if self.allows_all(part["contains"]) else 0
        never_too_many = "maxContains" not in part or part.get("maxItems", float("inf")) <= part["maxContains"]
        return bool(part.get("minContains", 1) <= surely_there and never_too_many)

    def _dependency_is_redundant(self, part: Schema, name: str, needed: Any) -> bool:
        if isinstance(needed, list):
            return set(needed) <= {name, *part.get("required", ())}
        return self.allows_all(needed, frozenset({"object"}))

    def _listed_names_pass(self, part: Schema) -> bool:
        if not _is_closed(part):
            return False
        schema = {"allOf": [part["propertyNames"]], "$defs": self._root["$defs"]}
        validator = Validator(schema, format_checker=jsonschema.FormatChecker())
        return all(map(validator.is_valid, part.get("properties", {})))


def _format_is_a_label(part: Schema) -> bool:
    """A format of no draft is a library's name for the pattern beside it. Alone, it may well mean a rule."""
    spelled_out = _listed_values(part) or any("pattern" in each for each in [part, *as_list(part.get("allOf"))])
    return part["format"] in FREE_FORMATS or (part["format"] not in STANDARD_FORMATS and bool(spelled_out))


def _is_closed(part: Schema) -> bool:
    return part.get("additionalProperties") is False and not part.get("patternProperties")


def _listed_values(part: Schema) -> list[Any]:
    return [part["const"]] if "const" in part else as_list(part.get("enum"))


def _listed_values_pass(part: Schema, keyword: str) -> bool:
    values = _listed_values(part)
    if not values or keyword not in ("type", *SCALAR_BOUNDS):
        return False
    return all(map(Validator({keyword: part[keyword]}).is_valid, values))


def _types_of_value(value: Any) -> Types:
    names = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return named_types({"type": names.get(type(value), "number")})
