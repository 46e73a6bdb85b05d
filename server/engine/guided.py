"""Every way to ask for guided decoding, brought to one form. The grammar compiler checks that it is sound."""

import json
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from ...protocol.constraints import Grammar
from ...protocol.errors import RequestError
from .json_size import check_size, is_deeper_than, measure

MAX_GRAMMAR_BYTES = 2**20
MAX_NESTING = 100
PARAM = "guided_decoding"


class GuidedDecodingParams(Struct, kw_only=True, forbid_unknown_fields=True):
    """A constraint on the output. Set exactly one of these fields."""

    json: Any = None  # a JSON schema: a dict, its text, or a Pydantic class
    json_object: bool | None = False
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None  # EBNF
    structural_tag: Any = None  # a dict, or its text


StructuredOutputsParams = GuidedDecodingParams  # vLLM's name for it


def read_grammar(params: GuidedDecodingParams) -> Grammar | None:
    given = {name: value for name, value in structs.asdict(params).items() if value is not None}
    if not params.json_object:
        given.pop("json_object", None)
    if len(given) > 1:
        raise RequestError(f"guided decoding takes one constraint, but {' and '.join(given)} are given", PARAM)
    try:
        match given:
            case {"json": schema}:
                grammar = Grammar("json", dump_schema(_load(schema)))
            case {"json_object": _}:
                grammar = Grammar("json", '{"type":"object"}')
            case {"regex": regex}:
                grammar = Grammar("regex", regex)
            case {"choice": choices}:
                grammar = Grammar("choice", dump_schema(choices))
            case {"grammar": ebnf}:
                grammar = Grammar("ebnf", ebnf.removeprefix("\ufeff").replace("\r\n", "\n"))
            case {"structural_tag": tag}:
                grammar = Grammar("structural_tag", dump_schema(_tag_format(_load(tag))))
            case _:
                return None
        size = len(grammar.text.encode())
    except RecursionError:
        raise RequestError(f"{next(iter(given))} is nested more than {MAX_NESTING} deep", PARAM) from None
    except (ValueError, TypeError, KeyError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise RequestError(f"{next(iter(given))} cannot be read: {cause}", PARAM) from None
    if size > MAX_GRAMMAR_BYTES:
        raise RequestError(f"{next(iter(given))} has {size} bytes; the limit is {MAX_GRAMMAR_BYTES}", PARAM)
    return grammar


def _load(given: Any) -> Any:
    if hasattr(given, "model_json_schema"):
        return given.model_json_schema()
    if not isinstance(given, str):
        return given
    check_size(measure(given.encode()), "it", PARAM)
    return json.loads(given.removeprefix("\ufeff"))


def dump_schema(value: Any) -> str:
    """The order of keys stays: it is the order in which properties are written."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    if len(text) <= MAX_GRAMMAR_BYTES and is_deeper_than(MAX_NESTING, value):
        raise RecursionError
    return text


def _tag_format(tag: Any) -> Any:
    """The earlier spelling, with `structures` and `triggers`, is one case of the later `format`."""
    if "format" in tag:
        return tag["format"]
    tags = [
        {"begin": each["begin"], "content": {"type": "json_schema", "json_schema": each["schema"]}, "end": each["end"]}
        for each in tag["structures"]
    ]
    return {"type": "triggered_tags", "triggers": tag["triggers"], "tags": tags}
