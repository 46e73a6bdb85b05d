"""The format of DeepSeek-V3.1: the marker tokens of V3, without the code fence."""

from .deepseek_v3 import CALL_BEGIN, CALL_END, CALLS_BEGIN, CALLS_END, SEP
from .delimited import DelimitedFormat


class DeepSeekV31Format(DelimitedFormat):
    name = "deepseek_v31"
    call_markers = (CALLS_BEGIN, CALL_BEGIN, SEP, CALL_END, CALLS_END)

    trigger = CALLS_BEGIN
    openings = (CALLS_BEGIN + CALL_BEGIN,)
    header = f"NAME{SEP}"
    separator = CALL_END + CALL_BEGIN
    closing = CALL_END + CALLS_END

    def matches(self, template: str) -> bool:
        return CALLS_BEGIN in template


FORMAT = DeepSeekV31Format()
