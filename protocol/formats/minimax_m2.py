"""The format of MiniMax-M2. One pair of markers holds all the calls.

<minimax:tool_call>
<invoke name="weather">
<parameter name="city">Oslo</parameter>
</invoke>
</minimax:tool_call>
"""

from .delimited import DelimitedFormat
from .tagged_arguments import TaggedNotation
from .template_traits import TemplateTraits
from .thinking import LOOSE_THINK_TAGS


class MiniMaxM2Format(DelimitedFormat):
    name = "minimax_m2"
    reasoning_names = ("minimax_m2",)
    thinking = LOOSE_THINK_TAGS
    call_markers = ("<minimax:tool_call>", "</minimax:tool_call>")
    template_traits = TemplateTraits(keeps_system_in_place=False)
    notation = TaggedNotation(
        before_name='<parameter name="',
        after_name='">',
        after_value="</parameter>",
        line_end="\n",
        closing="</invoke>",
    )

    trigger = "<minimax:tool_call>"
    openings = ("<minimax:tool_call>\n<invoke",)
    header = ' name="NAME">\n'
    separator = "\n<invoke"
    closing = "\n</minimax:tool_call>"

    def matches(self, template: str) -> bool:
        return "<minimax:tool_call>" in template


FORMAT = MiniMaxM2Format()
