"""The format of GLM-4.7. It has the markers of GLM-4.5, without the line breaks.

<tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>
"""

from .delimited import DelimitedFormat
from .glm45 import GLM_MARKERS
from .tagged_arguments import TaggedNotation
from .template_traits import TemplateTraits
from .thinking import ThinkingSyntax


class Glm47Format(DelimitedFormat):
    name = "glm47"
    stands_in_for = ("glm45",)
    reasoning_names = ("glm47",)
    thinking = ThinkingSyntax("<think>", "</think>")
    call_markers = GLM_MARKERS
    template_traits = TemplateTraits()
    notation = TaggedNotation(
        before_name="<arg_key>",
        after_name="</arg_key><arg_value>",
        after_value="</arg_value>",
        line_end="",
        closing="</tool_call>",
    )

    trigger = "<tool_call>"
    openings = ("<tool_call>",)
    header = "NAME"
    separator = "<tool_call>"
    closing = ""

    def matches(self, template: str) -> bool:
        return "</arg_key><arg_value>" in template


FORMAT = Glm47Format()
