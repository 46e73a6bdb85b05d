"""The constants of the sampler's noise, which every implementation shares.

    key   = (slot's noise_key + position * POSITION_STRIDE) mod 2**64
    bits  = scramble(scramble(token ^ low half of key) + high half of key)
    noise = -log(-log(((bits >> 9) + 0.5) / 2**23))

where `scramble` is three xor-shifts by 16, 15 and 15 with a 32-bit multiplication between each two. The uniform
has 23 bits so that it is exact in float32, and lies strictly inside (0, 1).
"""

import hashlib

POSITION_STRIDE = 0x1E3779B97F4A7C15
SCRAMBLE_FIRST = 0x21F0AAAD
SCRAMBLE_SECOND = 0x735A2D97


def noise_key(seed: int, choice: int) -> int:
    """Neighbouring seeds and choices get unrelated keys."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{choice}".encode(), digest_size=8).digest(), "little", signed=True)
