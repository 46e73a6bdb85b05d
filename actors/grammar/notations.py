"""Lark rules for a tool's arguments in a notation other than JSON.

Unions, arrays and the order of properties work as they do for JSON. The punctuation, the strings and the words differ.
llguidance's lexer is greedy and never backs up, so a string is one lexeme together with the text that ends it.
"""

import contextlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from ...protocol.formats.delimited import lark_literal
from ...protocol.formats.literal_arguments import ESCAPE, PYTHON, PYTHON_WORDS, LiteralNotation, ObjectNotation
from ...protocol.formats.tagged_arguments import TaggedNotation
from .any_order import COMBINING, MAX_DEPTH, Parts, Punctuation, RuleWriter, TooIntricateError, about_scalars, types_of
from .backend import GrammarError
from .bare_strings import StringLimits, lark_regex, string_limits
from .budget import Budget
from .dialects import Validator
from .keywords import OF_A_STRING, Schema, standalone
from .locations import Location, listed_names, required_names, schema_inside

ONLY_CONTAINERS: Schema = {"type": ["object", "array"]}
JSON_WORDS = {"boolean": ("true", "false"), "null": ("null",)}
PYTHON_WORD_FOR = {json_word: python_word for python_word, json_word in PYTHON_WORDS.items()}


class StringOptions(NamedTuple):
    lenient: bool  # a format that is not known is passed over
    can_start: Callable[[str], bool]  # whether llguidance can compute the first mask of a grammar


