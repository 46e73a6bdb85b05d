"""The format of Gemma 4. Names have no quotes, and strings have a marker token for theirs.

<|channel>thought
I should look it up.<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>
"""

from collections.abc import Callable
from itertools import takewhile

from .base import TemplateMessage
from .delimited import DelimitedFormat
from .literal_arguments import LiteralNotation, ObjectNotation
from .template_traits import TemplateTraits
from .thinking import ThinkingState, ThinkingSyntax

QUOTE = '<|"|>'
OBJECTS = ObjectNotation("{", "}", ":", bare_name=r"[^\s:=,<()\[\]{}][^\n:<]*")


class Gemma4Thinking(ThinkingSyntax):
    @property
    def tokens(self) -> tuple[str, str]:
        return "<|channel>", self.end

    def state_after_prompt(self, prompt: str, usual_prompt: Callable[[], str], thinks_unasked: bool) -> ThinkingState:
        """After a tool's result the model may write a thought, if only an empty one, even with thinking off."""
        return super().state_after_prompt(prompt, usual_prompt=lambda: "", thinks_unasked=False)

    def switch_off(self, prompt: str, state: ThinkingState, template: str) -> str:
        """The template has a switch of its own."""
        return prompt


class Gemma4Format(DelimitedFormat):
    name = "gemma4"
    reasoning_names = ("gemma4",)
    thinking = Gemma4Thinking("<|channel>thought", "<channel|>", padding="\n")
    always_splits_thoughts = True
    call_markers = ("<|tool_call>", "<tool_call|>", QUOTE)
    template_traits = TemplateTraits()
    notation = LiteralNotation(OBJECTS, OBJECTS, (QUOTE,), has_escapes=False, space="", writes_python_words=False)

    trigger = "<|tool_call>"
    openings = ("<|tool_call>",)
    header = "call:NAME"
    separator = "<tool_call|><|tool_call>"
    closing = "<tool_call|>"

    def matches(self, template: str) -> bool:
        return "<|tool_call>" in template and QUOTE in template

    def for_template(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """The template puts the text beside a call after its result, and ends the model's turn there for good.

        So in the turn that is still going on, such text joins the thought, which comes before the call.
        """
        for message in takewhile(lambda message: message["role"] != "user", reversed(messages)):
            if message.get("tool_calls") and message["content"]:
                texts = message.get("reasoning_content", ""), message["content"]
                message["reasoning_content"] = "\n\n".join(filter(str.strip, texts))
                message["content"] = ""
        return super().for_template(messages)


FORMAT = Gemma4Format()
