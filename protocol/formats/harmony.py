"""Harmony, the format of gpt-oss. A reply is a series of messages, and each one's header names its channel.

<|channel|>analysis<|message|>I should look it up.<|end|>
<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}

The answer is a message on the channel `final`. A call ends with a stop token, so a reply has at most one.
"""

import re
from collections.abc import Callable, Collection, Sequence
from itertools import zip_longest
from typing import Any

from ..constraints import Calls, ReplySpec, Thought
from ..reply_events import ArgumentsDelta, CallEnd, CallStart, TextDelta, ThoughtDelta
from .arguments import JsonReader
from .base import ChatFormat, TemplateMessage, ValueRule
from .parser import ParserState, ReplyParser
from .rules import Answer, Arguments, OneOf, Rule, TextUntil
from .template_traits import TemplateTraits
from .thinking import ThinkingState, ThinkingSyntax

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"

NEXT_MESSAGE = f"{START}assistant"
TO_FUNCTION = " to=functions."
COMMENTARY = f"{CHANNEL}commentary"
FINAL = f"{CHANNEL}final"
JSON_TYPES = ("", " json", f" {CONSTRAIN}json", f"{CONSTRAIN}json")  # how a header may say that JSON follows
RECIPIENT = re.compile(re.escape(TO_FUNCTION) + r"([^\s<]+)")
NEAREST_EFFORT = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class HarmonyThinking(ThinkingSyntax):
    @property
    def tokens(self) -> None:
        """Every message begins and ends with the same tokens, whatever its channel."""

    def state_after_prompt(self, prompt: str, usual_prompt: Callable[[], str], thinks_unasked: bool) -> ThinkingState:
        if prompt.endswith(self.begin):
            return ThinkingState.IN_THOUGHT
        is_switched_off = prompt.endswith(self.begin + self.end + self.separator)
        return ThinkingState.IN_ANSWER if is_switched_off else ThinkingState.MAY_THINK


