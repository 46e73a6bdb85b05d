"""llguidance, the default. It refuses what it cannot enforce by itself."""

import contextlib
import json
import re
from typing import Any

import llguidance
import numpy as np
from llguidance import LLMatcher, StructTag
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ...protocol.constraints import Calls, Grammar
from ...protocol.formats import MARKERS
from ...protocol.formats.base import ChatFormat, Notation, ValueRule
from ...protocol.formats.tagged_arguments import TaggedNotation
from . import any_order
from .backend import MAX_WHITESPACE, GrammarError
from .budget import FOR_A_REQUEST, Budget, OverBudgetError
from .ebnf import EbnfRules, character_class, is_regular, read_ebnf, write_rule
from .keywords import Schema
from .locations import has_an_order
from .notations import LiteralRuleWriter, StringOptions, TaggedRuleWriter
from .schema import read_schema

WHITESPACE = rf"[\x20\x0A\x09]{{1,{MAX_WHITESPACE}}}"
# As within `%json`. Lexemes of another shape would outrun those of a `%json` that is an alternative to them.
SKIP_WHITESPACE = f'%llguidance {{"ignore_once": true}}\n%ignore /{WHITESPACE}/'
JSON_OPTIONS = {
    "whitespace_pattern": WHITESPACE,
    # Else "\u0061" could stand as an additional property, and override the property "a".
    "json_allow_general_unicode_escapes": False,
}
NO_FORCING = '%llguidance {"no_forcing": true}'
MARKER = re.compile(f"({'|'.join(map(re.escape, MARKERS))})".encode())
LIMITS = llguidance.LLParserLimits(
    verbose_errors=False,
    step_max_items=20_000_000,  # EBNF goes a character at a time
    max_items_in_row=50_000,  # each optional property takes four
)


class LlGuidanceMatcher:
    def __init__(self, inner: LLMatcher) -> None:
        self._inner = inner
        self._check()

    def copy(self) -> "LlGuidanceMatcher":
        return LlGuidanceMatcher(self._inner.deep_copy())

    def consume(self, token: int) -> None:
        self._inner.consume_token(token)
        self._check()

    def allowed(self) -> NDArray[np.uint8]:
        bits = self._inner.compute_bitmask()
        self._check()
        return np.frombuffer(bits, np.uint8)

    def is_complete(self) -> bool:
        return self._inner.is_accepting()

    def _check(self) -> None:
        if self._inner.is_error():
            raise GrammarError(self._inner.get_error().partition(" Enable '")[0])  # options that users do not have


