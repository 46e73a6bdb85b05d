"""An image that is in the request itself."""

import binascii
import re

from ...engine.cancellation import check_cancelled
from .sources import AS_DATA, UnreadableImageError

CHARACTERS_AT_ONCE = 2**18  # decoded in one call, during which no other thread runs
DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
SKIPPED = b" \t\r\n="


def decode_data_url(url: str) -> bytes:
    """The media type is not read: clients often give a wrong one, and the file says what it is."""
    header = DATA_URL.match(url)
    if not header:
        raise UnreadableImageError(f"has a data URL without `;base64,`; {AS_DATA}")
    return decode_base64(url, header.end())


def decode_base64(text: str, begin: int = 0) -> bytes:
    """Takes either alphabet, with or without padding and line breaks."""
    pieces = []
    letters = b""
    try:
        for start in range(begin, len(text), CHARACTERS_AT_ONCE):
            check_cancelled()
            letters += text[start : start + CHARACTERS_AT_ONCE].encode("ascii").translate(FROM_URL_SAFE, SKIPPED)
            whole_groups = len(letters) // 4 * 4
            pieces.append(binascii.a2b_base64(letters[:whole_groups], strict_mode=True))
            letters = letters[whole_groups:]
        pieces.append(binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True))
    except ValueError:
        if text.startswith(("b'", "data:"), begin):
            raise UnreadableImageError(f"has {text[begin : begin + 5]!r} where its base64 should begin") from None
        raise UnreadableImageError("is not valid base64; encode the file again") from None
    return b"".join(pieces)
