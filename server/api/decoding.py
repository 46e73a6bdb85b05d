"""From a body's bytes to its fields. Only those that are used are decoded, each once its size is known."""

from array import array
from collections.abc import Collection, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from ...protocol.errors import PromptTooLongError, RequestError
from ..abandoning import stop_if_abandoned
from ..guided import is_deeper_than
from ..json_size import MAX_ELEMENTS, check_elements, measure

MAX_BODY_BYTES = 32 * 2**20
MAX_FIELDS = 1024
MAX_NESTING = 128
MAX_BODY_ELEMENTS = 2 * MAX_ELEMENTS
MAX_TOKEN_IDS = 2**21  # in one list
MAX_PROMPTS = 2**16
TOKEN_ID_FIELDS = ("prompt", "prompt_token_ids", "tokens")
BOM = b"\xef\xbb\xbf"
# Accepted and ignored: none of them would change a token.
HINTS = (
    *("model", "user", "metadata", "client_metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
)


class IdLists(list["array[int]"]):
    """Several prompts of token ids. As arrays, they take a fifth of the memory."""


class _FieldName:
    """A type that msgspec must ask us for, so that we can count fields as they are met."""

    def __init__(self, text: str) -> None:
        self.text = text


def read_fields(data: bytes, hints: Collection[str] = (), harmless: Mapping[str, Any] = {}) -> dict[str, Any]:
    """Without nulls, without hints, and without features that we lack if they have the value that asks for nothing."""
    fields = {}
    elements = 0
    for name, raw in _split(data).items():
        if name in HINTS or name in hints:
            continue
        size = measure(memoryview(raw))
        if name in TOKEN_ID_FIELDS and _is_a_list_without_text(raw):
            fields[name] = _decode_token_ids(name, bytes(raw), size.containers - 1)
            continue
        elements += size.elements
        check_elements(size.elements, name)
        check_elements(elements, "the body", name, MAX_BODY_ELEMENTS)
        value = _decode(name, raw)
        if is_deeper_than(MAX_NESTING, value):
            raise RequestError(f"{name} is nested more than {MAX_NESTING} deep", name)
        if name in harmless and value not in (None, harmless[name]):
            raise RequestError(f"{name} is not supported; leave it out", name)
        if name not in harmless and value is not None:
            fields[name] = value
    return fields


def _split(data: bytes) -> dict[str, Raw]:
    count = 0

    def meet(_: type, text: str) -> _FieldName:
        nonlocal count
        count += 1
        if count > MAX_FIELDS:
            raise ValueError(f"it has more than {MAX_FIELDS} fields")
        return _FieldName(text)

    try:
        fields = msgspec.json.decode(data.removeprefix(BOM), type=dict[_FieldName, Raw], dec_hook=meet)
    except (ValueError, RecursionError) as error:
        cause = f"it is nested more than {MAX_NESTING} deep" if isinstance(error, RecursionError) else error
        raise RequestError(f"the body is not a JSON object that can be read: {cause}") from None
    return {name.text: raw for name, raw in fields.items()}


def _decode(name: str, data: bytes | Raw, kind: Any = Any) -> Any:
    try:
        return msgspec.json.decode(data, type=kind, strict=False)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{name}: {error}", name) from None


def _is_a_list_without_text(raw: Raw) -> bool:
    return memoryview(raw)[0] == ord("[") and b'"' not in bytes(raw)


def _decode_token_ids(name: str, data: bytes, inner_lists: int) -> list[int] | IdLists:
    if not inner_lists:
        return _decode_one_list(name, data)
    if inner_lists > MAX_PROMPTS:
        raise RequestError(f"{name} holds {inner_lists} lists; the limit is {MAX_PROMPTS}", name)
    *unclosed_lists, rest = data[1:-1].split(b"]")
    lists = IdLists()
    for unclosed in unclosed_lists:
        stop_if_abandoned()
        unclosed = unclosed.lstrip(b", \t\r\n")
        if rest.strip() or not unclosed.startswith(b"["):
            raise RequestError(f"{name} mixes token ids with lists; give one list of ids, or a list of lists", name)
        try:
            lists.append(array("q", _decode_one_list(name, unclosed + b"]")))
        except OverflowError:
            raise RequestError(f"{name} holds a number that is too large for a token id", name) from None
    return lists


def _decode_one_list(name: str, data: bytes) -> list[int]:
    if (count := data.count(b",") + 1) > MAX_TOKEN_IDS:
        error = PromptTooLongError(f"{name} has {count} tokens; the limit is {MAX_TOKEN_IDS}", count, MAX_TOKEN_IDS)
        error.param = name
        raise error
    ids: list[int] = _decode(name, data, list[int])
    return ids
