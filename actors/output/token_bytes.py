"""The bytes that each token stands for."""

import re
from typing import Any

from ...protocol.formats import markers_among

# Byte-level vocabularies spell each byte as a printable character: itself if it is one, else one from 256 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE)}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenDecoder:
    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is a `tokenizers.Tokenizer`."""
        self._backend = tokenizer
        self._added = self._backend.get_added_tokens_decoder()
        special = {token: added.content for token, added in self._added.items() if added.special}
        markers = markers_among(set(special.values()))
        self._special = {token for token, text in special.items() if text not in markers}
        decoder = repr(self._backend.decoder)
        self._byte_level = "ByteLevel" in decoder
        self._byte_fallback = "ByteFallback" in decoder

    @property
    def special_texts(self) -> list[str]:
        return [self._added[token].content for token in sorted(self._special)]

    def token_bytes(self, token: int, skip_special: bool) -> bytes:
        """Returns what the token adds to a text. That may be part of a character."""
        if token in self._added:
            return b"" if skip_special and token in self._special else str(self._added[token].content).encode()
        piece: str | None = self._backend.id_to_token(token)
        if piece is None:  # models pad their vocabularies
            return b""
        if self._byte_level and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        if self._byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        # It is decoded behind another token, because decoders strip the space at the start of a text.
        decoder = self._backend.decoder
        return str(decoder.decode(["a", piece])[1:] if decoder else f" {piece}").encode()