class LlGuidanceVocabulary:
    """The vocabulary in the shape that llguidance asks for. Its own reader takes all added tokens for special."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], end_token: int, tokenizer: Tokenizer) -> None:
        self.eos_token_id = end_token
        self.special_token_ids = [token for token, data in enumerate(tokens) if not data]
        self.tokens = [data or b"<%d>" % token for token, data in enumerate(tokens)]
        self._single_bytes = {data[0]: token for token, data in enumerate(tokens) if len(data) == 1}
        self._markers = {data: [token] for token, data in enumerate(tokens) if MARKER.fullmatch(data)}
        # It tokenises forced text, from the middle of an output: no special tokens, and no space in front.
        self._tokenizer = tokenizer
        self._lead = tokenizer.encode("\x02", add_special_tokens=False).ids
        tokenizer.encode_special_tokens = True

    def __call__(self, data: bytes) -> list[int]:
        pieces = MARKER.split(data)
        return [token for piece in pieces for token in self._markers.get(piece) or self._encode(piece)]

    def _encode(self, data: bytes) -> list[int]:
        text = "\x02" + data.decode(errors="ignore")
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids[len(self._lead) :]
        if max(ids, default=0) < len(self.tokens) and b"".join(self.tokens[token] for token in ids) == data:
            return list(ids)
        return [self._single_bytes[byte] for byte in data]


class LlGuidance:
    def __init__(self, tokens: list[bytes], end_tokens: tuple[int, ...], tokenizer: Tokenizer) -> None:
        wrapper = llguidance.TokenizerWrapper(LlGuidanceVocabulary(tokens, end_tokens[0], tokenizer))
        self._tokenizer = llguidance.LLTokenizer(wrapper, len(tokens), list(end_tokens))

    def compile(self, grammar: Grammar) -> str:
        match grammar.kind:
            case "json":
                source = LLMatcher.grammar_from_json_schema(_schema(json.loads(grammar.text)))
            case "regex":
                source = LLMatcher.grammar_from_regex(grammar.text)
            case "choice":
                source = llguidance.grammar_from("choice", grammar.text)
            case "ebnf":
                source = _lark(read_ebnf(grammar.text))
            case "structural_tag":
                source = self._structural_tag(json.loads(grammar.text))
        return self._verified(source)

    def compile_arguments(
        self, chat_format: ChatFormat, calls: Calls, allowance: int, schema: Schema, lenient: bool = False
    ) -> str:
        """Compiles a tool's arguments, in any order if it can. The schema comes from `read_schema`.

        The allowance is for a `Budget`. If `lenient`, what cannot be enforced is passed over.
        """
        notation = chat_format.notation

        def source_with(value_rule: ValueRule) -> str:
            # With forcing, it would spell out what two markers have in common, and not offer their tokens.
            return f"{NO_FORCING}\n{chat_format.arguments_grammar(schema, calls, value_rule)}"

        def ordered_json(part: Schema) -> str:
            return f"%json {json.dumps(part | {'x-guidance': JSON_OPTIONS | {'lenient': lenient}})}"

        def in_notation(notation: Notation, json_rule: ValueRule, budget: Budget) -> str:
            options = StringOptions(lenient, self._can_start)

            def value_rule(part: Schema) -> str:
                if isinstance(notation, TaggedNotation):
                    return f"%lark {{\n{TaggedRuleWriter(part, notation, json_rule, budget, options).rules()}\n}}"
                return f"%lark {{\n{LiteralRuleWriter(part, notation, budget, options).rules()}\n}}"

            return source_with(value_rule)

        def in_any_order(depth: int, budget: Budget, checks_leaves: bool = False) -> str:
            def unordered_json(part: Schema) -> str:
                rules = any_order.RuleWriter(part, ordered_json, budget, checks_leaves).rules(depth)
                return f"%lark {{\n{SKIP_WHITESPACE}\n{rules}\n}}"

            source = in_notation(notation, unordered_json, budget) if notation else source_with(unordered_json)
            try:
                return self._verified(source, lenient)
            except GrammarError as error:
                # A leaf that no value passes is rare, and a check costs ten times what a leaf does.
                if any_order.UNSATISFIABLE in str(error) and not checks_leaves:
                    return in_any_order(depth, budget, checks_leaves=True)
                raise

        # Our own rules take it for granted that the schema is well formed, and that it can be enforced.
        if notation:
            as_json = f"start: {ordered_json(schema)}"
            if not _is_sound(as_json, lenient):
                self._verified(as_json, lenient)  # which names the cause
            with contextlib.suppress(GrammarError, OverBudgetError):
                return in_any_order(any_order.MAX_DEPTH, Budget(allowance))
            try:
                return self._verified(in_notation(notation, ordered_json, Budget(allowance + FOR_A_REQUEST)), lenient)
            except OverBudgetError:
                raise GrammarError("the schema is too large for this model's chat format") from None

        in_order = source_with(ordered_json)
        if has_an_order(schema) and _is_sound(in_order, lenient):
            for depth in (any_order.MAX_DEPTH, 1):  # every object, or else the arguments themselves
                with contextlib.suppress(GrammarError, OverBudgetError):
                    return in_any_order(depth, Budget(allowance))
        return self._verified(in_order, lenient)

    def _verified(self, source: str, lenient: bool = False) -> str:
        # It has no compiled form to hand over, so this is a trial: what passes is safe for the matcher to repeat.
        trial = LLMatcher(self._tokenizer, source, log_level=0, limits=LIMITS)
        LlGuidanceMatcher(trial).allowed()
        if not lenient and (warnings := trial.get_grammar_warnings()):
            raise GrammarError(warnings[0])
        return source

    def _can_start(self, source: str) -> bool:
        with contextlib.suppress(GrammarError):
            return bool(self._verified(f"{NO_FORCING}\n{source}", lenient=True))
        return False

    def load(self, compiled: str) -> LlGuidanceMatcher:
        return LlGuidanceMatcher(LLMatcher(self._tokenizer, compiled, log_level=0, limits=LIMITS))

    def _structural_tag(self, layout: Any) -> str:
        _require_only(layout, "triggered_tags", "triggers", "tags")
        tags = []
        for tag in layout["tags"]:
            _require_only({"type": "tag"} | tag, "tag", "begin", "content", "end")
            _require_only(tag["content"], "json_schema", "json_schema")
            trigger = next((trigger for trigger in layout["triggers"] if tag["begin"].startswith(trigger)), None)
            if not trigger:
                raise GrammarError(f"the tag {tag['begin']!r} begins with none of the triggers")
            schema = _schema(tag["content"]["json_schema"])
            tags.append(StructTag(trigger=trigger, begin=tag["begin"], grammar=schema, end=tag["end"]))
        return StructTag.to_grammar(tags, assume_special=False)


def _is_sound(source: str, lenient: bool) -> bool:
    """This is far quicker than a trial, as it needs no vocabulary."""
    failed, warnings = LLMatcher.validate_grammar_with_warnings(source, limits=LIMITS)
    return not failed and (lenient or not warnings)


def _lark(rules: EbnfRules) -> str:
    """Its lexer is greedy, and never backs up. So a lexeme is either the whole output, or one character."""
    prefix = "RULE" if is_regular(rules) else "rule"
    names = {name: f"{prefix}_{number}" for number, name in enumerate(rules)}
    bodies = (write_rule(rule, lambda node: f"/{character_class(node)}/", names.__getitem__) for rule in rules.values())
    return "\n".join([f"start: {names['root']}", *map("{}: {}".format, names.values(), bodies)])


def _schema(given: Any) -> Schema:
    return read_schema(given) | {"x-guidance": JSON_OPTIONS}


def _require_only(part: Any, kind: str, *fields: str) -> None:
    other = [name for name, value in part.items() if value and name not in ("type", *fields)]
    if part.get("type") != kind or other:
        feature = part.get("type") if part.get("type") != kind else other[0]
        raise GrammarError(f"{feature} in a structural tag needs guided_decoding_backend xgrammar")
