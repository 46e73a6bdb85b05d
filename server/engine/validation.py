"""Reading a caller's values into structs, with errors that name the field."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, structs

from ...protocol.errors import RequestError, shorten
from .adapters import LoRARequest
from .guided import GuidedDecodingParams
from .tickets import DisaggregatedParams

Checked = TypeVar("Checked", bound=Struct)


def convert(fields: Mapping[str, Any], kind: type[Checked]) -> Checked:
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = shorten(str(error)).partition(" - at ")
        where = "".join(re.findall(r"`\$\.([^`]*)`", path))
        name = re.match(r"\w*", where or "".join(re.findall(r"field `([^`]*)`", problem)))
        raise RequestError(f"{where}: {problem}" if where else problem, name[0] or None if name else None) from None


def take_fields(fields: dict[str, Any], kind: type[Checked]) -> Checked:
    """Removes the fields that `kind` has, and returns them as one."""
    return convert({name: fields.pop(name) for name in kind.__struct_fields__ if name in fields}, kind)


def check_struct(given: Checked) -> Checked:
    """A struct does not check what Python code puts into it."""

    def plain(value: Any) -> Any:
        if isinstance(value, GuidedDecodingParams | DisaggregatedParams | LoRARequest):  # a schema is left as it is
            return structs.asdict(value)
        if isinstance(value, Mapping):
            return {plain(key): plain(inner) for key, inner in value.items()}
        if isinstance(value, list | tuple | set):
            return [plain(inner) for inner in value]
        return value.tolist() if hasattr(value, "tolist") else value  # numpy and torch

    return convert(plain(structs.asdict(given)), type(given))


def refuse_fields(given: Struct, remedies: Mapping[str, str], why: str) -> None:
    """Raises if a field that `remedies` names asks for anything."""
    for name, remedy in remedies.items():
        if (value := getattr(given, name)) is not None and value is not False:
            raise RequestError(f"{name} {why}; {remedy}", name)
