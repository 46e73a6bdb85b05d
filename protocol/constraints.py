"""What an output may be held to: a grammar, tool calls in its place, and a thought before either."""

from typing import Literal

from msgspec import Struct


class ToolSchema(Struct, frozen=True, array_like=True):
    name: str
    schema: str  # of its arguments, as JSON
    strict: bool  # if false, the schema is enforced as far as it can be


class Calls(Struct, frozen=True, array_like=True):
    tools: tuple[ToolSchema, ...]
    required: bool
    parallel: bool


class Thought(Struct, frozen=True, array_like=True):
    begun: bool  # by the prompt; if false, the model may begin one with its first tokens
    budget: int | None  # in tokens


class ReplySpec(Struct, frozen=True, array_like=True):
    """What a chat's reply may hold besides the answer, and the chat format in which it is written."""

    format: str  # a key of `formats.FORMATS`
    thought: Thought | None = None
    calls: Calls | None = None

    @property
    def needs_grammar(self) -> bool:
        """A thought without a budget is only parsed."""
        return bool(self.calls or (self.thought and self.thought.budget is not None))


class Grammar(Struct, frozen=True, array_like=True):
    kind: Literal["json", "regex", "choice", "ebnf", "structural_tag", "text"]  # of the answer; "text" leaves it free
    text: str  # JSON, except for a regex or EBNF
    reply: ReplySpec | None = None

    @property
    def constrains_answer(self) -> bool:
        return self.kind != "text"

    @property
    def calls(self) -> Calls | None:
        return self.reply.calls if self.reply else None
