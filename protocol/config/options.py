"""Checking options from any source against the structs that declare them."""

import difflib
import enum
import os
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct, inspect

from ..errors import ConfigError

Options = TypeVar("Options", bound=Struct)
Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]


def doc(text: str) -> Meta:
    return Meta(description=text)


def dotted(layer: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A layer's options one by one, those of a section as `section.name`."""
    for name, value in layer.items():
        if isinstance(value, Struct | SimpleNamespace):
            value = msgspec.structs.asdict(value) if isinstance(value, Struct) else vars(value)
        if isinstance(value, Mapping) and value and "." not in str(name):  # sections hold no sections
            yield from ((f"{name}.{inner}", _plain(inner_value)) for inner, inner_value in value.items())
        else:
            yield str(name), _plain(value)


def read_boolean(name: str, value: Any) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ConfigError(f"option {name}: must be true or false")
    return str(value).lower() == "true"


def check_options(kind: type[Options], options: Mapping[str, Any], also_read: Iterable[str] = ()) -> Options:
    """`options` go by their dotted names. The names in `also_read` may be suggested too."""
    known = flatten(kind)
    nested = dict[str, Any]()
    for name, value in options.items():
        section, _, inner = name.rpartition(".")
        if name in known:
            (nested.setdefault(section, {}) if section else nested)[inner] = value
        elif name not in kind.__struct_fields__:
            raise ConfigError(
                f"unknown option {name!r}; {_remedy(name, [*known, *kind.__struct_fields__, *also_read])}"
            )
        elif value not in (None, {}):
            raise ConfigError(f"option {name}: must be a section that holds `name: value` pairs")
    try:
        return msgspec.convert(nested, kind, strict=False)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).partition(" - at `$.")
        name = path.rstrip("`").partition("[")[0]
        if name in known and (allowed := _allowed_values(inspect.type_info(known[name].type))):
            problem = f"must be {allowed}"
        raise ConfigError(f"option {name}: {problem}" if name else problem) from None


def flatten(kind: type[Struct], prefix: str = "") -> dict[str, msgspec.structs.FieldInfo]:
    """Every option by its dotted name."""
    options: dict[str, msgspec.structs.FieldInfo] = {}
    for field in msgspec.structs.fields(kind):
        is_section = isinstance(field.type, type) and issubclass(field.type, Struct)
        options |= flatten(field.type, f"{field.name}.") if is_section else {prefix + field.name: field}
    return options


def describe(field: msgspec.structs.FieldInfo) -> tuple[inspect.Type, str]:
    """An option's type, without its None, and what it is for."""
    info = inspect.type_info(field.type)
    assert isinstance(info, inspect.Metadata) and info.extra_json_schema
    kind = info.type.types[0] if isinstance(info.type, inspect.UnionType) else info.type
    return kind, info.extra_json_schema["description"]


def _allowed_values(kind: inspect.Type) -> str | None:
    """Describes an option's values in words, because msgspec's messages name Python's types."""
    match kind:
        case inspect.Metadata():
            return _allowed_values(kind.type)
        case inspect.UnionType():  # of a type and None
            return _allowed_values(kind.types[0])
        case inspect.LiteralType():
            return "one of " + ", ".join(map(str, kind.values))
        case inspect.BoolType():
            return "true or false"
        case inspect.IntType():
            return f"an integer{_bounds(kind)}"
        case inspect.FloatType():
            return f"a number{_bounds(kind)}"
        case inspect.StrType(min_length=None):
            return "text"
        case inspect.StrType():
            return f"text of {kind.min_length} or more characters"
        case inspect.ListType():
            a_list = "a list that is not empty" if kind.min_length else "a list"
            return f"{a_list}, and each item must be {_allowed_values(kind.item_type)}"
    return None


def _bounds(kind: inspect.IntType | inspect.FloatType) -> str:
    bounds = {"above": kind.gt, "at least": kind.ge, "at most": kind.le}
    phrases = [f"{words} {bound:,.0f}" for words, bound in bounds.items() if bound is not None]
    return f" that is {' and '.join(phrases)}" if phrases else ""


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, list):
        return list(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _remedy(name: str, known: list[str]) -> str:
    last = name.rpartition(".")[2]
    misplaced = [option for option in known if option.rpartition(".")[2] == last]
    near = difflib.get_close_matches(name, misplaced, 1, 0) or difflib.get_close_matches(name, known, 1, 0.7)
    return f"did you mean {near[0]}?" if near else "docs/options.md lists them all"
