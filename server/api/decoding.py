"""From a body's bytes to its fields. Only those that are used are decoded, each once its size is known."""

import contextlib
from array import array
from collections.abc import Collection, Iterator, Mapping
from itertools import chain, islice
from typing import Annotated, Any

from msgspec import Meta

from ...protocol.errors import PromptTooLongError, RequestError
from ..engine.json_size import MAX_ELEMENTS, check_elements, check_size, is_deeper_than, measure
from . import json_slices

MAX_BODY_BYTES = 32 * 2**20
MAX_FIELDS = 1024
MAX_FIELD_BYTES = 8 * 2**20
LONG_FIELDS = ("messages", "input", "prompt")  # which may fill the body; the others are encoded again in one call
MAX_NESTING = 128
MAX_BODY_ELEMENTS = 2 * MAX_ELEMENTS
MAX_TOKEN_IDS = 2**21  # in one list
MAX_PROMPTS = 2**16
TOKEN_ID_FIELDS = ("prompt", "prompt_token_ids", "tokens")
BOM = b"\xef\xbb\xbf"
# Accepted and ignored: none of them would change a token.
HINTS = (
    *("user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)

Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]


class IdLists(list["array[int]"]):
    """Prompts of token ids. As arrays, they take a fifth of the memory, and no time to free."""


def read_fields(data: bytes, hints: Collection[str] = ()) -> dict[str, Any]:
    """Returns a body's fields, without nulls and hints."""
    return decode_fields({name: text for name, text in split_body(data).items() if name not in (*HINTS, *hints)})


def decode_fields(members: Mapping[str, memoryview]) -> dict[str, Any]:
    fields = {}
    elements = 0
    for name, text in members.items():
        size = measure(text)
        if name in TOKEN_ID_FIELDS and text[0] == ord("[") and not (size.has_strings or size.has_huge_number):
            with _reading(name):
                fields[name] = _decode_prompts(text, size.containers - 1) if name == "prompt" else _decode_ids(text)
            continue
        if len(text) > MAX_FIELD_BYTES and name not in LONG_FIELDS:
            raise RequestError(f"{name} has {len(text)} bytes; the limit is {MAX_FIELD_BYTES}", name)
        elements += size.elements
        check_size(size, name)
        check_elements(elements, "the body", name, MAX_BODY_ELEMENTS)
        with _reading(name):
            value = json_slices.decode(text)
            if is_deeper_than(MAX_NESTING, value):
                raise RecursionError
        if value is not None:
            fields[name] = value
    return fields


def split_body(data: bytes) -> dict[str, memoryview]:
    text = json_slices.trim(memoryview(data)[len(BOM) if data.startswith(BOM) else 0 :])
    try:
        members = list(islice(json_slices.members(text), MAX_FIELDS + 1))
    except (ValueError, RecursionError) as error:
        cause = f"it is nested more than {MAX_NESTING} deep" if isinstance(error, RecursionError) else error
        raise RequestError(f"the body is not a JSON object: {cause}") from None
    if len(members) > MAX_FIELDS:
        raise RequestError(f"the body has more than {MAX_FIELDS} fields")
    return dict(members)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        error.param = name
        raise
    except RecursionError:
        raise RequestError(f"{name} is nested more than {MAX_NESTING} deep", name) from None
    except ValueError as error:
        raise RequestError(f"{name}: {error}", name) from None


def _decode_ids(text: memoryview) -> list[int]:
    return list(chain.from_iterable(_slices_of_ids(text)))


def _decode_prompts(text: memoryview, inner_lists: int) -> IdLists:
    if not inner_lists:
        return IdLists([_decode_array(text)])
    if inner_lists > MAX_PROMPTS:
        raise RequestError(f"there are {inner_lists} lists; the limit is {MAX_PROMPTS}")
    lists = IdLists()
    for part in json_slices.items(text, list[list[Int64]]):
        lists += [_decode_array(part)] if isinstance(part, memoryview) else [array("q", ids) for ids in part]
    return lists


def _decode_array(text: memoryview) -> "array[int]":
    return array("q", chain.from_iterable(_slices_of_ids(text)))


def _slices_of_ids(text: memoryview) -> Iterator[list[int]]:
    count = measure(text).separators + 1
    if count > MAX_TOKEN_IDS:
        raise PromptTooLongError(f"a list has {count} tokens; the limit is {MAX_TOKEN_IDS}", count, MAX_TOKEN_IDS)
    for part in json_slices.items(text, list[Int64]):
        if isinstance(part, memoryview):
            raise ValueError("it holds something else than token ids")
        yield part
