"""A second opinion, around either back end.

Both approximate some of JSON Schema: they round large numbers, or take the 31st of February for a date. So a finished
output must also pass an independent validator before it may stop.
"""

import json
import re
from decimal import Decimal
from typing import Any

import jsonschema
import numpy as np
from numpy.typing import NDArray

from ...protocol.constraints import Grammar
from ..output.token_bytes import Spelling
from .backend import Backend, GrammarError, Matcher
from .dialects import Validator, translate

FORMATS = jsonschema.FormatChecker(["date", "ipv4", "ipv6", "uuid"])


# As floats, 0.3 is no multiple of 0.1.
EXACT = json.JSONDecoder(
    parse_float=lambda digits: int(n) if (n := Decimal(digits)) == n.to_integral() and n.adjusted() < 400 else n
)


class CheckedMatcher:
    def __init__(self, inner: Matcher, validator: Any, spelling: Spelling, text: bytes = b"") -> None:
        self._inner = inner
        self._validator = validator
        self._spelling = spelling
        self._text = bytearray(text)

    def copy(self) -> "CheckedMatcher":
        return CheckedMatcher(self._inner.copy(), self._validator, self._spelling, bytes(self._text))

    def consume(self, token: int) -> None:
        self._inner.consume(token)
        self._text += self._spelling.token_bytes(token, True)

    def allowed(self) -> NDArray[np.uint8]:
        return self._inner.allowed()

    def is_complete(self) -> bool:
        if not self._inner.is_complete():
            return False
        try:
            value, _ = EXACT.raw_decode(self._text.decode().lstrip())  # a call's arguments have an ending after them
            self._validator.validate(value)
        except jsonschema.ValidationError as error:
            raise GrammarError(f"the back end let through a value that breaks the schema's {error.validator}") from None
        except ValueError:
            raise GrammarError("the back end let through text that is not JSON") from None
        except (re.error, ArithmeticError, RecursionError, TypeError, AttributeError):
            pass  # a dialect that only the back end reads
        return True


class Checked:
    def __init__(self, inner: Backend, spelling: Spelling) -> None:
        self._inner = inner
        self._spelling = spelling

    def compile(self, grammar: Grammar) -> str:
        if grammar.kind == "structural_tag":
            self._check_tag(grammar.text)
        # Compact JSON has no line break in it.
        return f"{grammar.text if grammar.kind == 'json' else ''}\n{self._inner.compile(grammar)}"

    def load(self, compiled: str) -> Matcher:
        schema, _, compiled = compiled.partition("\n")
        matcher = self._inner.load(compiled)
        return self.check(matcher, schema) if schema else matcher

    def check(self, matcher: Matcher, schema: str) -> Matcher:
        # Translated, it has no reference that could be fetched. It still has what `read_schema` took for needless.
        validator = Validator(translate(EXACT.decode(schema)), format_checker=FORMATS)
        return CheckedMatcher(matcher, validator, self._spelling)

    def _check_tag(self, text: str) -> None:
        layout = json.loads(text)
        if layout.get("type") != "triggered_tags":
            return
        for trigger in layout["triggers"]:
            if not any(tag["begin"].startswith(trigger) for tag in layout["tags"]):
                raise GrammarError(f"no tag begins with the trigger {trigger!r}")
        for special in self._spelling.special_texts:
            if any(special in tag["begin"] or special in tag["end"] for tag in layout["tags"]):
                raise GrammarError(f"{special} is a special token, and grammars govern only text")
