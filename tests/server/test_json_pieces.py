"""JSON that is measured, read and written a little at a time is the same as if that were done at once."""

import json
from unittest import mock

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actors_engine.server.api import encoding, json_slices
from actors_engine.server.api.encoding import JsonArray, JsonString, encode_in_pieces
from actors_engine.server.engine import json_size

TEXT = st.text('a"\\[]{},:\0é😀', max_size=6)
VALUE = st.recursive(
    st.integers(0, 9) | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12
)


def count(value):
    """Containers and separators."""
    if not isinstance(value, list | dict):
        return 0, 0
    inner = [count(item) for item in (value.values() if isinstance(value, dict) else value)]
    separators = max(len(value) - 1, 0) + len(value) * isinstance(value, dict)
    return 1 + sum(item[0] for item in inner), separators + sum(item[1] for item in inner)


@given(VALUE, st.integers(1, 9))
def test_only_what_is_outside_strings_is_counted_wherever_the_text_is_cut(value, size):
    with mock.patch.object(json_size, "BYTES_AT_ONCE", size):
        assert json_size.measure(json.dumps(value).encode())[:2] == count(value)


def decoded_in_slices(data):
    with mock.patch.object(json_slices, "SLICE_BYTES", 80):
        return json_slices.decode(memoryview(data))


LARGE_VALUE = st.recursive(
    VALUE | TEXT.map(lambda text: text * 30), lambda inner: st.lists(inner, min_size=2), max_leaves=6
)


@given(st.dictionaries(TEXT, LARGE_VALUE), st.booleans(), st.sampled_from([None, 1]))
@pytest.mark.slow
def test_what_is_decoded_in_slices_is_the_value(value, is_ascii, indent):
    assert decoded_in_slices(json.dumps(value, ensure_ascii=is_ascii, indent=indent).encode()) == value


@settings(max_examples=300)
@given(st.integers(0, 299), st.sampled_from([b"", *(bytes([sign]) for sign in b'[]{},:"\\x\xff')]))
def test_and_what_msgspec_refuses_is_refused(position, replacement):
    data = bytearray(json.dumps({"a": [[1, 22]] * 12, "b": {"c": 'é" ' * 12}, "d": [{"e": None}] * 6}).encode())
    data[position : position + 1] = replacement
    try:
        expected = msgspec.json.decode(data)
    except ValueError:
        with pytest.raises(ValueError):
            decoded_in_slices(data)
    else:
        assert decoded_in_slices(data) == expected


def encoded_ahead(value):
    if isinstance(value, str):
        return JsonString(value)
    if isinstance(value, dict):
        return {key: encoded_ahead(inner) for key, inner in value.items()}
    if not isinstance(value, list):
        return value
    array = JsonArray()
    for start in range(0, len(value) + 2, 2):
        array.extend([encoded_ahead(inner) for inner in value[start : start + 2]])
    return array


@given(VALUE, st.integers(1, 40))
def test_the_pieces_join_to_the_value(value, size):
    with mock.patch.object(encoding, "PIECE_BYTES", size):
        assert json.loads(b"".join(encode_in_pieces(encoded_ahead(value)))) == value
