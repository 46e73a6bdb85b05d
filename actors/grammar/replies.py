"""A whole reply's constraint, put together around a back end: perhaps a thought, then tool calls or the answer."""

import contextlib
import json
from functools import partial

import msgspec
from msgspec import Struct

from ...protocol.constraints import (
    AFTER_THOUGHT,
    CALL_FORMATS,
    THOUGHT_BEGINS,
    THOUGHT_ENDS,
    Calls,
    Grammar,
    Thought,
    Tool,
)
from .backend import GrammarError, Matcher
from .budget import allowance_for
from .checked import Checked
from .lexicon import Lexicon
from .llguidance_backend import LlGuidance
from .schema import Weaken, loosen, outline, read_schema, without_bounds
from .stages import Free, Governed, OneOf, Sequel, Stage, StagedMatcher, Until


class Plan(Struct):
    thought: Thought | None
    calls: Calls | None
    arguments: list[str]  # compiled, for each tool
    answer: str | None  # compiled


class Replies:
    """Tools always go to llguidance: an agent brings dozens, and it compiles each in a few milliseconds."""

    def __init__(self, answers: Checked, tools: LlGuidance, lexicon: Lexicon) -> None:
        self._answers = answers
        self._tools = tools
        self._lexicon = lexicon

    def compile(self, grammar: Grammar) -> str:
        calls = grammar.calls
        answer = None if grammar.kind == "text" else self._answers.compile(grammar)
        arguments = [self._compile_arguments(tool, calls) for tool in calls.tools] if calls else []
        return msgspec.json.encode(Plan(grammar.thought, calls, arguments, answer)).decode()

    def _compile_arguments(self, tool: Tool, calls: Calls) -> str:
        form = CALL_FORMATS[calls.format]
        endings = [form.last, form.more] if calls.parallel else [form.last]
        given = json.loads(tool.schema)
        allowance = allowance_for(tool, calls)

        def attempt(weaken: Weaken | None = None) -> str:
            # Arguments are an object even in the drafts that pass over a `type` beside a `$ref`.
            schema = read_schema(given, weaken) | {"type": "object"}
            return self._tools.compile_arguments(form.gap, schema, endings, allowance, lenient=bool(weaken))

        if tool.strict:
            try:
                return attempt()
            except GrammarError as error:
                raise GrammarError(f"in the strict tool {tool.name}, {error}") from None
        # It may be malformed in any way, and must not be refused for that.
        for weaken in (None, loosen, without_bounds, outline):
            with contextlib.suppress(Exception):
                return attempt(weaken)
        return self._tools.compile_arguments(form.gap, {"type": "object"}, endings, allowance)

    def load(self, compiled: str) -> Matcher:
        plan = msgspec.json.decode(compiled, type=Plan)
        matcher = self._answers.load(plan.answer) if plan.answer else None
        if matcher and not (plan.calls or plan.thought):
            return matcher
        body = Governed(self._lexicon, matcher) if matcher else Free(self._lexicon)
        first = self._with_calls(plan.calls, plan.arguments, body) if plan.calls else body
        return StagedMatcher(self._with_thought(plan.thought, first) if plan.thought else first)

    def _with_calls(self, calls: Calls, arguments: list[str], answer: Stage) -> Stage:
        form = CALL_FORMATS[calls.format]
        lexicon = self._lexicon
        fresh = {}
        for tool, compiled in zip(calls.tools, arguments, strict=True):
            matcher = self._tools.load(compiled)
            fresh[tool.name] = self._answers.check(matcher, tool.schema) if tool.strict else matcher

        def call(name: str) -> Stage:
            return Governed(
                lexicon, fresh[name].copy(), form.more.encode(), (lambda: again) if calls.parallel else None
            )

        def heads(*before: str, skip: str = "") -> dict[bytes, Sequel]:
            texts = ((text, name) for name in fresh for text in form.heads(name, before))
            return {text.removeprefix(skip).encode(): partial(call, name) for text, name in texts}

        again = OneOf(lexicon, heads(form.next))
        if calls.required or not form.trigger:
            return OneOf(lexicon, heads(*form.firsts), None if calls.required else answer)
        triggered = OneOf(lexicon, heads(*form.firsts, skip=form.trigger))
        if isinstance(answer, Free):
            return Until(lexicon, form.trigger.encode(), triggered.copy, may_end=True)
        return OneOf(lexicon, {form.trigger.encode(): triggered.copy}, answer)

    def _with_thought(self, thought: Thought, rest: Stage) -> Stage:
        is_free = isinstance(rest, Free)
        after = rest if is_free else OneOf(self._lexicon, {AFTER_THOUGHT.encode(): rest.copy})
        thinking = Until(self._lexicon, THOUGHT_ENDS.encode(), after.copy, is_free, thought.budget)
        return thinking if thought.begun else OneOf(self._lexicon, {THOUGHT_BEGINS.encode(): thinking.copy}, rest)
