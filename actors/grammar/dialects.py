"""A JSON schema of any draft, translated into the part of draft 2020-12 that both back ends and the validator read.

The result has no annotations and no identifiers, and each `$ref` in it points straight into the root's `$defs`.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jsonschema

from .backend import GrammarError
from .keywords import (
    DEFINED,
    HOLDS_SCHEMAS,
    NAMES_SCHEMAS,
    OF_A_NUMBER,
    OF_A_STRING,
    ROOT_COPY,
    UNREADABLE,
    Schema,
    as_list,
)
from .references import References, join_uri

# Where any draft has schemas: one or a list of them, or one for each name.
WITH_SUBSCHEMAS = {
    *HOLDS_SCHEMAS,
    *("additionalItems", "contains", "propertyNames", "unevaluatedItems", "unevaluatedProperties"),
    *("not", "if", "then", "else"),
}
WITH_NAMED_SUBSCHEMAS = {*NAMES_SCHEMAS, "dependencies", "dependentSchemas"}
WITH_DEFINITIONS = ("$defs", "definitions")

IN_EVERY_DRAFT = frozenset(
    {
        *("$ref", "type", "enum", "allOf", "anyOf", "oneOf", "not"),
        *OF_A_NUMBER,
        *OF_A_STRING,
        *("items", "minItems", "maxItems", "uniqueItems"),
        *("properties", "patternProperties", "additionalProperties", "required", "minProperties", "maxProperties"),
        *("discriminator", "x-guidance"),  # OpenAPI's and llguidance's, which `read_schema` looks for
    }
)
IN_DRAFT_4 = IN_EVERY_DRAFT | {"dependencies"}
IN_DRAFT_6 = IN_DRAFT_4 | {"const", "contains", "propertyNames"}
IN_DRAFT_7 = IN_DRAFT_6 | {"if", "then", "else"}
IN_DRAFT_2019 = (IN_DRAFT_7 - {"dependencies"}) | {
    *("dependentRequired", "dependentSchemas", "minContains", "maxContains"),
    *("unevaluatedItems", "unevaluatedProperties", "$recursiveRef"),
}
IN_DRAFT_2020 = (IN_DRAFT_2019 - {"$recursiveRef"}) | {"prefixItems", "$dynamicRef"}


class Dialect(NamedTuple):
    keywords: frozenset[str]  # any other has no effect
    identifier: str = "$id"
    ref_stands_alone: bool = False  # the keywords beside a $ref have no effect
    unreadable: tuple[str, ...] = ()


DIALECTS = {
    "draft-03": Dialect(IN_DRAFT_4, "id", True, unreadable=("required", "extends", "disallow", "divisibleBy")),
    "draft-04": Dialect(IN_DRAFT_4, "id", ref_stands_alone=True),
    "draft-06": Dialect(IN_DRAFT_6, ref_stands_alone=True),
    "draft-07": Dialect(IN_DRAFT_7, ref_stands_alone=True),
    "draft/2019-09": Dialect(IN_DRAFT_2019),
    "draft/2020-12": Dialect(IN_DRAFT_2020),
}
UNDECLARED = Dialect(IN_DRAFT_7 | IN_DRAFT_2019 | IN_DRAFT_2020)
META_SCHEMA = re.compile(r"https?://json-schema\.org/(.+)/schema#?")

# Of translated schemas. They keep `dependencies`, so that a refusal names the keyword that was given.
Validator = jsonschema.validators.extend(
    jsonschema.Draft202012Validator, {"dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"]}
)


class SchemaScope(NamedTuple):
    """What a schema inherits from those around it."""

    dialect: Dialect
    base: str  # the URI that its references start from


def translate(given: Any) -> Schema:
    """The result shares no schema with the given one, so it may be changed."""
    if given is not True and not isinstance(given, dict):
        raise GrammarError("a JSON schema must be an object")
    return Translator({} if given is True else given).translated()


class Translator:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._scopes: dict[int, SchemaScope] = {}  # by a schema's id
        self._references = References(root)
        self._names: dict[int, str] = {}  # in $defs, by a schema's id
        self._pending: list[Any] = []  # named, but not yet translated
        self._survey(root, SchemaScope(UNDECLARED, ""))

    def translated(self) -> Schema:
        schema: Schema = self._translate(self._root)
        definitions = {}
        while self._pending:
            part = self._pending.pop()
            definitions[self._names[id(part)]] = self._translate(part)
        return schema | {"$defs": definitions}

    def _survey(self, part: Any, around: SchemaScope) -> None:
        """Notes each schema's dialect, and the URIs that it goes by."""
        if not isinstance(part, dict) or id(part) in self._scopes:
            return
        declared = META_SCHEMA.fullmatch(str(part.get("$schema")))
        dialect = DIALECTS.get(declared[1], around.dialect) if declared else around.dialect
        base = around.base
        identifier = None if "$ref" in part and dialect.ref_stands_alone else dialect.identifier
        for keyword in ("id", "$id"):
            if isinstance(part.get(keyword), str):
                uri = join_uri(around.base, part[keyword])
                self._references.register(uri, part)
                base = uri.partition("#")[0] if keyword == identifier else base
        for keyword in ("$anchor", "$dynamicAnchor"):
            if keyword in part:
                self._references.register(f"{base}#{part[keyword]}", part)
        scope = self._scopes[id(part)] = SchemaScope(dialect, base)
        for inner in _subschemas(part):
            self._survey(inner, scope)

    def _translate(self, part: Any) -> Any:
        """What is malformed stays so, for the back end to refuse."""
        if not isinstance(part, dict):
            return part
        scope = self._scopes[id(part)]
        if old := [keyword for keyword in scope.dialect.unreadable if part.get(keyword)]:
            return {UNREADABLE: f"draft 3's {old[0]} is not supported; use draft 4 or a later one"}
        for keyword in WITH_DEFINITIONS:
            for name, definition in _entries(part, keyword).items():
                self._define(definition, name)
        known = {"$ref"} if "$ref" in part and scope.dialect.ref_stands_alone else scope.dialect.keywords
        schema = {keyword: value for keyword, value in part.items() if keyword in known}
        _respell_tuple(schema, part)
        _respell_bound(schema, "minimum", "exclusiveMinimum")
        _respell_bound(schema, "maximum", "exclusiveMaximum")
        for keyword, value in schema.items():
            if keyword in WITH_SUBSCHEMAS:
                schema[keyword] = list(map(self._translate, value)) if type(value) is list else self._translate(value)
            elif keyword in WITH_NAMED_SUBSCHEMAS and isinstance(value, dict):
                schema[keyword] = {name: self._translate(inner) for name, inner in value.items()}
        if "$ref" in schema:
            try:
                schema["$ref"] = self._follow(schema["$ref"], scope)
            except GrammarError as error:  # which matters only if a back end would get here
                del schema["$ref"]
                schema[UNREADABLE] = str(error)
        return schema

    def _follow(self, reference: Any, scope: SchemaScope) -> str:
        """Returns the reference as it is after translation."""
        uri, target = self._references.resolve(reference, scope.base)
        self._survey(target, scope)  # it may lie under a keyword of no draft, like OpenAPI's components
        return self._define(target, uri.rpartition("/")[2])

    def _define(self, part: Any, name: str) -> str:
        if id(part) not in self._names:
            # The back ends make rules' names of these, and do not unescape them.
            plain = f"{re.sub('[^A-Za-z0-9]', '_', name)}_{len(self._names)}"
            self._names[id(part)] = ROOT_COPY.removeprefix(DEFINED) if part is self._root else plain
            self._pending.append(part)
        return DEFINED + self._names[id(part)]


def defined_name(reference: str) -> str:
    """For a message: about what the given schema called the target of a translated reference."""
    return reference.removeprefix(DEFINED).rsplit("_", 1)[0]


# These two older spellings can mean only one thing, so they are read in every dialect.


def _respell_tuple(schema: Schema, given: Schema) -> None:
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in given:
            schema["items"] = given["additionalItems"]


def _respell_bound(schema: Schema, inclusive: str, exclusive: str) -> None:
    if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and inclusive in schema:
        schema[exclusive] = schema.pop(inclusive)


def _subschemas(part: Schema) -> Iterator[Any]:
    for keyword, value in part.items():
        if keyword in WITH_SUBSCHEMAS:
            yield from as_list(value)
        elif keyword in WITH_NAMED_SUBSCHEMAS or keyword in WITH_DEFINITIONS:
            yield from _entries(part, keyword).values()


def _entries(part: Schema, keyword: str) -> Schema:
    entries = part.get(keyword)
    return entries if isinstance(entries, dict) else {}
