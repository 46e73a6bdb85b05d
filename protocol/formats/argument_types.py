"""Which JSON types a tool's schema allows for an argument. That decides whether a bare `7` is a number or a string.

The schema is as the client sent it, and may be malformed in any way. What cannot be read allows every type.
"""

from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

Types = frozenset[str]

ALL_TYPES = frozenset(("null", "boolean", "integer", "number", "string", "array", "object"))
MAX_DEPTH = 50  # references and unions, one inside another

_NAMES = {type(None): "null", bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}


class ArgumentType(NamedTuple):
    types: Types
    listed_strings: frozenset[str]  # by `enum` or `const`


def type_of(value: Any) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    return _NAMES[type(value)]


def argument_type(root: Any, name: str) -> ArgumentType:
    listed_strings: set[str] = set()

    def of_value(schema: dict[str, Any]) -> Types:
        types = _named_types(schema.get("type"))
        listed = [schema["const"]] if "const" in schema else schema.get("enum")
        if not isinstance(listed, list):
            return types
        listed_strings.update(value for value in listed if isinstance(value, str))
        return types.intersection(map(type_of, listed))

    values = _TypeFinder(root, of_value)

    def of_property(schema: dict[str, Any]) -> Types:
        properties = schema.get("properties")
        if isinstance(properties, dict) and name in properties:
            return values.types(properties[name])
        if "patternProperties" in schema:
            return ALL_TYPES
        return values.types(schema.get("additionalProperties"))

    def of_property_in_branch(schema: dict[str, Any]) -> Types:
        """A branch that does not list the name must not outvote one that does."""
        properties = schema.get("properties")
        return frozenset() if isinstance(properties, dict) and name not in properties else of_property(schema)

    types = _TypeFinder(root, of_property_in_branch).types(root) or _TypeFinder(root, of_property).types(root)
    return ArgumentType(types or ALL_TYPES, frozenset(listed_strings))


class _TypeFinder:
    """Follows references and unions, and combines what `own_types` says of each schema that it comes to."""

    def __init__(self, root: Any, own_types: Callable[[dict[str, Any]], Types]) -> None:
        self._root = root
        self._own_types = own_types
        self._found: dict[int, Types] = {}

    def types(self, schema: Any, depth: int = 0) -> Types:
        if schema is False:
            return frozenset()
        if not isinstance(schema, dict) or depth > MAX_DEPTH:
            return ALL_TYPES
        if id(schema) not in self._found:
            self._found[id(schema)] = ALL_TYPES  # first, as it may refer to itself
            types = self._own_types(schema)
            for part in [self._target(schema.get("$ref")), *_branches(schema, "allOf")]:
                types &= self.types(part, depth + 1)
            for keyword in ("anyOf", "oneOf"):
                if branches := _branches(schema, keyword):
                    types &= frozenset().union(*[self.types(branch, depth + 1) for branch in branches])
            self._found[id(schema)] = types
        return self._found[id(schema)]

    def _target(self, reference: Any) -> Any:
        if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
            return None
        target = self._root
        for step in unquote(reference).split("/")[1:]:
            if isinstance(target, list):
                target = {str(index): item for index, item in enumerate(target)}
            target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        return target


def _branches(schema: dict[str, Any], keyword: str) -> list[Any]:
    branches = schema.get(keyword)
    return branches if isinstance(branches, list) else []


def _named_types(given: Any) -> Types:
    names = frozenset(map(str, given if isinstance(given, list) else [given]))
    if not names or not names <= ALL_TYPES:
        return ALL_TYPES
    return names | {"integer"} if "number" in names else names
