"""xgrammar. It passes over what it cannot enforce, sometimes without a word, so we look first."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import xgrammar
from numpy.typing import NDArray
from tokenizers import Tokenizer

from ...protocol.grammar import Vocabulary
from ...protocol.messages import Grammar
from ..spelling import Spelling
from .backend import MOST_WHITESPACE, GrammarError
from .ebnf import check_ebnf
from .schema import Schema, read_schema, walk
from .utf8 import Utf8Masks

OF_A_TYPE = {
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format"),
    *("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    *("properties", "patternProperties", "additionalProperties", "required", "minProperties", "maxProperties"),
}
# Beside one of these, xgrammar reads no other keyword.
STANDS_ALONE = ("$ref", "const", "enum", "anyOf", "oneOf", "allOf")
FORMATS = {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
KINDS = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+: (Warning: )?")


class XGrammarMatcher:
    def __init__(self, inner: xgrammar.GrammarMatcher, utf8: Utf8Masks, begun: bytes = b"") -> None:
        self._inner, self._utf8, self._begun = inner, utf8, begun

    def copy(self) -> "XGrammarMatcher":
        return XGrammarMatcher(self._inner.fork(), self._utf8, self._begun)

    def consume(self, token: int) -> None:
        if not self._inner.accept_token(token):
            raise GrammarError(f"token {token} does not fit")
        self._begun = self._utf8.after(self._begun, token)

    def allowed(self) -> NDArray[np.uint8]:
        valid = self._utf8.allowed(self._begun)
        bits = np.empty_like(valid)
        self._inner.fill_next_token_bitmask(bits.view(np.int32)[None])
        return bits & valid

    def is_complete(self) -> bool:
        return bool(self._inner.is_completed()) and not self._begun


class XGrammar:
    def __init__(self, vocabulary: Vocabulary) -> None:
        spelling = Spelling(Tokenizer.from_str(vocabulary.tokenizer))
        tokens = [spelling.token_bytes(token, True) for token in range(vocabulary.size)]
        self._info = xgrammar.TokenizerInfo(tokens, stop_token_ids=list(vocabulary.end_tokens))
        self._utf8 = Utf8Masks(tokens)

    def compile(self, grammar: Grammar) -> str:
        compiler = xgrammar.GrammarCompiler(self._info, max_threads=1, cache_enabled=False)
        with _warnings_as_errors():
            match grammar.kind:
                case "json":
                    schema = json.dumps(_schema(json.loads(grammar.text)))
                    compiled = compiler.compile_json_schema(
                        schema, strict_mode=False, max_whitespace_cnt=MOST_WHITESPACE
                    )
                case "regex":
                    compiled = compiler.compile_regex(grammar.text)
                case "choice":
                    choices = (json.dumps(choice, ensure_ascii=False) for choice in json.loads(grammar.text))
                    compiled = compiler.compile_grammar("root ::= " + " | ".join(choices))
                case "ebnf":
                    check_ebnf(grammar.text)
                    compiled = compiler.compile_grammar(grammar.text)
                case "structural_tag":
                    tag = {"type": "structural_tag", "format": _tag(json.loads(grammar.text))}
                    compiled = compiler.compile_structural_tag(json.dumps(tag))
        return str(compiled.serialize_json())

    def load(self, compiled: str) -> XGrammarMatcher:
        grammar = xgrammar.CompiledGrammar.deserialize_json(compiled, self._info)
        return XGrammarMatcher(xgrammar.GrammarMatcher(grammar), self._utf8)


@contextlib.contextmanager
def _warnings_as_errors() -> Iterator[None]:
    """Its native code writes to stderr when it ignores a keyword."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield
        except RuntimeError as error:
            raise GrammarError(LOG_PREFIX.sub("", str(error))) from None
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        if warning := next((line for line in log if "Warning: " in line), None):
            raise GrammarError(f"xgrammar would not enforce it ({LOG_PREFIX.sub('', warning).strip()})")


def _tag(part: Any) -> Any:
    """A structural tag, with its schemas and grammars checked like any other."""
    if isinstance(part, list):
        return list(map(_tag, part))
    if not isinstance(part, dict):
        return part
    if part.get("type") == "json_schema":
        return part | {"json_schema": _schema(part["json_schema"]), "max_whitespace_cnt": MOST_WHITESPACE}
    if part.get("type") == "grammar":
        check_ebnf(part["grammar"])
    return {name: _tag(inner) for name, inner in part.items()}


def _schema(given: Any) -> Schema:
    schema = read_schema(given)
    for part in list(walk(schema)):
        if problem := _unenforced(part):
            raise GrammarError(f"xgrammar would not enforce {problem}; simplify the schema, or use llguidance")
        # Two places where it would let through too much. Narrower ones are still valid.
        if part.keys() & {"minLength", "maxLength"}:  # raw control characters
            part["pattern"] = f"^.{{{int(part.pop('minLength', 0))},{part.pop('maxLength', '')}}}$"
        if part.get("properties") and not part.get("patternProperties"):  # a listed name, spelled with an escape
            part["additionalProperties"] = False
    return schema


def _unenforced(part: Schema) -> str | None:
    typed, alone = sorted(part.keys() & OF_A_TYPE), [keyword for keyword in STANDS_ALONE if keyword in part]
    kinds = part.get("type", [])
    kinds = set(kinds) if isinstance(kinds, list) else {kinds}
    values = [part["const"]] if "const" in part else part.get("enum", [])
    if values and all(KINDS[type(value)] in kinds or (type(value) is int and "number" in kinds) for value in values):
        kinds = set()  # the type says nothing more
    if alone and (others := alone[1:] + typed + (["type"] if kinds else [])):
        return f"{others[0]} beside {alone[0]}"
    if (
        typed
        and not kinds
        and not (set(typed) <= {"properties", "required", "additionalProperties"} and "properties" in part)
    ):
        return f"{typed[0]} without a type"
    if (
        len(
            strings := {
                "length" if "Length" in k else k for k in typed if k in ("minLength", "maxLength", "pattern", "format")
            }
        )
        > 1
    ):
        return f"a string's {' and '.join(sorted(strings))} together"
    if "format" in part and part["format"] not in FORMATS:
        return f"the format {part['format']!r}"
    if missing := [name for name in part.get("required", []) if name not in part.get("properties", {})]:
        return f"required {missing[0]!r}, which is not among the properties"
    if "additionalItems" in part or ("properties" in part and "patternProperties" in part):
        return "additionalItems" if "additionalItems" in part else "patternProperties beside properties"
    return None