class LiteralRuleWriter(RuleWriter):
    """For a `LiteralNotation`."""

    def __init__(self, root: Schema, notation: LiteralNotation, budget: Budget, options: StringOptions) -> None:
        compact = {"x-guidance": {"whitespace_flexible": False, "lenient": options.lenient}}
        super().__init__(root, lambda leaf: f"%json {json.dumps(leaf | compact)}", budget, checks_leaves=True)
        self._notation = notation
        self._options = options
        self._lexemes: dict[str, str] = {}
        self._terminals: dict[str, str] = {}
        self._comma = self._spaced(",")
        self._for_objects = self._literal_punctuation(notation.objects)
        self._for_arguments = self._literal_punctuation(notation.arguments)

    def rules(self, depth: int = MAX_DEPTH) -> str:
        # The arguments get rules of their own, as an object within them may have the same schema but other brackets.
        top = self._locations.top
        objects = [self._any_object(parts, top, MAX_DEPTH) for parts in self._union_branches([self._root])]
        arguments = self._either(objects)
        if not arguments:
            raise GrammarError("the schema allows no arguments that this model's chat format can write")
        return "\n".join([f"start: {arguments}", *self._lines])

    def _union_branches(self, schemas: list[Any]) -> list[Parts]:
        try:
            return self._all_of(schemas)
        except TooIntricateError:
            raise GrammarError("the schema's unions are too intricate for this model's chat format") from None

    def _value(self, schemas: list[Any], location: Location, depth: int) -> str | None:
        if not depth:
            raise GrammarError(f"the schema is nested more than {MAX_DEPTH} deep")
        return self._any_of(self._union_branches(schemas), location, depth)

    def _by_type(self, parts: Parts, location: Location, depth: int) -> str | None:
        if (listed := self._listed_values(parts)) is not None:
            return self._either([self._spellings(value) for value in listed])
        types = types_of(parts)
        bodies = [self._number(parts), *(self._word(word) for word in _words(types))]
        if "string" in types:
            bodies += [self._string(parts, quote) for quote in self._notation.quotes]
        if "object" in types:
            bodies.append(self._any_object(parts, location, depth))
        if "array" in types:
            bodies.append(self._array(parts, location, depth))
        return self._either(bodies)

    # Objects.

    def _punctuation(self, depth: int) -> Punctuation:
        return self._for_arguments if depth == MAX_DEPTH else self._for_objects

    def _literal_punctuation(self, notation: ObjectNotation) -> Punctuation:
        def name(text: str) -> str:
            if notation.is_bare(text):
                return lark_literal(text)
            spellings = self._spellings(text)
            if not spellings:
                raise GrammarError(f"this model's chat format cannot write the name {text!r}")
            return f"({spellings})"

        quoted = "|".join(rf"{quote}[^{quote}\\\x00-\x1F]*{quote}" for quote in self._notation.quotes)
        return Punctuation(
            opening=lark_literal(notation.opening),
            name=name,
            any_name=lark_regex(notation.bare_name or quoted),
            colon=self._spaced(notation.after_name),
            comma=self._comma,
            closing=lark_literal(notation.closing),
        )

    def _any_object(self, parts: Parts, location: Location, depth: int) -> str | None:
        return self._object(parts, location, depth) or self._object_in_order(parts, location, depth)

    def _object_in_order(self, parts: Parts, location: Location, depth: int) -> str | None:
        """For an object that is beyond the rules for any order. It gets only the properties that it lists."""
        for keyword in ("patternProperties", "minProperties", "maxProperties"):
            if any(part.get(keyword) not in (None, {}) for part in parts):
                raise GrammarError(f"this {keyword} cannot be enforced in this model's chat format")
        punctuation = self._punctuation(depth)
        required = set(required_names(parts))
        described = [name for part in parts for name in part.get("properties", {})]
        # The rest of the object from some property on: if none came before it, and if one did.
        as_first = as_later = punctuation.closing
        for name in reversed(dict.fromkeys([*described, *listed_names(parts)])):
            value = self._value_inside(parts, location, name, depth)
            if not value and name in required:
                return None
            if not value:
                continue
            member = self._rule(f"{punctuation.name(name)} {punctuation.colon} {value} {as_later}")
            with_comma = f"{punctuation.comma} {member}"
            as_first = self._rule(member if name in required else f"{member} | {as_first}")
            as_later = self._rule(with_comma if name in required else f"{with_comma} | {as_later}")
        return f"{punctuation.opening} {as_first}"

    # Scalars.

    def _listed_values(self, parts: Parts) -> list[Any] | None:
        """Returns the values of an `enum` or `const` that pass the other keywords too, or None if there is neither."""
        listing = next((part for part in parts if part.keys() & {"const", "enum"}), None)
        if listing is None:
            return None
        values = [listing["const"]] if "const" in listing else listing["enum"]
        # Checking each value against its own list would take quadratic time.
        others = [
            {keyword: part[keyword] for keyword in part.keys() - COMBINING if part[keyword] is not values}
            for part in parts
        ]
        validator = Validator(standalone(self._root, {"allOf": others}))
        return [value for value in values if validator.is_valid(value)]

    def _spellings(self, value: Any) -> str | None:
        """Returns None for a string that the notation cannot write."""
        if value is None or isinstance(value, bool):
            return self._word(json.dumps(value))
        notation = self._notation
        if isinstance(value, str) and not notation.has_escapes and notation.quotes[0] in value:
            return None
        spellings = [notation.write_value(value)]
        if notation.has_escapes and repr(value).isprintable() and "\\U" not in repr(value):
            spellings += [repr(value), json.dumps(value, ensure_ascii=False)]
        return " | ".join(map(lark_literal, dict.fromkeys(spellings)))

    def _word(self, json_word: str) -> str:
        return f'"{json_word}" | "{PYTHON_WORD_FOR[json_word]}"'

    def _number(self, parts: Parts) -> str | None:
        types = sorted(types_of(parts) & {"integer", "number"})
        return self._left_to_json([*map(about_scalars, parts), {"type": types}]) if types else None

    def _string(self, parts: Parts, quote: str) -> str | None:
        if not self._notation.has_escapes:
            return self._bare_string(parts, opening=quote, ending=quote)
        character = rf"[^{quote}\\\x00-\x1F]"
        if not any(part.keys() & OF_A_STRING for part in parts):
            return self._terminal(lark_regex(f"{quote}({character}|{ESCAPE})*{quote}"))
        if quote == '"':
            return self._left_to_json([*map(about_scalars, parts), {"type": "string"}])
        # An escape would throw the limits off. Whatever these quotes cannot hold can be written in the others.
        with contextlib.suppress(GrammarError):
            limits = string_limits(parts, self._options.lenient)
            if limits.is_possible:
                return self._lexeme(quote, f"({limits.made_of(character)}) {lark_literal(quote)}", limits)
        return None

    def _bare_string(self, parts: Parts, opening: str, ending: str) -> str | None:
        limits = string_limits(parts, self._options.lenient)
        if not limits.is_possible:
            return None
        attribute = "" if limits.longest is None else "[lazy]"
        return self._lexeme(opening, limits.ended_by(ending), limits, attribute)

    def _lexeme(self, opening: str, rest: str, limits: StringLimits, attribute: str = "") -> str:
        """A lexeme that is too much for llguidance would fail only once a model got to it, so it is tried here."""
        body = f"{lark_literal(opening)} {rest}"
        if body not in self._lexemes:
            if not limits.is_surely_cheap and not self._options.can_start(f"start: TEXT\nTEXT: {rest}"):
                raise GrammarError("a string's pattern and lengths are too much to enforce in this model's chat format")
            self._lexemes[body] = self._new_name()
            self._add_line(f"{self._lexemes[body]}{attribute}: {self._terminal(body)}")
        return self._lexemes[body]

    def _spaced(self, mark: str) -> str:
        return f"/{mark}{self._notation.space}?/" if self._notation.space else lark_literal(mark)

    def _terminal(self, body: str) -> str:
        if body not in self._terminals:
            self._terminals[body] = self._new_name().upper()
            self._add_line(f"{self._terminals[body]}: {body}")
        return self._terminals[body]


