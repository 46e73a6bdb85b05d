"""The format of Mistral's models from version 11 of their tokenizer on.

[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}
"""

from .delimited import DelimitedFormat
from .mistral import short_call_id


class MistralV11Format(DelimitedFormat):
    name = "mistral_v11"
    stands_in_for: tuple[str, ...] = ("mistral",)
    call_markers = ("[TOOL_CALLS]", "[ARGS]")

    trigger = "[TOOL_CALLS]"
    openings = ("[TOOL_CALLS]",)
    header = "NAME[ARGS]"
    separator = "[TOOL_CALLS]"
    closing = ""

    def matches(self, template: str) -> bool:
        return "[TOOL_CALLS]" in template and "[ARGS]" in template

    def call_id(self, given: str) -> str:
        return short_call_id(given)


FORMAT = MistralV11Format()
