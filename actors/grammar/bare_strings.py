"""Lark terminals for the strings that a schema allows, where they stand without JSON's quotes and escapes.

llguidance enforces lengths, patterns and formats only on JSON strings, so they are spelled out here.
"""

import re
from dataclasses import dataclass

from llguidance import regex_to_lark

from ...protocol.formats.delimited import lark_literal
from .backend import GrammarError
from .keywords import Schema

ANY_CHARACTER = "(?s:.)"
ANY_TEXT = "(?s:.*)"
MAX_CHEAP_LENGTH = 32

_DATE = (
    r"[0-9]{4}-((0[13578]|1[02])-(0[1-9]|[12][0-9]|3[01])|(0[469]|11)-(0[1-9]|[12][0-9]|30)|02-(0[1-9]|1[0-9]|2[0-8]))"
    r"|([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29"
)
_HOURS_AND_MINUTES = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS_AND_MINUTES}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_HOURS_AND_MINUTES})"
_CLOCK_DURATION = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_CALENDAR_DURATION = "([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_URI_TEXT = rf"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _ipv6_groups(fewest: int, most: int) -> str:
    if not most:
        return ""
    groups = f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{{max(fewest - 1, 0)},{most - 1}}}"
    return groups if fewest else f"({groups})?"


FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "duration": f"P({_CALENDAR_DURATION}({_CLOCK_DURATION})?|{_CLOCK_DURATION}|[0-9]+W)",
    "email": rf"[a-zA-Z0-9_%+'-]+(\.[a-zA-Z0-9_%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([_ipv6_groups(8, 8), *(f"{_ipv6_groups(n, n)}::{_ipv6_groups(0, 7 - n)}" for n in range(8))]),
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": f"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
}

_PATTERN_PIECE = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|.", re.DOTALL)  # an escape, a class, or one character


def lark_regex(pattern: str) -> str:
    # In a schema's pattern, as in JavaScript, \d and \w are only ASCII.
    return f"/{regex_to_lark(pattern, 'dw')}/"


@dataclass(frozen=True)
class StringLimits:
    shortest: int
    longest: int | None
    patterns: tuple[str, ...]  # as Lark terminals, each for the whole string

    @property
    def is_free(self) -> bool:
        return not (self.shortest or self.patterns) and self.longest is None

    @property
    def is_possible(self) -> bool:
        return self.longest is None or self.shortest <= self.longest

    @property
    def is_surely_cheap(self) -> bool:
        """llguidance explores an intersection of terminals state by state, and gives up on a large one."""
        return not self.patterns and self.shortest <= MAX_CHEAP_LENGTH

    def made_of(self, character: str) -> str:
        """Returns the terminal for the strings that consist of such characters."""
        return " & ".join([_repeated(character, self.shortest, self.longest), *self.patterns])

    def ended_by(self, marker: str) -> str:
        """Returns the terminal for a string and the marker that ends it. With a `longest`, it must be lazy."""
        ending = lark_literal(marker)
        without_marker = f"~(/{ANY_TEXT}/ {ending} /{ANY_TEXT}/)"
        # A marker that begins before the string is long enough lies within so many characters.
        head = self.shortest + len(marker)
        if self.patterns or self.longest is None or self.longest <= head:
            return f"({self.made_of(ANY_CHARACTER)} & {without_marker}) {ending}"
        # Beyond them, the lazy lexeme ends at the first marker by itself, and so needs no intersection.
        short = f"({_repeated(ANY_CHARACTER, self.shortest, head)} & {without_marker})"
        start = f"({_repeated(ANY_CHARACTER, head, head)} & {without_marker})"
        return f"({short} | {start} {_repeated(ANY_CHARACTER, 0, self.longest - head)}) {ending}"


def string_limits(parts: list[Schema], lenient: bool) -> StringLimits:
    """Returns what all these schemas ask of a string. If `lenient`, an unknown format is passed over."""
    patterns = []
    for part in parts:
        if "pattern" in part:
            patterns.append(lark_regex(_for_whole_text(part["pattern"])))
        if part.get("format") in FORMATS:
            patterns.append(lark_regex(FORMATS[part["format"]]))
        elif "format" in part and not lenient:
            raise GrammarError(f"the format {part['format']} cannot be enforced in this model's chat format")
    return StringLimits(
        shortest=max((int(part.get("minLength", 0)) for part in parts), default=0),
        longest=min((int(part["maxLength"]) for part in parts if "maxLength" in part), default=None),
        patterns=tuple(patterns),
    )


def _repeated(character: str, fewest: int, most: int | None) -> str:
    return lark_regex(f"{character}{{{fewest},{'' if most is None else most}}}")


def _for_whole_text(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, unless it is anchored. A terminal matches all of it."""
    branches: list[list[str]] = [[]]
    depth = 0
    for piece in _PATTERN_PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(piece)

    whole = []
    for pieces in branches:
        pieces = pieces[1:] if pieces[:1] == ["^"] else [ANY_TEXT, *pieces]
        pieces = pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, ANY_TEXT]
        if "^" in pieces or "$" in pieces:
            raise GrammarError("a pattern with ^ or $ inside a group cannot be enforced in this model's chat format")
        whole.append("".join(pieces))
    return "|".join(whole)
