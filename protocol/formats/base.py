"""What every chat format provides: its markers, its grammar, its parser, and what a prompt needs to know of it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..constraints import Calls, ReplySpec, Thought, ToolSchema
from .literal_arguments import LiteralNotation
from .parser import ReplyParser
from .rules import Answer, OneOf, Rule
from .tagged_arguments import TaggedNotation
from .template_traits import TemplateTraits
from .thinking import THINK_TAGS, ThinkingSyntax

Notation = LiteralNotation | TaggedNotation
ValueRule = Callable[[dict[str, Any]], str]  # from a schema to the body of a Lark rule for its values, in the notation
TemplateMessage = dict[str, Any]  # as a chat template gets it


class ChatFormat(ABC):
    name: str  # of its module, and for --tool_parser
    aliases: tuple[str, ...] = ()  # its names in vLLM and TensorRT-LLM
    # Other engines have one parser for several of our formats. Asked for one of these, this format's templates get it.
    stands_in_for: tuple[str, ...] = ()
    reasoning_names: tuple[str, ...] = ()  # what those engines call its --reasoning_parser
    lead: str = ""  # white space that the model may write first, and that is not part of the reply
    thinking: ThinkingSyntax = THINK_TAGS
    always_splits_thoughts: bool = False  # even without --reasoning_parser, as its markers are not meant to be read
    notation: Notation | None = None  # of a call's arguments, unless they are JSON
    call_markers: tuple[str, ...]  # the pieces of a call that a tokenizer may have as special tokens
    # What the templates that it matches can express. If they differ in that, this is None, and each is probed.
    template_traits: TemplateTraits | None = None

    @abstractmethod
    def matches(self, template: str) -> bool:
        """Whether the source of a chat template is written for this format."""

    # Markers.

    @property
    def markers(self) -> tuple[str, ...]:
        """Special tokens have no text, and no grammar allows them. These are the exceptions, and spell their names."""
        return *(self.thinking.tokens or ()), *self.call_markers

    def markers_among(self, special_tokens: Collection[str]) -> list[str]:
        """A format whose markers mean something else to other models overrides this, and checks the vocabulary."""
        return [marker for marker in self.markers if marker in special_tokens]

    # The prompt.

    @abstractmethod
    def write_calls(self, calls: Sequence[tuple[str, str]]) -> str:
        """Returns the text that the model would write for these names and JSON arguments."""

    @abstractmethod
    def call_pattern(self, name: str) -> re.Pattern[str]:
        """Returns a pattern that finds the start of a call of this tool in a rendered prompt."""

    def call_id(self, given: str) -> str:
        """Returns the id of an earlier call in a form that the template accepts."""
        return given

    def effort(self, given: str) -> str:
        """Returns the level of reasoning effort that the model knows, and that is nearest to the given one."""
        return given

    def for_template(self, messages: list[TemplateMessage]) -> list[TemplateMessage]:
        """Returns a chat in the shape that this format's templates need. It may change the given messages."""
        if self.notation:  # such a template goes through the arguments one by one, and fails on any that were cut short
            for function in (call["function"] for message in messages for call in message.get("tool_calls", ())):
                if not isinstance(function["arguments"], dict):
                    function["arguments"] = {}
        return messages

    # The grammar.

    def reply_rule(self, spec: ReplySpec, constrained: bool) -> Rule:
        """Returns the rule for a whole reply. `constrained` says whether the request has a grammar for the answer."""
        rule = self.calls_rule(spec.calls, constrained) if spec.calls else Answer()
        if spec.thought:
            rule = self.thinking.rule(spec.thought, rule, rest_is_free=not (spec.calls or constrained))
        return OneOf({self.lead: rule}, otherwise=rule) if self.lead else rule

    @abstractmethod
    def calls_rule(self, calls: Calls, constrained: bool) -> Rule:
        """Returns the rule for what follows the thought: the calls, and the answer if one is allowed."""

    @abstractmethod
    def arguments_grammar(self, schema: dict[str, Any], calls: Calls, value_rule: ValueRule) -> str:
        """Returns the Lark grammar, from the rule `start`, that an `Arguments` rule stands for."""

    def arguments_as_json(self, text: str, tool: ToolSchema) -> str:
        """Converts a text that passed `arguments_grammar` into one that begins with the arguments as JSON."""
        return text

    # The parser.

    def reply_spec(self, thought: Thought | None, calls: Calls | None, continues: bool = False) -> ReplySpec | None:
        """Returns None if the reply can only be plain text. `continues` says that the prompt ends in a part of it."""
        return ReplySpec(self.name, thought, calls) if thought or calls else None

    @abstractmethod
    def parser(self, spec: ReplySpec, constrained: bool) -> ReplyParser:
        """Returns a new parser for one reply."""
