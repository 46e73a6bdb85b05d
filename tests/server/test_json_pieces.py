"""JSON that is measured and written a little at a time is the same as if that were done at once."""

import json
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from actors_engine.server import json_size
from actors_engine.server.api import encoding
from actors_engine.server.api.encoding import JsonArray, encode_in_pieces

TEXT = st.text('a"\\[]{},:\0é', max_size=6)
VALUE = st.recursive(
    st.integers(0, 9) | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12
)


def count(value):
    """Containers and separators."""
    if not isinstance(value, list | dict):
        return 0, 0
    inner = [count(own) for own in (value.values() if isinstance(value, dict) else value)]
    separators = max(len(value) - 1, 0) + len(value) * isinstance(value, dict)
    return 1 + sum(own[0] for own in inner), separators + sum(own[1] for own in inner)


@given(VALUE, st.integers(1, 9))
def test_only_what_is_outside_strings_is_counted_wherever_the_text_is_cut(value, size):
    with mock.patch.object(json_size, "BYTES_AT_ONCE", size):
        assert json_size.measure(json.dumps(value).encode()) == count(value)


def with_arrays(value):
    if isinstance(value, dict):
        return {key: with_arrays(inner) for key, inner in value.items()}
    if not isinstance(value, list):
        return value
    array = JsonArray()
    for start in range(0, len(value) + 2, 2):
        array.extend([with_arrays(inner) for inner in value[start : start + 2]])
    return array


@given(VALUE, st.integers(1, 40))
def test_the_pieces_join_to_the_value(value, size):
    with mock.patch.object(encoding, "PIECE_BYTES", size):
        assert json.loads(b"".join(encode_in_pieces(with_arrays(value)))) == value
