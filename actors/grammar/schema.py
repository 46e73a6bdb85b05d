"""Reading a JSON schema before a back end does: refuse what neither would enforce, or what could never end."""

import copy
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from .backend import GrammarError

Schema = dict[str, Any]

HOLDS_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
NAMES_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
NEVER_ENFORCED = (
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems"),
    *("propertyNames", "dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
    *("not", "if", "$dynamicRef", "$recursiveRef", "x-guidance"),
)
BOUNDS = (
    *("pattern", "format", "minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)
TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
# Pydantic's names for strings that may hold anything.
FREE_FORMATS = ("path", "file-path", "directory-path", "binary", "password")
UUID4 = "^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"


def read_schema(given: Any) -> Schema:
    schema = {} if given is True else copy.deepcopy(given)
    if not isinstance(schema, dict):
        raise GrammarError("a JSON schema must be an object")
    parts = list(walk(schema))
    for part in parts:
        if part.get("uniqueItems") is False:
            del part["uniqueItems"]
        if part.get("format") in FREE_FORMATS:
            del part["format"]
        if part.get("format") == "uuid4" and "pattern" not in part:
            part["pattern"] = UUID4
            del part["format"]
        if "discriminator" in part and "oneOf" in part and "anyOf" not in part:
            _tell_apart(schema, part)
        for keyword in ("type", "anyOf", "oneOf", "enum"):
            if part.get(keyword) == []:
                raise GrammarError(f"an empty {keyword} allows no value")
        for keyword in NEVER_ENFORCED:
            if keyword in part:
                raise GrammarError(f"the schema keyword {keyword} cannot be enforced; remove it")
    _refuse_endless(schema, parts)
    if not any(map(_combines, parts)):
        # Whoever lists properties wants those, and a model that may add others often never stops.
        for part in filter(_lists_its_properties, parts):
            part.setdefault("additionalProperties", False)
    return schema


def loosen(given: Schema) -> Schema:
    """A schema without the keywords that no back end enforces. It allows all that the given one does, or nearly."""
    schema = copy.deepcopy(given)
    for part in list(walk(schema)):
        for keyword in NEVER_ENFORCED:
            part.pop(keyword, None)
        if "oneOf" in part:
            part.setdefault("anyOf", part.pop("oneOf"))
    return schema


def without_bounds(given: Schema) -> Schema:
    """Looser still: only shapes, types and listed values."""
    schema = loosen(given)
    for part in list(walk(schema)):
        for keyword in BOUNDS:
            part.pop(keyword, None)
        if part.pop("patternProperties", None):
            part["additionalProperties"] = True
    return schema


def outline(given: Schema) -> Schema:
    """Of an object that cannot be read as a whole: its properties' names and plain types, and which are required."""
    properties = {
        name: {"type": part["type"]} if isinstance(part, dict) and part.get("type") in TYPES else {}
        for name, part in given["properties"].items()
    }
    required = [name for name in properties if name in _as_list(given.get("required"))]
    others = bool(given.get("additionalProperties"))
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": others}


def _tell_apart(root: Schema, union: Schema) -> None:
    """If every branch writes a tag of its own, any of them is exactly one of them."""
    name = union["discriminator"]["propertyName"]
    branches = [_resolve(root, branch["$ref"]) if "$ref" in branch else branch for branch in union["oneOf"]]
    tags = [branch.get("properties", {}).get(name, {}) for branch in branches]
    values = [[tag["const"]] if "const" in tag else tag.get("enum", []) for tag in tags]
    if all(values) and len({repr(value) for own in values for value in own}) == sum(map(len, values)):
        union["anyOf"] = union.pop("oneOf")
        for branch in branches:
            branch["required"] = list(dict.fromkeys([*branch.get("required", ()), name]))


def _combines(part: Schema) -> bool:
    """Whether a value must answer to several schemas at once. Narrowing one of them would change the others."""
    refers = part.keys() & {"$ref", "anyOf"}
    beside = part.keys() & {"properties", "required", "minProperties", "enum", "const"}
    return "oneOf" in part or "allOf" in part or len(refers) > 1 or bool(refers and beside)


def _lists_its_properties(part: Schema) -> bool:
    listed = part.get("properties")
    needs_others = part.keys() & {"minProperties", "enum", "const"}
    return bool(listed) and not needs_others and all(name in part["properties"] for name in part.get("required", ()))


def walk(root: Schema) -> Iterator[Schema]:
    """Every schema within this one, itself included, once each."""
    seen, pending = set(), [root]
    while pending:
        part = pending.pop()
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        for keyword in HOLDS_SCHEMAS:
            pending += _as_list(part.get(keyword))
        for keyword in NAMES_SCHEMAS:
            pending += part[keyword].values() if isinstance(part.get(keyword), dict) else ()
        if "$ref" in part:
            pending.append(_resolve(root, part["$ref"]))


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _resolve(root: Schema, reference: Any) -> Any:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        raise GrammarError(f"$ref {reference!r} is not a pointer into the schema itself, and nothing is ever fetched")
    target: Any = root
    try:
        for step in unquote(reference).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        raise GrammarError(f"$ref {reference!r} points to nothing in the schema") from None
    return target


def _refuse_endless(root: Schema, parts: list[Schema]) -> None:
    """Find the parts that have a finite value, from the leaves up. Any other is a trap without a way out."""
    endless = {id(part): part for part in parts}

    def ends(part: Any) -> bool:
        return id(part) not in endless

    def can_end(part: Schema) -> bool:
        properties = part["properties"] if isinstance(part.get("properties"), dict) else {}
        required = [properties.get(name) for name in _as_list(part.get("required")) if isinstance(name, str)]
        items = [*_as_list(part.get("prefixItems")), *_as_list(part.get("items"))][:1] if part.get("minItems") else []
        inner = {"object": required, "array": items}
        kinds = _as_list(part.get("type")) or (["object"] if required else ["null"])
        return (
            ("$ref" not in part or ends(_resolve(root, part["$ref"])))
            and all(map(ends, _as_list(part.get("allOf"))))
            and all(any(map(ends, _as_list(part.get(keyword)) or [None])) for keyword in ("anyOf", "oneOf"))
            and any(all(map(ends, inner.get(str(kind), ()))) for kind in kinds)
        )

    while endless:
        count = len(endless)
        for key, part in reversed(list(endless.items())):
            if can_end(part):
                del endless[key]
        if len(endless) == count:
            reference = next(part["$ref"] for part in endless.values() if "$ref" in part)
            raise GrammarError(f"the schema recurses without end through $ref {reference!r}; make a step optional")
