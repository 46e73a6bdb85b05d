"""The back end that the workers use. It enforces a chat format's rules, and leaves schemas to the real back ends."""

import contextlib
import json
from functools import partial
from typing import assert_never

import msgspec
from msgspec import Struct

from ...protocol.constraints import Calls, Grammar, ReplySpec, ToolSchema
from ...protocol.formats import FORMATS
from ...protocol.formats.base import ChatFormat
from ...protocol.formats.rules import Answer, Arguments, OneOf, Rule, TextUntil
from .backend import GrammarError, Matcher
from .budget import allowance_for
from .llguidance_backend import LlGuidance
from .schema import Weaken, loosen, outline, read_schema, without_bounds
from .states import FreeTextState, MatcherState, NextState, OneOfState, ReplyMatcher, ReplyState, TextUntilState
from .token_masks import TokenMasks
from .validation import ValidatingBackend


class CompiledReply(Struct):
    spec: ReplySpec | None
    arguments: list[str]  # a compiled grammar for each tool
    answer: str | None  # None if the answer is free text


class ReplyBackend:
    """Tools always go to llguidance: an agent brings dozens, and it compiles each in a few milliseconds."""

    def __init__(self, for_answers: ValidatingBackend, for_tools: LlGuidance, masks: TokenMasks) -> None:
        self._for_answers = for_answers
        self._for_tools = for_tools
        self._masks = masks

    def compile(self, grammar: Grammar) -> str:
        spec = grammar.reply
        answer = self._for_answers.compile(grammar) if grammar.constrains_answer else None
        arguments = []
        if spec and spec.calls:
            arguments = [self._compile_arguments(FORMATS[spec.format], tool, spec.calls) for tool in spec.calls.tools]
        return msgspec.json.encode(CompiledReply(spec, arguments, answer)).decode()

    def _compile_arguments(self, chat_format: ChatFormat, tool: ToolSchema, calls: Calls) -> str:
        given = json.loads(tool.schema)
        compile_schema = partial(self._for_tools.compile_arguments, chat_format, calls, allowance_for(tool, calls))

        def attempt(weaken: Weaken | None = None) -> str:
            # Arguments are an object even in the drafts that pass over a `type` beside a `$ref`.
            return compile_schema(read_schema(given, weaken) | {"type": "object"}, lenient=bool(weaken))

        if tool.strict:
            try:
                return attempt()
            except GrammarError as error:
                raise GrammarError(f"in the strict tool {tool.name}, {error}", param="tools") from None
        # It may be malformed in any way, and must not be refused for that.
        for weaken in (None, loosen, without_bounds, outline):
            with contextlib.suppress(Exception):
                return attempt(weaken)
        return compile_schema({"type": "object"})

    def load(self, compiled: str) -> Matcher:
        reply = msgspec.json.decode(compiled, type=CompiledReply)
        answer = self._for_answers.load(reply.answer) if reply.answer else None
        if not reply.spec:
            return answer or ReplyMatcher(FreeTextState(self._masks))

        chat_format = FORMATS[reply.spec.format]
        tools = reply.spec.calls.tools if reply.spec.calls else ()
        arguments = {}
        for tool, grammar in zip(tools, reply.arguments, strict=True):
            matcher: Matcher = self._for_tools.load(grammar)
            if tool.strict:
                as_json = partial(chat_format.arguments_as_json, tool=tool)
                matcher = self._for_answers.validating(matcher, tool.schema, as_json)
            arguments[tool.name] = matcher
        rule = chat_format.reply_rule(reply.spec, constrained=answer is not None)
        return ReplyMatcher(StateFactory(self._masks, answer, arguments).enter(rule))


class StateFactory:
    """Makes the state in which a rule starts. The matchers that it is given are only ever copied."""

    def __init__(self, masks: TokenMasks, answer: Matcher | None, arguments: dict[str, Matcher]) -> None:
        self._masks = masks
        self._answer = answer
        self._arguments = arguments  # by the tool's name

    def enter(self, rule: Rule) -> ReplyState:
        match rule:
            case Answer():
                return MatcherState(self._masks, self._answer.copy()) if self._answer else FreeTextState(self._masks)
            case TextUntil(marker, then, may_end, budget):
                return TextUntilState(self._masks, marker.encode(), self._later(then), may_end, budget)
            case OneOf(branches, otherwise, may_end):
                by_bytes = {text.encode(): self._later(then) for text, then in branches.items()}
                return OneOfState(self._masks, by_bytes, self.enter(otherwise) if otherwise else None, may_end)
            case Arguments(tool, separator, following):
                next_state = self._later(following) if following else None
                return MatcherState(self._masks, self._arguments[tool].copy(), separator.encode(), next_state)
            case _:
                assert_never(rule)

    def _later(self, rule: Rule) -> NextState:
        return partial(self.enter, rule)