class HarmonyFormat(ChatFormat):
    name = "harmony"
    aliases = ("openai",)
    reasoning_names = ("openai_gptoss",)
    thinking = HarmonyThinking(f"{CHANNEL}analysis{MESSAGE}", END, separator=NEXT_MESSAGE)
    always_splits_thoughts = True
    call_markers = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
    template_traits = TemplateTraits(keeps_system_in_place=False)

    def matches(self, template: str) -> bool:
        return CHANNEL in template and MESSAGE in template

    def markers_among(self, special_tokens: Collection[str]) -> list[str]:
        """Other models, such as Phi, end a turn with `<|end|>`."""
        return super().markers_among(special_tokens) if CHANNEL in special_tokens else []

    # The prompt.

    def write_calls(self, calls: Sequence[tuple[str, str]]) -> str:
        written = (f"{COMMENTARY}{TO_FUNCTION}{name} json{MESSAGE}{arguments}" for name, arguments in calls)
        return f"<|call|>{NEXT_MESSAGE}".join(written)

    def call_pattern(self, name: str) -> re.Pattern[str]:
        return re.compile(re.escape(TO_FUNCTION + name))

    def effort(self, given: str) -> str:
        return NEAREST_EFFORT.get(given, given)

    def for_template(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """The template writes only a message's first call, and takes a result for that of the call before it.

        So each call becomes a message of its own, which goes right before its result.
        """
        arranged: list[TemplateMessage] = []
        for message, results in _with_their_results(messages):
            thought = message.pop("reasoning_content", "")
            if "tool_calls" in message:
                # The template refuses text beside a thought, and would put either on the channel for thoughts.
                thought = "\n\n".join(filter(None, [thought, message["content"]]))
                first, *rest = _in_pairs(message["tool_calls"], results)
            else:
                first, rest = message, results
            arranged += [first | {"thinking": thought} if thought else first, *rest]
        return arranged

    # The grammar.

    def reply_rule(self, spec: ReplySpec, constrained: bool) -> Rule:
        rule = self.calls_rule(spec.calls, constrained) if spec.calls else OneOf(_answer_headers(constrained))
        return self.thinking.rule(spec.thought, rule, rest_is_free=False) if spec.thought else rule

    def calls_rule(self, calls: Calls, constrained: bool) -> Rule:
        headers: dict[str, Rule] = {}
        for tool in calls.tools:
            # The recipient may come after the channel, as the model prefers, or before it, as in the template.
            rest_of_header = OneOf({json_type + MESSAGE: Arguments(tool.name) for json_type in JSON_TYPES})
            headers[COMMENTARY + TO_FUNCTION + tool.name] = rest_of_header
            headers[TO_FUNCTION + tool.name + COMMENTARY] = rest_of_header
        if calls.required:
            return OneOf(headers)
        headers |= _answer_headers(constrained)
        if constrained:
            return OneOf(headers)
        preamble = TextUntil(END, OneOf({NEXT_MESSAGE: OneOf(headers)}), may_end=True)
        return OneOf(headers | {COMMENTARY + MESSAGE: preamble})

    def arguments_grammar(self, schema: dict[str, Any], calls: Calls, value_rule: ValueRule) -> str:
        return f"start: {value_rule(schema)}"

    # The parser.

    def reply_spec(self, thought: Thought | None, calls: Calls | None, continues: bool = False) -> ReplySpec | None:
        """Even a plain answer has a header, unless the prompt has already written it."""
        return None if continues else ReplySpec(self.name, thought, calls)

    def parser(self, spec: ReplySpec, constrained: bool) -> ReplyParser:
        return HarmonyParser(self.thinking, spec, constrained)


def _with_their_results(messages: list[TemplateMessage]) -> list[tuple[TemplateMessage, list[TemplateMessage]]]:
    groups: list[tuple[TemplateMessage, list[TemplateMessage]]] = []
    for message in messages:
        if message["role"] == "tool" and groups:
            groups[-1][1].append(message)
        else:
            groups.append((message, []))
    return groups


def _in_pairs(calls: list[dict[str, Any]], results: list[TemplateMessage]) -> list[TemplateMessage]:
    """Returns a message for each call, followed by its result. Ids that do not match leave the order to decide."""
    positions = {call["id"]: position for position, call in enumerate(calls)}
    if len(positions) == len(calls) and all(result.get("tool_call_id") in positions for result in results):
        results = sorted(results, key=lambda result: positions[result["tool_call_id"]])
        answered = {result["tool_call_id"] for result in results}
        calls = sorted(calls, key=lambda call: call["id"] not in answered)
    alone = [{"role": "assistant", "tool_calls": [call]} for call in calls]
    return [message for pair in zip_longest(alone, results) for message in pair if message]


def _answer_headers(constrained: bool) -> dict[str, Rule]:
    return {FINAL + json_type + MESSAGE: Answer() for json_type in (JSON_TYPES if constrained else ("",))}


class HarmonyParser(ReplyParser):
    """A reply without tools, a schema or a budget has no grammar. So this takes any header, in any order."""

    def __init__(self, thinking: ThinkingSyntax, spec: ReplySpec, constrained: bool) -> None:
        super().__init__(thinking, spec)
        self._constrained = constrained
        self._arguments: JsonReader | None = None
        self.has_thought = bool(spec.thought and spec.thought.begun)
        self._state = self._read_analysis if self.has_thought else self._read_header

    def _state_for_calls(self, calls: Calls) -> ParserState:
        return self._read_header

    def _read_header(self) -> ParserState | None:
        starts = (START, CHANNEL, " to=")
        if not self._unread.startswith(starts):
            return None if any(start.startswith(self._unread) for start in starts) else self._read_text
        header, marker, rest = self._unread.partition(MESSAGE)
        if not marker:
            return None
        self._unread = rest
        recipient = RECIPIENT.search(header)
        if recipient and self._spec.calls:
            self.is_calling = True
            self._arguments = JsonReader()
            self._events.append(CallStart(recipient[1]))
            return self._read_arguments
        if f"{CHANNEL}analysis" in header:
            self.has_thought = True
            return self._read_analysis
        # Under a grammar, the final message is the rest of the reply, whatever markers it spells.
        is_last = FINAL in header and (self._constrained or self._spec.needs_grammar)
        return self._read_answer if is_last else self._read_text

    def _read_analysis(self) -> ParserState | None:
        return self._read_header if self._emit_until(END, ThoughtDelta) and self._skip(END) else None

    def _read_text(self) -> ParserState | None:
        return self._read_header if self._emit_until(END, TextDelta) and self._skip(END) else None

    def _read_arguments(self) -> None:
        assert self._arguments
        if self._arguments.is_done:
            return
        arguments, self._unread = self._arguments.read(self._unread)
        if arguments:
            self._events.append(ArgumentsDelta(arguments))
        if self._arguments.is_done:
            self._events.append(CallEnd())


FORMAT = HarmonyFormat()
