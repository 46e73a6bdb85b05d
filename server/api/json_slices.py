"""Decoding JSON a slice at a time. msgspec keeps the GIL for a whole call, and so would hold up the event loop.

Here we only find where a large list, object or string can be cut. msgspec decodes each slice, and finds its faults.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from ..engine.cancellation import check_cancelled
from ..engine.text_size import MAX_TEXT_BYTES

SLICE_BYTES = 2**17
LONGEST_CHARACTER = 12  # in bytes: a surrogate pair, escaped
KEY = re.compile(rb'\s*("(?:[^"\\]|\\.){0,1024}")\s*:', re.DOTALL)
IMAGE_KEYS = ("url", "image_url", "data")  # under which the APIs have an image in base64
SPACE = b" \t\r\n"
DEPTH_CHANGE = np.zeros(256, np.int8)
DEPTH_CHANGE[list(b"[{")] = 1
DEPTH_CHANGE[list(b"]}")] = -1


def decode(data: memoryview, may_be_image: bool = False) -> Any:
    """Raises ValueError or RecursionError, as msgspec does."""
    data = trim(data)
    if len(data) <= SLICE_BYTES:
        return msgspec.json.decode(data)
    if data[0] == ord("{"):
        return {key: decode(value, key in IMAGE_KEYS) for key, value in members(data)}
    if data[0] == ord("["):
        values: list[Any] = []
        for part in items(data):
            values += [decode(part)] if isinstance(part, memoryview) else part
        return values
    return _decode_string(data, may_be_image)


def members(data: memoryview) -> Iterator[tuple[str, memoryview]]:
    """An object's keys, each with its value, which is not decoded."""
    for run in _runs(data, b"{}"):
        if len(run) <= SLICE_BYTES:
            small = msgspec.json.decode(b"{%s}" % run, type=dict[str, Raw])
            yield from ((key, memoryview(value)) for key, value in small.items())
        elif (key := KEY.match(run[:SLICE_BYTES])) and key.end() < len(run):
            yield msgspec.json.decode(key[1]), trim(run[key.end() :])
        else:
            raise ValueError("a key is malformed, or too long")


def items(data: memoryview, kind: Any = list) -> Iterator[Any]:
    """A list's values: small neighbours decoded together as a `kind`, and a large one as its memoryview."""
    for run in _runs(data, b"[]"):
        yield msgspec.json.decode(b"[%s]" % run, type=kind, strict=False) if len(run) <= SLICE_BYTES else run


def trim(data: memoryview) -> memoryview:
    while data and data[0] in SPACE:
        head = bytes(data[:SLICE_BYTES])
        data = data[len(head) - len(head.lstrip(SPACE)) :]
    while data and data[-1] in SPACE:
        tail = bytes(data[-SLICE_BYTES:])
        data = data[: len(data) - len(tail) + len(tail.rstrip(SPACE))]
    return data


def _runs(data: memoryview, brackets: bytes) -> Iterator[memoryview]:
    """What is between the brackets, cut at commas. A run that is longer than a slice has only one value."""
    if len(data) < 2 or bytes([data[0], data[-1]]) != brackets:
        raise ValueError(f"it does not begin with {chr(brackets[0])} and end with {chr(brackets[1])}")
    inside = data[1:-1]
    start = 0
    for end in [len(inside)] if len(inside) <= SLICE_BYTES else _cuts(inside):
        run = trim(inside[start:end])
        if not run and end - start < len(inside):
            raise ValueError("a value is missing beside a comma")
        yield run
        start = end + 1


def _cuts(data: memoryview) -> Iterator[int]:
    """The first and the last comma of each slice that is in no string, list or object; and then the end."""
    depth = 0
    in_string = False
    escape = b""  # a backslash at the end of the slice before
    for start in range(0, len(data), SLICE_BYTES):
        check_cancelled()
        text = escape + data[start : start + SLICE_BYTES]
        if in_string and b'"' not in text and b"\\" not in text:  # as in an image
            continue
        text = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        codes = np.frombuffer(text, np.uint8)[len(escape) :]
        escape = b"\\" if text.endswith(b"\\") else b""
        quoted = np.logical_xor.accumulate(codes == ord('"')) ^ in_string
        depths = depth + np.cumsum(DEPTH_CHANGE[codes] * ~quoted, dtype=np.int32)
        commas = np.flatnonzero((codes == ord(",")) & (depths == 0) & ~quoted)
        yield from sorted({start + int(comma) for comma in (*commas[:1], *commas[-1:])})
        depth = int(depths[-1])
        in_string = bool(quoted[-1])
    if depth or in_string:
        raise ValueError("a string or a bracket is never closed")
    yield len(data)


def _decode_string(data: memoryview, may_be_image: bool) -> str:
    """One that is too long for a text is cut, but stays too long, and is refused later. An image is kept whole."""
    if not data[0] == data[-1] == ord('"'):
        raise ValueError("a value is malformed, or too long")
    rest = data[1:-1]
    texts = []
    size = 0
    while rest and (may_be_image or size <= MAX_TEXT_BYTES):
        check_cancelled()
        text, rest = _first_slice_of_a_string(rest)
        texts.append(text)
        size += len(text)
        may_be_image &= text.isascii()
    return "".join(texts)


def _first_slice_of_a_string(data: memoryview) -> tuple[str, memoryview]:
    """A slice that ends within a character or an escape cannot be decoded, so shorter ones are tried."""
    end = min(SLICE_BYTES, len(data))
    shortest = max(end - LONGEST_CHARACTER, 1)
    while True:
        try:
            return msgspec.json.decode(b'"%s"' % data[:end]), data[end:]
        except ValueError:
            if end == shortest:
                raise
            end -= 1
