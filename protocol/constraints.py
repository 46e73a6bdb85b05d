"""What an output may be held to: a grammar, tool calls in its place, and a thought before either."""

import re
from typing import Literal

from msgspec import Struct

THOUGHT_BEGINS = "<think>"
THOUGHT_ENDS = "</think>"
AFTER_THOUGHT = "\n\n"


class Tool(Struct, frozen=True, array_like=True):
    name: str
    schema: str  # of its arguments, as JSON
    strict: bool  # else the schema is enforced as far as it can be


class Calls(Struct, frozen=True, array_like=True):
    format: str  # a key of CALL_FORMATS
    tools: tuple[Tool, ...]
    required: bool
    parallel: bool


class Thought(Struct, frozen=True, array_like=True):
    begun: bool  # by the prompt; else the model may begin one, with its first tokens
    budget: int | None  # in tokens


class Grammar(Struct, frozen=True, array_like=True):
    kind: Literal["json", "regex", "choice", "ebnf", "structural_tag", "text"]  # of the answer; any text is free
    text: str  # JSON, except for a regex or EBNF
    calls: Calls | None = None
    thought: Thought | None = None


class CallFormat(Struct, frozen=True, kw_only=True):
    """How a family writes tool calls:  first head gap ARGUMENTS (more next head gap ARGUMENTS)* last

    The grammar holds the model to this, and the parser reads it back. The pieces are cut where tokens end.
    """

    trigger: str | None  # ends free text, and begins each of `firsts`. Without one, calls can only open the reply.
    firsts: tuple[str, ...]
    head: str  # with NAME in it
    gap: str = ""
    more: str
    next: str = ""
    last: str

    def heads(self, name: str, before: tuple[str, ...]) -> list[str]:
        return [text + self.head.replace("NAME", name) for text in before]

    def opening(self, name: str) -> re.Pattern[str]:
        """How a call of this tool begins. Templates of one family differ in white space, and in what comes later."""
        head = "{" if self.head.startswith("{") else self.head.partition("NAME")[0] + name
        openings = ((first + head).split() for first in self.firsts)
        return re.compile("|".join(r"\s*".join(map(re.escape, words)) for words in openings))

    def write(self, calls: list[tuple[str, str]]) -> str:
        """From names and arguments."""
        written = (self.head.replace("NAME", name) + self.gap + arguments for name, arguments in calls)
        return self.firsts[0] + (self.more + self.next).join(written) + self.last


def _deepseek(name: str) -> str:
    return f"<\uff5ctool\u2581{name}\uff5c>".replace("_", "\u2581")


_CALLS, _CALL, _SEP, _CALL_END, _CALLS_END = map(
    _deepseek, ("calls_begin", "call_begin", "sep", "call_end", "calls_end")
)

CALL_FORMATS = {
    "hermes": CallFormat(
        trigger="<tool_call>",
        firsts=("<tool_call>\n",),
        head='{"name": "NAME", "arguments":',
        gap=" ",
        more="}\n</tool_call>\n",
        next="<tool_call>\n",
        last="}\n</tool_call>",
    ),
    "llama3": CallFormat(
        trigger=None,
        firsts=tuple(tag + kind for tag in ("", "<|python_tag|>") for kind in ("{", '{"type": "function", ')),
        head='"name": "NAME", "parameters":',
        gap=" ",
        more="};",
        next=" {",
        last="}",
    ),
    "mistral": CallFormat(
        trigger="[TOOL_CALLS]",
        firsts=("[TOOL_CALLS][", "[TOOL_CALLS] ["),
        head='{"name": "NAME", "arguments":',
        gap=" ",
        more="},",
        next=" ",
        last="}]",
    ),
    "mistral_v11": CallFormat(
        trigger="[TOOL_CALLS]", firsts=("[TOOL_CALLS]",), head="NAME[ARGS]", more="[TOOL_CALLS]", last=""
    ),
    "deepseek_v3": CallFormat(
        trigger=_CALLS,
        firsts=(_CALLS,),
        head=f"{_CALL}function{_SEP}NAME\n```json\n",
        more=f"\n```{_CALL_END}\n",
        last=f"\n```{_CALL_END}{_CALLS_END}",
    ),
    "deepseek_v31": CallFormat(
        trigger=_CALLS,
        firsts=(_CALLS + _CALL,),
        head=f"NAME{_SEP}",
        more=_CALL_END + _CALL,
        last=_CALL_END + _CALLS_END,
    ),
}

# Special tokens stand for no text, and no grammar allows them. These are the exceptions, and stand for their names.
MARKERS = (
    *(THOUGHT_BEGINS, THOUGHT_ENDS, "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"),
    *(_CALLS, _CALL, _SEP, _CALL_END, _CALLS_END),
)
