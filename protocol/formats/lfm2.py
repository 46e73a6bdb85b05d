"""The format of LFM2: a Python list of calls between two markers.

<|tool_call_start|>[weather(city="Oslo", days=2), time()]<|tool_call_end|>
"""

from .pythonic import PythonicFormat
from .thinking import LOOSE_THINK_TAGS

CALLS_BEGIN = "<|tool_call_start|>"
CALLS_END = "<|tool_call_end|>"


class Lfm2Format(PythonicFormat):
    name = "lfm2"
    aliases = ()
    stands_in_for = ("pythonic",)
    thinking = LOOSE_THINK_TAGS
    call_markers = (CALLS_BEGIN, CALLS_END)

    trigger = CALLS_BEGIN
    openings = (CALLS_BEGIN + "[",)
    closing = "]" + CALLS_END

    def matches(self, template: str) -> bool:
        # Most of its templates never write a call, and can be known only by how they list the tools.
        lists_tools = "List of tools: [" in template or "<|tool_list_start|>" in template
        return CALLS_BEGIN in template or (lists_tools and "<tool_call>" not in template)


FORMAT = Lfm2Format()
