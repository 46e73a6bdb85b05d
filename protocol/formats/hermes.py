"""The format of Hermes, Qwen2.5 and Qwen3. It is also the fallback for every template that no other format matches.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from .delimited import DelimitedFormat


class HermesFormat(DelimitedFormat):
    name = "hermes"
    aliases = ("qwen3",)
    call_markers = ("<tool_call>", "</tool_call>")

    trigger = "<tool_call>"
    openings = ("<tool_call>\n",)
    header = '{"name": "NAME", "arguments":'
    gap = " "
    separator = "}\n</tool_call>\n"
    next_opening = "<tool_call>\n"
    closing = "}\n</tool_call>"

    def matches(self, template: str) -> bool:
        return True


FORMAT = HermesFormat()
