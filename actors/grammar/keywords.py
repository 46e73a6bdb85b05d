"""What JSON Schema's keywords hold, and the way through a schema that `dialects.translate` has written."""

from collections.abc import Iterator
from typing import Any

Schema = dict[str, Any]

DEFINED = "#/$defs/"  # how every $ref begins, once translated
ROOT_COPY = DEFINED + "root"  # what "#" becomes, so that a part can be taken out of the root
UNREADABLE = "x-unreadable"  # in place of what could not be translated; it holds the cause

# Where the back ends look for schemas: one or a list of them, or one for each name.
HOLDS_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
NAMES_SCHEMAS = ("properties", "patternProperties")

# A keyword of one type says nothing about a value of another.
OF_A_NUMBER = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
OF_A_STRING = ("minLength", "maxLength", "pattern", "format")
OF_AN_ARRAY = (
    *("items", "prefixItems", "minItems", "maxItems", "uniqueItems"),
    *("contains", "minContains", "maxContains", "unevaluatedItems"),
)
OF_AN_OBJECT = (
    *("properties", "patternProperties", "additionalProperties", "required", "minProperties", "maxProperties"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
)
TYPE_OF_KEYWORD = (
    dict.fromkeys(OF_A_NUMBER, "integer")  # which every set of types with "number" has, too
    | dict.fromkeys(OF_A_STRING, "string")
    | dict.fromkeys(OF_AN_ARRAY, "array")
    | dict.fromkeys(OF_AN_OBJECT, "object")
)
TYPES = frozenset(("null", "boolean", "integer", "number", "string", "array", "object"))

NEVER_ENFORCED = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("not", "if", "then", "else", "$dynamicRef", "$recursiveRef", "x-guidance"),
)


def as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def named_types(part: Schema) -> frozenset[str]:
    """The types that its `type` allows. A malformed one counts as all, and is the back end's to refuse."""
    names = frozenset(map(str, as_list(part.get("type"))))
    if not names or not names <= TYPES:
        return TYPES
    return names | {"integer"} if "number" in names else names


def resolve(root: Schema, reference: str) -> Any:
    return root if reference == "#" else root["$defs"][reference.removeprefix(DEFINED)]


def walk(root: Schema, *starts: Any) -> Iterator[Schema]:
    """Every schema that a back end reaches from these, or else from the root, once each.

    The caller may change a schema; the walk then goes on through what is left of it.
    """
    seen = set()
    pending = list(starts or [root])
    while pending:
        part = pending.pop()
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        pending += schemas_inside(root, part)


def schemas_inside(root: Schema, part: Schema) -> list[Any]:
    """Those that it holds or refers to directly."""
    inside = []
    for keyword, value in part.items():
        if keyword in HOLDS_SCHEMAS:
            inside += as_list(value)
        elif keyword in NAMES_SCHEMAS and isinstance(value, dict):
            inside += value.values()
        elif keyword == "$ref":
            inside.append(resolve(root, value))
    return inside


def standalone(root: Schema, part: Schema) -> Schema:
    """Returns a part of the root as a separate schema, with just the definitions that it uses."""
    references = (each["$ref"] for each in walk(root, part) if "$ref" in each)
    definitions = {reference.removeprefix(DEFINED): resolve(root, reference) for reference in references}
    keywords = {keyword: value for keyword, value in part.items() if keyword != "$defs"}
    return keywords | {"$defs": definitions} if definitions else keywords
