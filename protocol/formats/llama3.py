"""The format of Llama 3. Nothing marks a call, so one can only start the reply.

{"name": "weather", "parameters": {"city": "Oslo"}}
"""

from .delimited import DelimitedFormat


class Llama3Format(DelimitedFormat):
    name = "llama3"
    aliases = ("llama3_json", "llama4_json")
    call_markers = ("<|python_tag|>",)

    trigger = None
    openings = ("{", '{"type": "function", ', "<|python_tag|>{", '<|python_tag|>{"type": "function", ')
    header = '"name": "NAME", "parameters":'
    gap = " "
    separator = "};"
    next_opening = " {"
    closing = "}"

    def matches(self, template: str) -> bool:
        # Some fine-tunes keep Llama's headers, but call tools as Hermes does.
        return "<|start_header_id|>" in template and "<tool_call>" not in template


FORMAT = Llama3Format()
