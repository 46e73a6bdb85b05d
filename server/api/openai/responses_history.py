"""A request's whole input, with the stored items that `previous_response_id` and item references stand for."""

import re
from typing import Any

import msgspec
from msgspec import Struct

from ....protocol.errors import RequestError
from ...engine.cancellation import check_cancelled
from ...engine.json_size import check_size, measure
from .. import json_slices
from ..bodies import MAX_MESSAGES
from ..decoding import MAX_BODY_BYTES
from ..response_store import ResponseStore

RESPONSE_PREFIX = "resp_"
ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})_([0-9]{1,9})")  # which names its response, and its place in the output


class HistoryFields(Struct):
    previous_response_id: str | None = None
    store: bool = True


def recall(store: ResponseStore, fields: HistoryFields, given: Any) -> tuple[Any, list[bytes]]:
    """Returns the items, and the JSON of each if they are to be stored. Their types are checked later."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if not isinstance(items, list) or len(items) > MAX_MESSAGES:
        return items, []
    needs_store = bool(fields.previous_response_id) or any(map(_is_reference, items))
    if not (needs_store or fields.store):
        return _with_types(items), []
    encoded = _earlier_items(store, fields.previous_response_id)
    for item in items:
        check_cancelled()
        encoded.append(_stored_item(store, item.get("id")) if _is_reference(item) else msgspec.json.encode(item))
    return _with_types(_decode(encoded) if needs_store else items), encoded


def _is_reference(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    return item.get("type") == "item_reference" or (not item.get("type") and "id" in item and "role" not in item)


def _with_types(items: list[Any]) -> list[Any]:
    """A message need not say that it is one."""
    return [{"type": "message"} | item if isinstance(item, dict) else item for item in items]


def _earlier_items(store: ResponseStore, id: str | None) -> list[bytes]:
    if not id:
        return []
    if not (previous := store.get(id)):
        raise RequestError(store.why_missing(id), "previous_response_id", "previous_response_not_found")
    return previous.inputs + previous.outputs


def _stored_item(store: ResponseStore, id: Any) -> bytes:
    if not isinstance(id, str):
        raise RequestError("an item_reference needs an `id`", "input")
    if found := ITEM_ID.fullmatch(id):
        response = store.get(RESPONSE_PREFIX + found[1])
        if response and int(found[2]) < len(response.outputs):
            return response.outputs[int(found[2])]
    raise RequestError(store.why_missing(id), "input", "item_not_found")


def _decode(encoded: list[bytes]) -> list[Any]:
    """Within the limits of a body that would have held them all."""
    if (size := sum(map(len, encoded))) > MAX_BODY_BYTES:
        raise RequestError(f"with the stored items, input has {size} bytes; the limit is {MAX_BODY_BYTES}", "input")
    data = b"[%s]" % b",".join(encoded)
    check_size(measure(data), "input")
    items: list[Any] = json_slices.decode(memoryview(data))
    return items
