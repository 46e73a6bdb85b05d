"""The format of DeepSeek-V3 and R1: marker tokens around the name, and the arguments in a code fence."""

from .delimited import DelimitedFormat

# DeepSeek spells its markers with full-width bars, and with low blocks in place of spaces.
CALLS_BEGIN = "<\uff5ctool\u2581calls\u2581begin\uff5c>"
CALL_BEGIN = "<\uff5ctool\u2581call\u2581begin\uff5c>"
SEP = "<\uff5ctool\u2581sep\uff5c>"
CALL_END = "<\uff5ctool\u2581call\u2581end\uff5c>"
CALLS_END = "<\uff5ctool\u2581calls\u2581end\uff5c>"


class DeepSeekV3Format(DelimitedFormat):
    name = "deepseek_v3"
    call_markers = (CALLS_BEGIN, CALL_BEGIN, SEP, CALL_END, CALLS_END)

    trigger = CALLS_BEGIN
    openings = (CALLS_BEGIN,)
    header = f"{CALL_BEGIN}function{SEP}NAME\n```json\n"
    separator = f"\n```{CALL_END}\n"
    closing = f"\n```{CALL_END}{CALLS_END}"

    def matches(self, template: str) -> bool:
        return CALLS_BEGIN in template and "```json" in template


FORMAT = DeepSeekV3Format()
