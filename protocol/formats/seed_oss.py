"""The format of Seed-OSS. It is like Qwen's XML, but has its own markers, and no line breaks around a value.

<seed:tool_call>
<function=weather>
<parameter=city>Oslo</parameter>
</function>
</seed:tool_call>
"""

from .delimited import DelimitedFormat
from .tagged_arguments import TaggedNotation
from .template_traits import TemplateTraits
from .thinking import ThinkingSyntax


class SeedOssFormat(DelimitedFormat):
    name = "seed_oss"
    reasoning_names = ("seed_oss",)
    thinking = ThinkingSyntax("<seed:think>", "</seed:think>", separator="\n\n", is_separator_optional=True)
    call_markers = ("<seed:tool_call>", "</seed:tool_call>")
    template_traits = TemplateTraits()
    notation = TaggedNotation(
        before_name="<parameter=",
        after_name=">",
        after_value="</parameter>",
        line_end="\n",
        closing="</function>",
        has_python_words=True,
        has_python_containers=True,
    )

    trigger = "<seed:tool_call>"
    openings = ("<seed:tool_call>\n",)
    header = "<function=NAME>\n"
    separator = "\n</seed:tool_call>\n"
    next_opening = "<seed:tool_call>\n"
    closing = "\n</seed:tool_call>"

    def matches(self, template: str) -> bool:
        return "<seed:tool_call>" in template


FORMAT = SeedOssFormat()