class TaggedRuleWriter(LiteralRuleWriter):
    """For a `TaggedNotation`. An object or an array within an argument is Python, or is left to `json_rule`."""

    def __init__(
        self,
        root: Schema,
        tags: TaggedNotation,
        json_rule: Callable[[Schema], str],
        budget: Budget,
        options: StringOptions,
    ) -> None:
        super().__init__(root, PYTHON, budget, options)
        self._tags = tags
        self._json_rule = json_rule
        self._for_arguments = Punctuation(
            opening="",
            name=self._opening_tag,
            any_name=self._terminal(rf'{lark_literal(tags.before_name)} /[^<>"\n]+/ {lark_literal(tags.after_name)}'),
            colon="",
            comma="",
            closing=lark_literal(tags.closing),
        )

    def _opening_tag(self, name: str) -> str:
        if self._tags.after_name in name:
            raise GrammarError(f"this model's chat format cannot write the name {name!r}")
        return lark_literal(self._tags.before_name + name + self._tags.after_name)

    def _value_inside(self, parts: Parts, location: Location, step: str | int | None, depth: int) -> str | None:
        if depth < MAX_DEPTH:
            return super()._value_inside(parts, location, step, depth)
        schemas = [schema_inside(part, step) for part in parts]
        value = self._argument(schemas, self._locations.inside(location, step))
        return value and f"{value} {lark_literal(self._tags.line_end)}"

    def _argument(self, schemas: list[Any], location: Location) -> str | None:
        """Returns the rule for a value and the tag that ends it."""
        end_tag = self._tags.after_value
        strings: list[str | None] = []
        others: list[str | None] = []
        with_containers: list[Parts] = []
        for parts in self._union_branches(schemas):
            if (listed := self._listed_values(parts)) is not None:
                texts = [value for value in listed if isinstance(value, str) and end_tag not in value]
                strings += [lark_literal(text + end_tag) for text in texts]
                others += [self._listed_argument(value) for value in listed if not isinstance(value, str)]
                continue
            types = types_of(parts)
            if "string" in types:
                strings.append(self._bare_string(parts, opening="", ending=end_tag))
                if string_limits(parts, self._options.lenient).is_free:  # any value is also such a string
                    return strings[-1]
            others += [self._number(parts), *map(self._argument_word, _words(types))]
            if types & {"object", "array"}:
                with_containers.append(parts)
        if with_containers:
            others.append(self._container(with_containers, schemas, location))
        other = self._either(others)
        return self._either([*strings, other and f"{other} {lark_literal(end_tag)}"])

    def _listed_argument(self, value: Any) -> str | None:
        if value is None or isinstance(value, bool):
            return self._argument_word(json.dumps(value))
        return (
            self._spellings(value) if self._tags.has_python_containers else lark_literal(self._tags.write_value(value))
        )

    def _argument_word(self, json_word: str) -> str:
        return self._word(json_word) if self._tags.has_python_words else f'"{json_word}"'

    def _container(self, branches: list[Parts], schemas: list[Any], location: Location) -> str | None:
        if self._tags.has_python_containers:
            return self._any_of([[*parts, ONLY_CONTAINERS] for parts in branches], location, MAX_DEPTH - 1)
        body = self._json_rule(standalone(self._root, {"allOf": [*schemas, ONLY_CONTAINERS]}))
        self._budget.spend(len(body))
        return self._rule(body)


def _words(types: frozenset[str]) -> list[str]:
    return [word for kind, words in JSON_WORDS.items() if kind in types for word in words]
