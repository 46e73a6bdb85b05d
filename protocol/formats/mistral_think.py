"""The format of Mistral's reasoning models: the calls of `mistral_v11`, and markers of their own for a thought.

[THINK]I should look it up.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}
"""

from .base import TemplateMessage
from .mistral_v11 import MistralV11Format
from .template_traits import TemplateTraits
from .thinking import ThinkingSyntax


class MistralThinkFormat(MistralV11Format):
    name = "mistral_think"
    stands_in_for = ("mistral", "mistral_v11")
    reasoning_names = ("mistral",)
    thinking = ThinkingSyntax("[THINK]", "[/THINK]")
    template_traits = TemplateTraits(keeps_system_in_place=False)

    def matches(self, template: str) -> bool:
        return super().matches(template) and "[THINK]" in template

    def for_template(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """The template takes an earlier thought as a part of the content."""
        for message in messages:
            if message["role"] == "assistant" and (thought := message.pop("reasoning_content", None)):
                text = {"type": "text", "text": message["content"] or ""}
                message["content"] = [{"type": "thinking", "thinking": thought}, text]
        return messages


FORMAT = MistralThinkFormat()
