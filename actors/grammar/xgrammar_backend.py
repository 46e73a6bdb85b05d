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

from ...protocol.constraints import Grammar
from .backend import MAX_WHITESPACE, GrammarError
from .byte_filters import ByteFilter, clean_json_strings, valid_utf8
from .ebnf import character_class, read_ebnf, write_rule
from .keywords import ROOT_COPY, TYPE_OF_KEYWORD, Schema, walk
from .redundancy import RedundantKeywords
from .schema import read_schema

OF_A_STRING = {"minLength": "length", "maxLength": "length", "pattern": "pattern", "format": "format"}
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
DOT = re.compile(r"(\\.|\[(?:\\.|[^]\\])*])|\.")  # outside escapes and classes; xgrammar's would match a line break
LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+: (Warning: )?")


class XGrammarMatcher:
    def __init__(self, inner: xgrammar.GrammarMatcher, filters: dict[ByteFilter, bytes]) -> None:
        self._inner = inner
        self._filters = filters  # each with its state

    def copy(self) -> "XGrammarMatcher":
        return XGrammarMatcher(self._inner.fork(), self._filters)

    def consume(self, token: int) -> None:
        if not self._inner.accept_token(token):
            raise GrammarError(f"token {token} does not fit")
        self._filters = {byte_filter: byte_filter.after(state, token) for byte_filter, state in self._filters.items()}

    def allowed(self) -> NDArray[np.uint8]:
        limits = [byte_filter.allowed(state) for byte_filter, state in self._filters.items()]
        bits = np.empty_like(limits[0])
        self._inner.fill_next_token_bitmask(bits.view(np.int32)[None])
        for limit in limits:
            bits &= limit
        return bits

    def is_complete(self) -> bool:
        return bool(self._inner.is_completed()) and not any(self._filters.values())


class XGrammar:
    def __init__(self, tokens: list[bytes], end_tokens: tuple[int, ...]) -> None:
        self._info = xgrammar.TokenizerInfo(tokens, stop_token_ids=list(end_tokens))
        self._utf8 = ByteFilter(tokens, valid_utf8, b"")
        self._strings = ByteFilter(tokens, clean_json_strings, b"", b'"')

    def compile(self, grammar: Grammar) -> str:
        compiler = xgrammar.GrammarCompiler(self._info, max_threads=1, cache_enabled=False)
        with _warnings_as_errors():
            match grammar.kind:
                case "json":
                    schema = json.dumps(_schema(json.loads(grammar.text)))
                    compiled = compiler.compile_json_schema(
                        schema, strict_mode=False, max_whitespace_cnt=MAX_WHITESPACE
                    )
                case "regex":
                    compiled = compiler.compile_regex(DOT.sub(lambda match: match[1] or r"[^\n]", grammar.text))
                case "choice":
                    choices = (json.dumps(choice, ensure_ascii=False) for choice in json.loads(grammar.text))
                    compiled = compiler.compile_grammar("root ::= " + " | ".join(choices))
                case "ebnf":
                    compiled = compiler.compile_grammar(_ebnf(grammar.text))
                case "structural_tag":
                    tag = {"type": "structural_tag", "format": _tag(json.loads(grammar.text))}
                    compiled = compiler.compile_structural_tag(json.dumps(tag))
        return f"{grammar.kind} {compiled.serialize_json()}"

    def load(self, compiled: str) -> XGrammarMatcher:
        kind, _, serialised = compiled.partition(" ")
        inner = xgrammar.GrammarMatcher(xgrammar.CompiledGrammar.deserialize_json(serialised, self._info))
        return XGrammarMatcher(inner, {self._utf8: b""} | ({self._strings: b""} if kind == "json" else {}))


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


def _ebnf(text: str) -> str:
    rules = read_ebnf(text)
    names = {name: "root" if name == "root" else f"rule_{number}" for number, name in enumerate(rules)}
    bodies = (write_rule(rule, character_class, names.__getitem__) for rule in rules.values())
    return "\n".join(map("{} ::= {}".format, names.values(), bodies))


def _tag(part: Any) -> Any:
    """A structural tag, with its schemas and grammars checked like any other."""
    if isinstance(part, list):
        return list(map(_tag, part))
    if not isinstance(part, dict):
        return part
    if part.get("type") == "json_schema":
        schema = _schema(part["json_schema"])
        # Amid free text no filter can tell where a string is. A pattern is slower, but keeps control characters out.
        for bounded in [each for each in walk(schema) if each.keys() & {"minLength", "maxLength"}]:
            bounded["pattern"] = f"^.{{{int(bounded.pop('minLength', 0))},{bounded.pop('maxLength', '')}}}$"
        return part | {"json_schema": schema, "max_whitespace_cnt": MAX_WHITESPACE}
    if part.get("type") == "grammar":
        return part | {"grammar": _ebnf(part["grammar"])}
    return {name: _tag(inner) for name, inner in part.items()}


def _schema(given: Any) -> Schema:
    schema = read_schema(given)
    redundant = RedundantKeywords(schema)
    for part in filter(_unenforced, walk(schema)):
        redundant.drop(part, [*TYPE_OF_KEYWORD, "allOf", "anyOf"])
        if part.keys() & STANDS_ALONE:
            redundant.drop(part, ["type"])
    parts = list(walk(schema))
    if any("oneOf" in part for part in parts):  # have its branches shown to be apart before they are narrowed
        xgrammar.Grammar.from_json_schema(json.dumps(schema), strict_mode=False)
    for part in parts:
        if problem := _unenforced(part):
            raise GrammarError(f"xgrammar would not enforce {problem}; simplify the schema, or use llguidance")
        # Else a listed name, spelled with an escape, could stand again with any value. A narrower output is valid.
        if part.get("properties") and not part.get("patternProperties"):
            part["additionalProperties"] = False
        if part.get("$ref") == ROOT_COPY:  # its masks for a copy differ, and a seed's tokens would too
            part["$ref"] = "#"
    return schema


def _unenforced(part: Schema) -> str | None:
    typed = sorted(part.keys() & TYPE_OF_KEYWORD.keys())
    alone = [keyword for keyword in STANDS_ALONE if keyword in part]
    kinds = part.get("type", [])
    kinds = set(kinds) if isinstance(kinds, list) else {kinds}
    values = [part["const"]] if "const" in part else part.get("enum", [])
    if values and all(KINDS[type(value)] in kinds or (type(value) is int and "number" in kinds) for value in values):
        kinds = set()  # the type says nothing more
    if alone and (others := alone[1:] + typed + (["type"] if kinds else [])):
        return f"{others[0]} beside {alone[0]}"
    is_an_object = "properties" in part and set(typed) <= {"properties", "required", "additionalProperties"}
    if typed and not kinds and not is_an_object:
        return f"{typed[0]} without a type"
    if len(strings := {OF_A_STRING[keyword] for keyword in typed if keyword in OF_A_STRING}) > 1:
        return f"a string's {' and '.join(sorted(strings))} together"
    if "format" in part and part["format"] not in FORMATS:
        return f"the format {part['format']!r}"
    if missing := [name for name in part.get("required", []) if name not in part.get("properties", {})]:
        return f"required {missing[0]!r}, which is not among the properties"
    if "properties" in part and "patternProperties" in part:
        return "patternProperties beside properties"
    return None
