"""How the two ends of a connection prove that they know a secret, which itself never travels.

1. The listener sends a random challenge.
2. The caller sends a response: its signature of that challenge, and a challenge for the listener.
3. The listener sends a confirmation: its signature of the caller's challenge.

A router's link, a pull of KV blocks and a rank on a Ray cluster all begin like this. Nothing here does any I/O.
"""

import hmac
import secrets
from typing import Literal

import msgspec

CHALLENGE_BYTES = 16
SIGNATURE_BYTES = 32
RESPONSE_BYTES = SIGNATURE_BYTES + CHALLENGE_BYTES
Purpose = Literal["link", "pull", "rank", "ticket"]


def sign(secret: str, purpose: Purpose, *subject: object) -> bytes:
    """A signature for one purpose is of no use for another."""
    return hmac.digest(secret.encode(), msgspec.msgpack.encode((purpose, subject)), "sha256")


class _Handshake:
    """Each signature covers both challenges, the role of its signer, and a payload that is sent beside it."""

    def __init__(self, secret: str, purpose: Purpose) -> None:
        self.challenge = secrets.token_bytes(CHALLENGE_BYTES)
        self._peer_challenge = b""
        self._secret = secret
        self._purpose = purpose

    def _our_signature(self, role: str, payload: bytes) -> bytes:
        return sign(self._secret, self._purpose, role, self.challenge, self._peer_challenge, payload)

    def _is_peer_signature(self, signature: bytes, role: str, payload: bytes) -> bool:
        expected = sign(self._secret, self._purpose, role, self._peer_challenge, self.challenge, payload)
        return hmac.compare_digest(signature, expected)


class ListenerHandshake(_Handshake):
    def accepts(self, response: bytes, payload: bytes = b"") -> bool:
        self._peer_challenge = response[SIGNATURE_BYTES:]
        return self._is_peer_signature(response[:SIGNATURE_BYTES], "caller", payload)

    def confirmation(self, payload: bytes = b"") -> bytes:
        """Send this only to a caller whose response was accepted."""
        return self._our_signature("listener", payload)


class CallerHandshake(_Handshake):
    def response(self, challenge: bytes, payload: bytes = b"") -> bytes:
        self._peer_challenge = challenge
        return self._our_signature("caller", payload) + self.challenge

    def accepts(self, confirmation: bytes, payload: bytes = b"") -> bool:
        return self._is_peer_signature(confirmation, "listener", payload)
