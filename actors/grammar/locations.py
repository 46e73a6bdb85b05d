"""What any branch of a schema says about one location in a JSON value.

The branches of a union are written apart, but they read the same text. A name that one of them lists must not repeat
as an unlisted name of another.
"""

from collections import defaultdict
from typing import Any

from .budget import COST_OF_A_PART, Budget
from .keywords import Schema, as_list, resolve, schemas_inside, walk

SHAPING = ("properties", "required", "additionalProperties", "items", "prefixItems")


class Location:
    def __init__(self, parts: list[Schema], has_an_order: bool) -> None:
        self.parts = parts  # from every branch
        self.has_an_order = has_an_order  # here or further in
        self.names = listed_names(parts)
        self.leading_items = max((len(part.get("prefixItems", ())) for part in parts), default=0)


class Locations:
    """Locations that the same schemas describe are one object, so a recursive schema has finitely many."""

    def __init__(self, root: Schema, budget: Budget) -> None:
        self._root = root
        self._budget = budget
        self._with_an_order = _ids_with_an_order(root)
        self._by_parts: dict[frozenset[int], Location] = {}
        self._by_step: dict[tuple[Location, str | int | None], Location] = {}
        self.top = self._described_by([root])

    def inside(self, location: Location, step: str | int | None) -> Location:
        """The step is as for `schema_inside`."""
        if (location, step) not in self._by_step:
            self._budget.spend(len(location.parts))
            self._by_step[location, step] = self._described_by([schema_inside(part, step) for part in location.parts])
        return self._by_step[location, step]

    def _described_by(self, schemas: list[Any]) -> Location:
        found: dict[int, Schema] = {}
        pending = list(schemas)
        for part in pending:  # which grows on the way
            if isinstance(part, dict) and id(part) not in found:
                found[id(part)] = part
                pending += [*part.get("allOf", ()), *part.get("anyOf", ()), *part.get("oneOf", ())]
                if "$ref" in part:
                    pending.append(resolve(self._root, part["$ref"]))
        self._budget.spend(COST_OF_A_PART * len(found))
        parts = [part for part in found.values() if part.keys() & SHAPING]
        ids = frozenset(map(id, parts))
        if ids not in self._by_parts:
            self._by_parts[ids] = Location(parts, has_an_order=not ids.isdisjoint(self._with_an_order))
            self._budget.spend(len(self._by_parts[ids].names))
        return self._by_parts[ids]


def schema_inside(part: Schema, step: str | int | None) -> Any:
    """For the item at this index, for the property of this name, or with None for any property that is not listed."""
    if isinstance(step, int):
        leading = as_list(part.get("prefixItems"))
        return leading[step] if step < len(leading) else part.get("items", True)
    return part.get("properties", {}).get(step, part.get("additionalProperties", True))


def required_names(parts: list[Schema]) -> list[str]:
    return list(dict.fromkeys(name for part in parts for name in part.get("required", ())))


def listed_names(parts: list[Schema]) -> list[str]:
    """The required ones come first."""
    described = [name for part in parts for name in part.get("properties", {})]
    return list(dict.fromkeys([*required_names(parts), *described]))


def has_an_order(schema: Schema) -> bool:
    """Whether `%json` would hold any property of it to a fixed position."""
    return any(map(_orders_properties, walk(schema)))


def _ids_with_an_order(root: Schema) -> set[int]:
    """Of all the schemas for which `has_an_order` holds, in one pass."""
    parts = list(walk(root))
    holders = defaultdict(list)
    for part in parts:
        for inner in schemas_inside(root, part):
            holders[id(inner)].append(id(part))
    found = set()
    pending = [id(part) for part in parts if _orders_properties(part)]
    while pending:
        key = pending.pop()
        if key not in found:
            found.add(key)
            pending += holders[key]
    return found


def _orders_properties(part: Schema) -> bool:
    return bool(part.get("properties") or part.get("required"))
