"""JSON that is written a little at a time, so that no single call holds the event loop for a large reply."""

from typing import Any

import msgspec
from msgspec import Raw

PIECE_BYTES = 2**18
GAP = b"\0"  # never in JSON, where even a string has it escaped

Pieces = list[bytes | bytearray]


class JsonArray:
    """Stands for a list in what is given to `encode_in_pieces`. It keeps its values encoded."""

    def __init__(self) -> None:
        self.pieces: Pieces = []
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
    """Joined, they are the value's JSON. Those of a `JsonArray` within it are not copied."""
    arrays: list[JsonArray] = []

    def leave_a_gap(array: JsonArray) -> Raw:
        arrays.append(array)
        return Raw(b"[" + GAP + b"]")

    data = msgspec.json.encode(value, enc_hook=leave_a_gap)
    if not arrays:
        return [data]
    first, *after_each = data.split(GAP)
    pieces: Pieces = [first]
    for array, after in zip(arrays, after_each, strict=True):
        pieces += [*array.pieces, after]
    return pieces
