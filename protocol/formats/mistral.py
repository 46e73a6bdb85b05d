"""The format of Mistral's models before version 11 of their tokenizer.

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}}]
"""

import hashlib
import re

from .delimited import DelimitedFormat

SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")


def short_call_id(given: str) -> str:
    """Mistral's templates refuse any id that is not nine letters and digits."""
    return given if SHORT_ID.fullmatch(given) else hashlib.sha256(given.encode()).hexdigest()[:9]


class MistralFormat(DelimitedFormat):
    name = "mistral"
    call_markers = ("[TOOL_CALLS]",)

    trigger = "[TOOL_CALLS]"
    openings = ("[TOOL_CALLS][", "[TOOL_CALLS] [")
    header = '{"name": "NAME", "arguments":'
    gap = " "
    separator = "},"
    next_opening = " "
    closing = "}]"

    def matches(self, template: str) -> bool:
        return "[TOOL_CALLS]" in template

    def call_id(self, given: str) -> str:
        return short_call_id(given)


FORMAT = MistralFormat()
