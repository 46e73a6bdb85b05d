"""A Python list of calls, as Llama 3.2 and Llama 4 can write. Nothing marks it, so it can only start the reply.

[weather(city="Oslo", days=2), time()]
"""

from .arguments import to_json
from .base import TemplateMessage
from .delimited import DelimitedFormat
from .literal_arguments import PYTHON
from .template_traits import TemplateTraits


class PythonicFormat(DelimitedFormat):
    name = "pythonic"
    aliases: tuple[str, ...] = ("llama4_pythonic",)
    call_markers: tuple[str, ...] = ()
    template_traits = TemplateTraits()
    notation = PYTHON

    trigger: str | None = None
    openings = ("[",)
    header = "NAME"
    separator = ","
    next_opening = " "
    closing = "]"

    def matches(self, template: str) -> bool:
        return "[func_name1(" in template  # the example in Meta's instruction

    def for_template(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """These templates drop earlier calls, or get their quotes wrong. So the calls are written into the content."""
        for message in messages:
            functions = [call["function"] for call in message.pop("tool_calls", ())]
            if functions:
                calls = [(function["name"], to_json(function["arguments"])) for function in functions]
                message["content"] = (message["content"] or "") + self.write_calls(calls)
        return messages


FORMAT = PythonicFormat()
