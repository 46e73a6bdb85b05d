"""What a chat template can express. The server makes up for whatever it cannot."""

from dataclasses import dataclass, field
from typing import NamedTuple


class CallStyle(NamedTuple):
    """How a template wants to be given an earlier call."""

    parsed_arguments: bool = True  # as a dict, and not as JSON text
    empty_content: str | None = ""  # the content of a message that has only calls


@dataclass(frozen=True)
class TemplateTraits:
    """The defaults describe a template that can express everything."""

    lists_tools: bool = True
    call_style: CallStyle | None = field(default_factory=CallStyle)  # None if it drops earlier calls or their results
    has_other_call_format: bool = False  # it shows calls that the grammar forbids, or tools with no way to call them
    opens_every_round: bool = True  # it writes a second round of calls like the first
    keeps_text_beside_calls: bool = True
    keeps_system_in_place: bool = True  # a system message in the middle of a chat stays there
    loses_system_after: frozenset[str] = frozenset()  # it drops the system message if the last one has such a role
