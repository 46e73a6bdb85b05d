"""The XML format of Qwen3-Coder, Qwen3.5 and Nemotron 3.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

from .delimited import DelimitedFormat
from .tagged_arguments import TaggedNotation
from .template_traits import TemplateTraits
from .thinking import LOOSE_THINK_TAGS


class Qwen3CoderFormat(DelimitedFormat):
    name = "qwen3_coder"
    aliases = ("qwen3_xml",)
    reasoning_names = ("qwen3_5", "nemotron_v3", "nano-v3")
    thinking = LOOSE_THINK_TAGS
    call_markers = ("<tool_call>", "</tool_call>")
    template_traits = TemplateTraits()
    notation = TaggedNotation(
        before_name="<parameter=",
        after_name=">\n",
        after_value="\n</parameter>",
        line_end="\n",
        closing="</function>",
        has_python_words=True,
    )

    trigger = "<tool_call>"
    openings = ("<tool_call>\n",)
    header = "<function=NAME>\n"
    separator = "\n</tool_call>\n"
    may_end_after_separator = True  # as Nemotron does
    next_opening = "<tool_call>\n"
    closing = "\n</tool_call>"

    def matches(self, template: str) -> bool:
        return "<tool_call>" in template and "<function=" in template and "<parameter=" in template


FORMAT = Qwen3CoderFormat()
