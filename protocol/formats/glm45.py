"""The format of GLM-4.5 and GLM-4.6.

<tool_call>weather
<arg_key>city</arg_key>
<arg_value>Oslo</arg_value>
</tool_call>
"""

from .delimited import DelimitedFormat
from .tagged_arguments import TaggedNotation
from .template_traits import TemplateTraits
from .thinking import ThinkingSyntax

GLM_MARKERS = ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")


class Glm45Format(DelimitedFormat):
    name = "glm45"
    aliases = ("glm4",)
    stands_in_for = ("glm47",)
    reasoning_names = ("glm", "glm45")
    lead = "\n"
    thinking = ThinkingSyntax("<think>", "</think>", separator="\n", is_separator_optional=True)
    call_markers = GLM_MARKERS
    template_traits = TemplateTraits()
    notation = TaggedNotation(
        before_name="<arg_key>",
        after_name="</arg_key>\n<arg_value>",
        after_value="</arg_value>",
        line_end="\n",
        closing="</tool_call>",
    )

    trigger = "<tool_call>"
    openings = ("<tool_call>",)
    header = "NAME\n"
    separator = "\n<tool_call>"
    closing = ""

    def matches(self, template: str) -> bool:
        return "<arg_key>" in template


FORMAT = Glm45Format()
