"""Validation of a finished output against its schema, around either back end.

Both approximate some of JSON Schema: they round large numbers, or take the 31st of February for a date. So a finished
output must also pass an independent validator before it may stop.
"""

import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import jsonschema
import numpy as np
from numpy.typing import NDArray

from ...protocol.constraints import Grammar
from ..output.token_bytes import TokenDecoder
from .backend import Backend, GrammarError, Matcher
from .dialects import Validator, translate

CHECKED_FORMATS = jsonschema.FormatChecker(["date", "ipv4", "ipv6", "uuid"])


def _exact_number(digits: str) -> int | Decimal:
    """As floats, 0.3 would be no multiple of 0.1."""
    number = Decimal(digits)
    is_small_integer = number == number.to_integral() and number.adjusted() < 400
    return int(number) if is_small_integer else number


EXACT_JSON = json.JSONDecoder(parse_float=_exact_number)


class ValidatingMatcher:
    def __init__(
        self, inner: Matcher, validator: Any, decoder: TokenDecoder, as_json: Callable[[str], str], text: bytes = b""
    ) -> None:
        """`as_json` converts the output, for a chat format that does not write arguments as JSON."""
        self._inner = inner
        self._validator = validator
        self._decoder = decoder
        self._as_json = as_json
        self._text = bytearray(text)

    def copy(self) -> "ValidatingMatcher":
        return ValidatingMatcher(self._inner.copy(), self._validator, self._decoder, self._as_json, bytes(self._text))

    def consume(self, token: int) -> None:
        self._inner.consume(token)
        self._text += self._decoder.token_bytes(token, True)

    def allowed(self) -> NDArray[np.uint8]:
        return self._inner.allowed()

    def is_complete(self) -> bool:
        if not self._inner.is_complete():
            return False
        try:
            text = self._as_json(self._text.decode())
            value, _ = EXACT_JSON.raw_decode(text.lstrip())  # a call's arguments have an ending after them
            self._validator.validate(value)
        except jsonschema.ValidationError as error:
            raise GrammarError(f"the back end let through a value that breaks the schema's {error.validator}") from None
        except ValueError:
            raise GrammarError("the back end let through text that is not JSON") from None
        except (re.error, ArithmeticError, RecursionError, TypeError, AttributeError):
            pass  # a dialect that only the back end reads
        return True


class ValidatingBackend:
    def __init__(self, inner: Backend, decoder: TokenDecoder) -> None:
        self._inner = inner
        self._decoder = decoder

    def compile(self, grammar: Grammar) -> str:
        if grammar.kind == "structural_tag":
            self._check_tag(grammar.text)
        # Compact JSON has no line break in it.
        return f"{grammar.text if grammar.kind == 'json' else ''}\n{self._inner.compile(grammar)}"

    def load(self, compiled: str) -> Matcher:
        schema, _, compiled = compiled.partition("\n")
        matcher = self._inner.load(compiled)
        return self.validating(matcher, schema) if schema else matcher

    def validating(self, matcher: Matcher, schema: str, as_json: Callable[[str], str] = str) -> Matcher:
        # Translated, it has no reference that could be fetched. It still has what `read_schema` dropped as redundant.
        validator = Validator(translate(EXACT_JSON.decode(schema)), format_checker=CHECKED_FORMATS)
        return ValidatingMatcher(matcher, validator, self._decoder, as_json)

    def _check_tag(self, text: str) -> None:
        layout = json.loads(text)
        if layout.get("type") != "triggered_tags":
            return
        for trigger in layout["triggers"]:
            if not any(tag["begin"].startswith(trigger) for tag in layout["tags"]):
                raise GrammarError(f"no tag begins with the trigger {trigger!r}")
        for special in self._decoder.special_texts:
            if any(special in tag["begin"] or special in tag["end"] for tag in layout["tags"]):
                raise GrammarError(f"{special} is a special token, and grammars govern only text")
