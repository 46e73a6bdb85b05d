"""The rules from which a chat format builds the grammar of a reply. They are plain data, and may form cycles.

The grammar workers turn them into token masks. A token never spans two rules.
"""

from dataclasses import dataclass


@dataclass(eq=False)
class Answer:
    """The rest of the reply. It follows the request's grammar if there is one, and is free text otherwise."""


@dataclass(eq=False)
class TextUntil:
    """Free text up to a marker, and then another rule."""

    marker: str
    then: "Rule"
    may_end: bool  # whether the reply may end before the marker
    budget: int | None = None  # the number of tokens after which the marker is forced


@dataclass(eq=False)
class OneOf:
    """One of several texts, each with the rule that follows it. The longest that is written counts."""

    branches: dict[str, "Rule"]
    otherwise: "Rule | None" = None  # for a reply that begins with none of them
    may_end: bool = False  # whether the reply may end here instead


@dataclass(eq=False)
class Arguments:
    """A tool's arguments and the text that closes them, as `ChatFormat.arguments_grammar` describes it."""

    tool: str
    separator: str = ""
    then: "Rule | None" = None  # what follows if they are closed by the separator; otherwise the reply ends


Rule = Answer | TextUntil | OneOf | Arguments
