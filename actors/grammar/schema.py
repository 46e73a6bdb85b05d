"""Reading a JSON schema before a back end does: refuse what neither would enforce, or what could never end."""

from collections.abc import Callable
from typing import Any

from .backend import GrammarError
from .dialects import defined_name, translate
from .keywords import (
    NEVER_ENFORCED,
    OF_A_NUMBER,
    OF_A_STRING,
    TYPE_OF_KEYWORD,
    TYPES,
    UNREADABLE,
    Schema,
    as_list,
    resolve,
    standalone,
    walk,
)
from .redundancy import UNEVALUATED, RedundantKeywords

Weaken = Callable[[Schema], Schema]  # takes a translated schema, and may change it

BOUNDS = (*OF_A_NUMBER, *OF_A_STRING, "minItems", "maxItems", "minProperties", "maxProperties")
APPLY_IN_PLACE = {"$ref", "allOf", "anyOf", "oneOf", "if", "contains", "dependencies", "dependentSchemas"}
UUID4 = "^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"


def read_schema(given: Any, weaken: Weaken | None = None) -> Schema:
    """The schema as a back end gets it. It allows nothing that the given one forbids, unless it is weakened."""
    schema = weaken(translate(given)) if weaken else translate(given)
    everything = _with_unused_definitions(schema)
    for part in everything:
        _respell(schema, part)
    if not any(map(_combines, everything)):
        # Whoever lists properties wants those, and a model that may add others often never stops.
        for part in filter(_lists_its_properties, everything):
            part.setdefault("additionalProperties", False)
    redundant = RedundantKeywords(schema)
    for part in walk(schema):
        _drop_redundant_keywords(part, redundant)
        _refuse_unenforced(part)
    _refuse_endless(schema, list(walk(schema)))
    return standalone(schema, schema)


def loosen(schema: Schema) -> Schema:
    """Without the keywords that no back end enforces. It allows all that the given schema does, or nearly."""
    for part in _with_unused_definitions(schema):
        for keyword in (*NEVER_ENFORCED, UNREADABLE):
            part.pop(keyword, None)
        if "oneOf" in part:
            part.setdefault("anyOf", part.pop("oneOf"))
    return schema


def without_bounds(schema: Schema) -> Schema:
    """Looser still: only shapes, types and listed values."""
    for part in _with_unused_definitions(loosen(schema)):
        for keyword in BOUNDS:
            part.pop(keyword, None)
        if part.pop("patternProperties", None):
            part["additionalProperties"] = True
    return schema


def outline(schema: Schema) -> Schema:
    """Of an object that cannot be read as a whole: its properties' names and plain types, and which are required."""
    properties = {
        name: {"type": part["type"]} if isinstance(part, dict) and str(part.get("type")) in TYPES else {}
        for name, part in schema["properties"].items()
    }
    required = [name for name in properties if name in as_list(schema.get("required"))]
    others = bool(schema.get("additionalProperties"))
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": others}


def _with_unused_definitions(schema: Schema) -> list[Schema]:
    return list(walk(schema, schema, *schema.get("$defs", {}).values()))


def _respell(root: Schema, part: Schema) -> None:
    """Say the same with keywords that the back ends enforce."""
    if part.get("format") == "uuid4" and "pattern" not in part:
        part["pattern"] = UUID4
        del part["format"]
    if "discriminator" in part and "oneOf" in part and "anyOf" not in part:
        _tell_apart(root, part)
    part.pop("discriminator", None)
    for unevaluated, plain in UNEVALUATED.items():
        if unevaluated in part and not part.keys() & APPLY_IN_PLACE:
            part.setdefault(plain, part.pop(unevaluated))


def _drop_redundant_keywords(part: Schema, redundant: RedundantKeywords) -> None:
    types = redundant.types(part)
    of_other_types = [keyword for keyword in part if TYPE_OF_KEYWORD.get(keyword) not in (None, *types)]
    redundant.drop(part, [*of_other_types, *NEVER_ENFORCED, "format", "maxProperties"])
    if isinstance(part.get("anyOf"), list):  # Zod 3 writes "undefined" as a branch that nothing passes
        part["anyOf"] = [branch for branch in part["anyOf"] if redundant.types(branch)] or part["anyOf"]


def _refuse_unenforced(part: Schema) -> None:
    if UNREADABLE in part:
        raise GrammarError(part[UNREADABLE])
    for keyword in ("type", "anyOf", "oneOf", "enum"):
        if part.get(keyword) == []:
            raise GrammarError(f"an empty {keyword} allows no value")
    for keyword in NEVER_ENFORCED:
        if keyword in part:
            raise GrammarError(f"the schema keyword {keyword} cannot be enforced; remove it")


def _tell_apart(root: Schema, union: Schema) -> None:
    """If every branch writes a tag of its own, any of them is exactly one of them."""
    discriminator = union["discriminator"]
    name = discriminator.get("propertyName") if isinstance(discriminator, dict) else discriminator
    branches = [resolve(root, branch["$ref"]) if "$ref" in branch else branch for branch in union["oneOf"]]
    tags = [branch.get("properties", {}).get(name, {}) for branch in branches]
    values = [[tag["const"]] if "const" in tag else tag.get("enum", []) for tag in tags]
    distinct = {repr(value) for of_branch in values for value in of_branch}
    if all(values) and len(distinct) == sum(map(len, values)):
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


def _refuse_endless(root: Schema, parts: list[Schema]) -> None:
    """Find the parts that have a finite value, from the leaves up. Any other is a trap without a way out."""
    endless = {id(part): part for part in parts}

    def ends(part: Any) -> bool:
        return id(part) not in endless

    def can_end(part: Schema) -> bool:
        properties = part["properties"] if isinstance(part.get("properties"), dict) else {}
        required = [properties.get(name) for name in as_list(part.get("required")) if isinstance(name, str)]
        items = [*as_list(part.get("prefixItems")), *as_list(part.get("items"))][:1] if part.get("minItems") else []
        inner = {"object": required, "array": items}
        kinds = as_list(part.get("type")) or (["object"] if required else ["null"])
        return (
            ("$ref" not in part or ends(resolve(root, part["$ref"])))
            and all(map(ends, as_list(part.get("allOf"))))
            and all(any(map(ends, as_list(part.get(keyword)) or [None])) for keyword in ("anyOf", "oneOf"))
            and any(all(map(ends, inner.get(str(kind), ()))) for kind in kinds)
        )

    while endless:
        count = len(endless)
        for key, part in reversed(list(endless.items())):
            if can_end(part):
                del endless[key]
        if len(endless) == count:
            reference = next(part["$ref"] for part in endless.values() if "$ref" in part)
            name = defined_name(reference)
            raise GrammarError(f"the schema recurses without end through the $ref to {name}; make a step optional")
