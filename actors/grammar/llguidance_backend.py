"""llguidance, the default. It refuses what it cannot enforce by itself."""

import json
from typing import Any

import llguidance
import numpy as np
from llguidance import LLMatcher, StructTag
from llguidance.gbnf_to_lark import gbnf_to_lark
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ...protocol.grammar import Vocabulary
from ...protocol.messages import Grammar
from .backend import MOST_WHITESPACE, GrammarError
from .ebnf import check_ebnf
from .schema import Schema, read_schema

JSON_OPTIONS = {
    "whitespace_pattern": rf"[\x20\x0A\x09]{{1,{MOST_WHITESPACE}}}",
    # Else "\u0061" could stand as an additional property, and override the property "a".
    "json_allow_general_unicode_escapes": False,
}
LIMITS = llguidance.LLParserLimits(verbose_errors=False)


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
            raise GrammarError(self._inner.get_error())


class LlGuidance:
    def __init__(self, vocabulary: Vocabulary) -> None:
        # Gemma 3's tokenizer has a token that its text models lack.
        size = max(vocabulary.size, Tokenizer.from_str(vocabulary.tokenizer).get_vocab_size())
        self._tokenizer = llguidance.LLTokenizer(vocabulary.tokenizer, size, list(vocabulary.end_tokens))

    def compile(self, grammar: Grammar) -> str:
        match grammar.kind:
            case "json":
                source = LLMatcher.grammar_from_json_schema(_schema(json.loads(grammar.text)))
            case "regex":
                source = LLMatcher.grammar_from_regex(grammar.text)
            case "choice":
                source = llguidance.grammar_from("choice", grammar.text)
            case "ebnf":
                check_ebnf(grammar.text)
                source = gbnf_to_lark(grammar.text)
            case "structural_tag":
                source = self._tags(json.loads(grammar.text))
        # It has no compiled form to hand over, so this is a trial: what passes is safe for the matcher to repeat.
        trial = LLMatcher(self._tokenizer, source, log_level=0, limits=LIMITS)
        LlGuidanceMatcher(trial).allowed()
        if warnings := trial.get_grammar_warnings():
            raise GrammarError(warnings[0])
        return source

    def load(self, compiled: str) -> LlGuidanceMatcher:
        return LlGuidanceMatcher(LLMatcher(self._tokenizer, compiled, log_level=0, limits=LIMITS))

    def _tags(self, layout: Any) -> str:
        _plain(layout, "triggered_tags", "triggers", "tags")
        tags = []
        for tag in layout["tags"]:
            _plain({"type": "tag"} | tag, "tag", "begin", "content", "end")
            _plain(tag["content"], "json_schema", "json_schema")
            trigger = next((trigger for trigger in layout["triggers"] if tag["begin"].startswith(trigger)), None)
            if not trigger:
                raise GrammarError(f"the tag {tag['begin']!r} begins with none of the triggers")
            schema = _schema(tag["content"]["json_schema"])
            tags.append(StructTag(trigger=trigger, begin=tag["begin"], grammar=schema, end=tag["end"]))
        return StructTag.to_grammar(tags, assume_special=all(self._is_special(tag.trigger) for tag in tags))

    def _is_special(self, text: str) -> bool:
        tokens = self._tokenizer.tokenize_str(text, parse_special=True)
        return len(tokens) == 1 and self._tokenizer.is_special_token(tokens[0])


def _schema(given: Any) -> Schema:
    return read_schema(given) | {"x-guidance": JSON_OPTIONS}


def _plain(part: Any, kind: str, *fields: str) -> None:
    other = [name for name, value in part.items() if value and name not in ("type", *fields)]
    if part.get("type") != kind or other:
        feature = part.get("type") if part.get("type") != kind else other[0]
        raise GrammarError(f"{feature} in a structural tag needs guided_decoding_backend xgrammar")
