"""JSON that is written a little at a time, so that no single call holds the event loop for a large reply."""

from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec
from msgspec import Raw

PIECE_BYTES = 2**18
GAP = b"\0"  # never in JSON, where even a string has it escaped

Pieces = list[bytes | bytearray]


class Encoded:
    """Stands for a value in what is given to `encode_in_pieces`."""

    DELIMITERS: ClassVar[bytes]
    pieces: Pieces  # of what is between the two


class JsonValue(Encoded):
    """For a large value that is written more than once."""

    DELIMITERS = b""

    def __init__(self, value: Any) -> None:
        data = msgspec.json.encode(value)
        self.pieces = [data[start : start + PIECE_BYTES] for start in range(0, len(data), PIECE_BYTES)]


class JsonString(Encoded):
    DELIMITERS = b'""'

    def __init__(self, text: str) -> None:
        starts = range(0, len(text), PIECE_BYTES)
        self.pieces = [msgspec.json.encode(text[start : start + PIECE_BYTES])[1:-1] for start in starts]


class JsonArray(Encoded):
    DELIMITERS = b"[]"

    def __init__(self) -> None:
        self.pieces = []
        self.nbytes = 0

    def extend(self, values: list[Any]) -> None:
        if not values:
            return
        pieces = encode_in_pieces(values)
        pieces[0] = (b"," if self.pieces else b"") + pieces[0][1:]  # without the list's own brackets
        pieces[-1] = pieces[-1][:-1]
        for piece in pieces:
            self.nbytes += len(piece)
            if self.pieces and len(self.pieces[-1]) + len(piece) <= PIECE_BYTES:
                self.pieces[-1] += piece
            else:
                self.pieces.append(piece if len(piece) > PIECE_BYTES // 2 else bytearray(piece))


def encode_in_pieces(value: Any) -> Pieces:
    """Returns pieces that, joined, are the value's JSON. What is already encoded within it is not copied."""
    gaps: list[Encoded] = []

    def leave_a_gap(encoded: Encoded) -> Raw:
        gaps.append(encoded)
        return Raw(encoded.DELIMITERS[:1] + GAP + encoded.DELIMITERS[1:])

    data = msgspec.json.encode(value, enc_hook=leave_a_gap)
    if not gaps:
        return [data]
    first, *after_each = data.split(GAP)
    pieces: Pieces = [first]
    for encoded, after in zip(gaps, after_each, strict=True):
        pieces += [*encoded.pieces, after]
    return pieces


def writes(pieces: Pieces) -> Iterator[bytes]:
    """Gathers the pieces into as few writes as possible, but none that is much larger than a piece."""
    gathered: Pieces = []
    size = 0
    for piece in pieces:
        gathered.append(piece)
        size += len(piece)
        if size >= PIECE_BYTES:
            yield b"".join(gathered)
            gathered = []
            size = 0
    if gathered:
        yield b"".join(gathered)
