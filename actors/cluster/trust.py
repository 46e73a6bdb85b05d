"""Proofs that one knows the cluster's secret, which itself never travels."""

import hmac

import msgspec

NONCE_BYTES = 16
PROOF_BYTES = 32


def prove(secret: str, purpose: str, *subject: object) -> bytes:
    """A proof for one purpose is of no use for another."""
    return hmac.digest(secret.encode(), msgspec.msgpack.encode((purpose, subject)), "sha256")
